"""`hangdoctor scan`: who holds each GPU's memory, and what frees it."""

import shlex

from hangdoctor.analysis import gpu_load
from hangdoctor.analysis.findings import gpu_faults
from hangdoctor.analysis.job import Host, ProcessNode
from hangdoctor.analysis.pipeline import survey
from hangdoctor.knowledge import thresholds
from hangdoctor.model import Capture, Gpu, GpuHolder, GpuReport, HolderReport, HolderStatus, Scan
from hangdoctor.model.phrases import counted, listed, shortened, size

_Judgement = tuple[HolderStatus, str, str | None, list[ProcessNode]]


def _in_the_driver(proc: ProcessNode) -> bool:
    return any(thread.mechanism == "driver" or thread.wait.sample.state == "D" for thread in proc.threads)


def _freeing(gpu: Gpu, procs: list[ProcessNode]) -> tuple[str, str]:
    if not any(map(_in_the_driver, procs)):
        return "a kill frees it", "kill -9 " + " ".join(str(proc.record.pid) for proc in procs)
    if gpu.fault or gpu.recovery_action == 2:
        return "a thread is stuck in the driver and the GPU has a fault, so only a reboot frees it", "sudo reboot"
    return (
        "a thread is stuck in the kernel, so no kill frees it; if a reset is refused, only a reboot does",
        f"sudo nvidia-smi -r -i {gpu.index}",
    )


def _orphans(host: Host, gpu: Gpu) -> list[ProcessNode]:
    """Forked workers keep their dead parent's device files, and with them its memory."""
    devices = {f"/dev/nvidia{gpu.minor}"} if gpu.minor is not None else {"/dev/nvidiactl"}
    listed_pids = {holder.pid for each in host.gpus for holder in each.holders or ()}
    return [
        proc
        for proc in host.procs
        if proc.record.forked and proc.parent is None and proc.record.pid not in listed_pids
        and any(file.path in devices for file in proc.record.files)
    ]  # fmt: skip


def _of_absent(host: Host, gpu: Gpu, holder: GpuHolder) -> _Judgement:
    if orphans := _orphans(host, gpu):
        how, command = _freeing(gpu, orphans)
        idle = all(proc.main.is_idle for proc in orphans) and all("loader_worker" in proc.roles for proc in orphans)
        wait = f" (idle ones leave by themselves within {thresholds.ORPHAN_GRACE_S} s)" if idle else ""
        pids = listed(str(proc.record.pid) for proc in orphans)
        return (
            "orphan",
            f"the process is gone, but its forked workers (pid {pids}) keep the device open{wait}; {how}",
            command,
            orphans,
        )
    if holder.gone:
        detail = (
            "the process is gone, and no process seen has the device open: look as root, and failing that reset the GPU"
        )
        return "zombie", detail, f"sudo fuser -v /dev/nvidia{'*' if gpu.minor is None else gpu.minor}", []
    return "unknown", "that PID is not one of this container's; look from the host, or with --pid=host", None, []


def _judge(host: Host, gpu: Gpu, holder: GpuHolder, proc: ProcessNode | None) -> _Judgement:
    if proc is None or (proc.dead and _orphans(host, gpu)):
        return _of_absent(host, gpu, holder)
    if proc.dead:
        return (
            "zombie",
            "it has exited, and nothing seen keeps its memory; if that stays, reset the GPU",
            f"sudo nvidia-smi -r -i {gpu.index}",
            [],
        )
    attach = f"hangdoctor attach {proc.record.pid}"
    if proc.main.mechanism == "dead":
        living = [thread for thread in proc.threads if thread.mechanism != "dead"]
        how, command = _freeing(gpu, [proc])
        return "zombie", f"it shows as defunct, but has {counted(len(living), 'live thread')}; {how}", command, [proc]
    if "mps-server" in " ".join(proc.record.command):
        return "unknown", "the MPS server, to which its clients' work is booked", None, []
    if proc.record.forked and proc.parent is None and proc.roles & {"loader_worker", "pool_worker"}:
        how, command = _freeing(gpu, [proc])
        return "orphan", f"a worker whose parent is gone; {how}", command, [proc]
    if gpu_load.is_bare_context(gpu, holder):
        return "context", "only the CUDA context, which is freed when the process exits; not a fault", None, []
    load = gpu_load.load(gpu)
    if any(thread.working for thread in proc.threads) or (load == "working" and holder.utilization != 0):
        return "working", f"GPU {gpu_load.readings(gpu)}", None, []
    if load is None:
        return "unknown", f"no utilisation reading: {gpu.missing.get('utilization', 'none was taken')}", attach, []
    what = (
        "its GPU is busy but cold"
        if load == "waiting" and holder.utilization != 0
        else "it holds memory and does not use the GPU"
    )
    return (
        "waiting",
        what + (f"; it is in {proc.main.wait.doing}" if proc.main.mechanism != "unseen" else ""),
        attach,
        [],
    )


def _holder(host: Host, gpu: Gpu, holder: GpuHolder) -> HolderReport:
    proc = host.by_pid.get(holder.pid)
    status, detail, command, keepers = _judge(host, gpu, holder, proc)
    record = proc.record if proc else None
    return HolderReport(
        pid=holder.pid or (holder.reported_id if holder.gone else None),
        reported_id=holder.reported_id,
        status=status,
        user=record.user if record else None,
        command=shortened(shlex.join(record.command) or record.name or "", 200) if record else None,
        age_s=record.age_s if record else None,
        used_bytes=holder.used_bytes,
        held_by=tuple(each.record.pid for each in keepers if each.record.pid),
        detail=detail,
        next=command,
    )


def _report(host: Host, gpu: Gpu) -> GpuReport:
    holders = [_holder(host, gpu, holder) for holder in gpu.holders or ()]
    notes, used = gpu_faults.troubles(gpu), gpu_load.used_bytes(gpu)
    if gpu.compute_mode == "exclusive":
        notes.append("exclusive-process mode: a second process is refused as `busy or unavailable`")
    if gpu.holders is None and not gpu.fault:
        notes.append(
            f"its processes could not be listed: {gpu.missing.get('compute_holders', 'the driver did not answer')}"
        )
    if not holders and (used or 0) > thresholds.GPU_CONTEXT_BYTES:
        if _orphans(host, gpu):
            holders.append(
                _holder(host, gpu, GpuHolder(_orphans(host, gpu)[0].record.pid or 0, gone=True, used_bytes=used))
            )
        else:
            notes.append(f"{size(used or 0)} is in use by no listed process; its holder may be in another container")
    busy, watts = gpu_load.utilization(gpu), gpu_load.mean(sample.power_w for sample in gpu.samples)
    return GpuReport(
        index=gpu.index,
        uuid=gpu.uuid,
        name=gpu.name,
        utilization=None if busy is None else round(busy),
        power_w=None if watts is None else round(watts, 1),
        power_limit_w=gpu.power_limit_w,
        used_bytes=used,
        total_bytes=gpu.total_bytes,
        holders=tuple(holders),
        notes=tuple(notes),
    )


def scan(capture: Capture) -> Scan:
    job = survey(capture)
    host = job.hosts[0]
    driver = host.snapshot.driver
    notes = [f"no GPU: {driver.absent}"] if driver and driver.absent else []
    notes += [each.text for each in gpu_faults.find(job, []) if each.cause == "driver_stall" or "Xid" in each.text]
    return Scan(
        host=host.snapshot.host,
        driver=driver.version if driver else None,
        gpus=tuple(_report(host, gpu) for gpu in host.gpus),
        notes=tuple(notes),
        gaps=tuple(gap for gap in job.gaps if gap.kind != "unsupported"),
    )
