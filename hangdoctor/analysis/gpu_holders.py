"""`hangdoctor scan`: who holds each GPU's memory, and what frees it."""

from typing import NamedTuple

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.hardware import gpu_faults
from hangdoctor.analysis.job import Host, ProcessNode, gpu_load
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.catalog import gpu_driver
from hangdoctor.model import Gpu, GpuHolder, HolderStatus


class Holding(NamedTuple):
    status: HolderStatus
    detail: Fact
    command: Fact | None = None
    keepers: tuple[ProcessNode, ...] = ()


def _freeing(gpu: Gpu, procs: list[ProcessNode], status: HolderStatus, what: Fact) -> Holding:
    """Return a holding with the least drastic command that frees these processes' memory."""
    threads = (thread for proc in procs for thread in proc.threads)
    if not any(thread.mechanism == "driver" or thread.wait.sample.state == "D" for thread in threads):
        key, command = "holder.kill_frees", fact("command.kill", pids=[proc.record.pid for proc in procs])
    elif gpu.fault or gpu.recovery_action == gpu_driver().reboot_action:
        key, command = "holder.reboot_frees", fact("command.reboot")
    else:
        key, command = "holder.reset_frees", fact("command.reset", index=gpu.index)
    return Holding(status, fact(key, what=what), command, tuple(procs))


def _is_orphan(proc: ProcessNode) -> bool:
    return bool(proc.record.forked) and proc.parent is None


def _orphans(host: Host, gpu: Gpu) -> list[ProcessNode]:
    """Return the forked workers that keep their dead parent's device file open, and with it the parent's memory."""
    device = gpu_driver().control_device if gpu.minor is None else f"{gpu_driver().device_prefix}{gpu.minor}"
    listed_pids = {holder.pid for any_gpu in host.gpus for holder in any_gpu.holders or ()}
    unlisted = (proc for proc in host.procs if _is_orphan(proc) and proc.record.pid not in listed_pids)
    return [proc for proc in unlisted if any(file.path == device for file in proc.record.files)]


def _of_living(gpu: Gpu, holder: GpuHolder, proc: ProcessNode) -> Holding:
    if gpu_driver().sharing_server in " ".join(proc.record.command):
        return Holding("unknown", fact("holder.mps"))
    if _is_orphan(proc) and proc.roles & {"loader_worker", "pool_worker"}:
        return _freeing(gpu, [proc], "orphan", fact("holder.orphan"))
    if gpu_load.is_desktop(holder):
        return Holding("unknown", fact("holder.desktop"))
    if gpu_load.is_bare_context(gpu, holder):
        return Holding("context", fact("holder.context"))
    load, attach = gpu_load.load(gpu), fact("command.attach", pid=proc.record.pid)
    may_use_gpu = holder.utilization != 0
    if any(thread.is_working for thread in proc.threads) or (load == "working" and may_use_gpu):
        return Holding("working", fact("holder.works", gpu=gpu))
    if load == "unclear" and may_use_gpu:
        return Holding("unknown", fact("holder.unclear"), attach)
    if load is None:
        why = gpu.missing.get("utilization") or fact("word.none_taken")
        return Holding("unknown", fact("holder.no_reading", why=why), attach)
    key = "holder.cold" if load == "waiting" and may_use_gpu else "holder.unused"
    wait = fact("word.is_in", who=proc.main) if proc.main.mechanism != "unseen" else None
    return Holding("waiting", fact(key, wait=wait), attach)


def judge_holder(host: Host, gpu: Gpu, holder: GpuHolder) -> Holding:
    proc = host.by_pid.get(holder.pid)
    if (proc is None or proc.dead) and (orphans := _orphans(host, gpu)):
        idle = all(orphan.main.is_idle and "loader_worker" in orphan.roles for orphan in orphans)
        leave = fact("word.leave_within", seconds=thresholds.ORPHAN_GRACE_S) if idle else None
        what = fact("holder.orphans", pids=[orphan.record.pid for orphan in orphans], leave=leave)
        return _freeing(gpu, orphans, "orphan", what)
    if proc is None:
        fuser = fact("command.fuser", minor="*" if gpu.minor is None else gpu.minor)
        gone = Holding("zombie", fact("holder.gone"), fuser)
        return gone if holder.gone else Holding("unknown", fact("holder.other_container"))
    if proc.dead:
        return Holding("zombie", fact("holder.exited"), fact("command.reset", index=gpu.index))
    if proc.main.mechanism == "dead":
        living = sum(thread.mechanism != "dead" for thread in proc.threads)
        return _freeing(gpu, [proc], "zombie", fact("holder.defunct", count=living))
    return _of_living(gpu, holder, proc)


def holders_and_notes(host: Host, gpu: Gpu) -> tuple[list[GpuHolder], list[Fact]]:
    """Return a GPU's holders and the notes on it. An orphan is a holder of memory that the driver books to nobody."""
    holders = list(gpu.holders or ())
    notes, used = gpu_faults.troubles(gpu), gpu_load.used_bytes(gpu)
    if gpu.compute_mode == "exclusive":
        notes.append(fact("holder.exclusive_mode"))
    if gpu.holders is None and not gpu.fault:
        notes.append(fact("holder.not_listed", why=gpu.missing.get("compute_holders") or fact("word.no_answer")))
    if not holders and (used or 0) > thresholds.GPU_CONTEXT_BYTES:
        if orphans := _orphans(host, gpu):
            holders.append(GpuHolder(orphans[0].record.pid or 0, gone=True, used_bytes=used))
        else:
            notes.append(fact("holder.unlisted_use", used=used))
    return holders, notes
