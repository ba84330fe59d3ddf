"""Faults of a GPU or its driver, and exclusive-process mode."""

from collections.abc import Iterator

from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.job import Host, Job
from hangdoctor.knowledge.catalog import xid_meanings
from hangdoctor.model import Cause, Culprit, Gpu, Xid
from hangdoctor.model.phrases import counted, listed

_AFTERMATH: frozenset[Cause] = GPU_SYMPTOMS | {"child_died", "rank_exited", "queue_starved", "driver_stall"}
_RECOVERY = {1: "a reset", 2: "a reboot of the host", 3: "its peer-to-peer traffic drained", 4: "draining and a reset"}


def _bus(address: str | None) -> str:
    """NVML writes an 8-digit domain and a function, the kernel a 4-digit domain and none."""
    return (address or "").lower().partition(".")[0][-10:]


def _blame(host: Host, gpu: Gpu | None) -> Culprit:
    users = [proc for proc in host.procs if gpu and proc.gpu is gpu and proc.record.in_job]
    proc = min(users, key=lambda each: each.group is None, default=None)
    return Culprit(host.snapshot.host, proc.rank if proc else None, proc.record.pid if proc else None)


def _concerns_job(host: Host, gpu: Gpu | None) -> bool:
    users = [proc for proc in host.procs if proc.record.in_job and proc.uses_cuda]
    return not host.snapshot.live or any(gpu is None or proc.gpu in (gpu, None) for proc in users)


def troubles(gpu: Gpu) -> list[str]:
    return [
        text
        for text, applies in (
            (f"the driver says: {gpu.fault}", gpu.fault),
            (
                f"it needs {_RECOVERY.get(gpu.recovery_action or 0, f'recovery action {gpu.recovery_action}')}",
                gpu.recovery_action,
            ),
            (f"it has had {counted(gpu.uncorrected_ecc or 0, 'uncorrected ECC error')}", gpu.uncorrected_ecc),
            ("a bad memory row could not be remapped", gpu.remap_failed),
        )
        if applies
    ]


def _of_xid(host: Host, xid: Xid, count: int) -> Finding:
    gpu = next((each for each in host.gpus if each.bus_id and _bus(each.bus_id) == _bus(xid.bus_id)), None)
    known = None if xid.switch else xid_meanings().get(xid.code or 79)
    code = f"{'S' if xid.switch else ''}Xid {xid.code}" if xid.code else "the kernel log"
    text = f"{code} on {f'GPU {gpu.index}' if gpu else xid.bus_id}" + (f", {count} times" if count > 1 else "")
    text += f": {known.meaning}" if known else ""
    fatal = known.fatal if known else xid.switch and "Non-fatal" not in xid.text
    if not fatal or not _concerns_job(host, gpu):
        return Finding(text + (f"; {known.action}" if known else ""), replaces=frozenset())
    # The process that an Xid names is often a victim, such as nvidia-smi.
    return Finding(
        text, "gpu_fault", "gpu", _blame(host, gpu), True, replaces=_AFTERMATH, now=known.action if known else None
    )


def _exclusive(host: Host, refused: bool) -> Iterator[Finding]:
    gpus = [gpu for gpu in host.gpus if gpu.compute_mode in ("exclusive", "prohibited") and _concerns_job(host, gpu)]
    gpu = min(gpus, key=lambda each: (not each.holders, _blame(host, each).pid is None), default=None)
    if gpu is None:
        return
    holders = [holder for holder in gpu.holders or () if holder.kind != "graphics"]
    held = (
        f", and its one context is held by pid {listed(str(each.pid or each.reported_id) for each in holders)}"
        if holders
        else ""
    )
    text = (
        f"GPU {gpu.index} is in {'exclusive-process' if gpu.compute_mode == 'exclusive' else 'prohibited'} mode{held}"
    )
    if refused:
        blame = Culprit(host.snapshot.host, pid=holders[0].pid if holders else None)
        yield Finding(
            f"{text}, so a second context was refused",
            "gpu_exclusive",
            "gpu",
            blame,
            replaces=_AFTERMATH | {"rendezvous"},
        )
    else:
        yield Finding(text, replaces=frozenset())


def find(job: Job, logged: list[Finding]) -> Iterator[Finding]:
    for host in job.hosts:
        driver, xids = host.snapshot.driver, dict[object, list[Xid]]()
        for xid in host.snapshot.xids or ():
            xids.setdefault((xid.code, xid.bus_id, xid.switch), []).append(xid)
        yield from (_of_xid(host, same[0], len(same)) for same in xids.values())
        for gpu in host.gpus:
            if found := troubles(gpu):
                # An ECC count may be older than the job, so it explains only a wait that nothing else does.
                replaces = _AFTERMATH if gpu.fault or gpu.recovery_action else GPU_SYMPTOMS
                text = f"GPU {gpu.index} has a fault: {'; '.join(found)}"
                if _concerns_job(host, gpu):
                    yield Finding(text, "gpu_fault", "gpu", _blame(host, gpu), bool(gpu.fault), replaces=replaces)
                else:
                    yield Finding(f"{text}; the job does not use it", replaces=frozenset())
        if driver and driver.stalled_call:
            stalled = next((each for each in host.gpus if each.index == driver.stalled_gpu), None)
            text = f"the NVIDIA driver does not answer: {driver.stalled_call} never returned" + (
                f" for GPU {stalled.index}" if stalled else ""
            )
            replaces = GPU_SYMPTOMS if _concerns_job(host, None) else frozenset()
            yield Finding(text, "driver_stall", "gpu", _blame(host, stalled), True, replaces=replaces)
        yield from _exclusive(host, any(each.cause == "gpu_exclusive" for each in logged))
