"""Faults of a GPU or its driver, and exclusive-process mode."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.job import Host, Job
from hangdoctor.knowledge.catalog import xid_meanings
from hangdoctor.model import Cause, Culprit, Gpu, Xid

_AFTERMATH: frozenset[Cause] = GPU_SYMPTOMS | {"child_died", "rank_exited", "queue_starved", "driver_stall"}
# NVML's recovery actions.
_RECOVERY = {1: "fault.reset", 2: "fault.reboot", 3: "fault.drain", 4: "fault.drain_and_reset"}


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


def troubles(gpu: Gpu) -> list[Fact]:
    found = (
        (fact("fault.driver_says", fault=gpu.fault), gpu.fault),
        (
            fact(_RECOVERY.get(gpu.recovery_action or 0, "fault.other_action"), action=gpu.recovery_action),
            gpu.recovery_action,
        ),
        (fact("fault.ecc", count=gpu.uncorrected_ecc), gpu.uncorrected_ecc),
        (fact("fault.remap"), gpu.remap_failed),
    )
    return [each for each, applies in found if applies]


def _of_xid(host: Host, xid: Xid, count: int) -> Finding:
    gpu = next((each for each in host.gpus if each.bus_id and _bus(each.bus_id) == _bus(xid.bus_id)), None)
    known = None if xid.switch else xid_meanings().get(xid.code or 79)
    fatal = (known.fatal if known else xid.switch and "Non-fatal" not in xid.text) and _concerns_job(host, gpu)
    found = fact(
        ("finding.switch_xid" if xid.switch else "finding.xid") if xid.code else "finding.kernel_log",
        code=xid.code,
        where=fact("word.gpu", index=gpu.index) if gpu else xid.bus_id,
        repeats=fact("word.times", count=count) if count > 1 else None,
        meaning=known and known.meaning,
        action=known.action if known and not fatal else None,
    )
    if not fatal:
        return Finding(found, replaces=frozenset())
    # The process that an Xid names is often a victim, such as nvidia-smi.
    now = known.action if known else None
    return Finding(found, "gpu_fault", "gpu", _blame(host, gpu), True, replaces=_AFTERMATH, now=now)


def of_xids(host: Host) -> list[Finding]:
    xids: dict[object, list[Xid]] = {}
    for xid in host.snapshot.xids or ():
        xids.setdefault((xid.code, xid.bus_id, xid.switch), []).append(xid)
    return [_of_xid(host, same[0], len(same)) for same in xids.values()]


def _of_gpus(host: Host) -> Iterator[Finding]:
    for gpu in host.gpus:
        if not (faults := troubles(gpu)):
            continue
        found = fact("finding.gpu_fault", index=gpu.index, faults=faults)
        # An ECC count may be older than the job, so it explains only a wait that nothing else does.
        replaces = _AFTERMATH if gpu.fault or gpu.recovery_action else GPU_SYMPTOMS
        if _concerns_job(host, gpu):
            yield Finding(found, "gpu_fault", "gpu", _blame(host, gpu), bool(gpu.fault), replaces=replaces)
        else:
            yield Finding(fact("finding.unused_gpu", fault=found), replaces=frozenset())


def of_driver(host: Host) -> Iterator[Finding]:
    if (driver := host.snapshot.driver) and driver.stalled_call:
        gpu = next((each for each in host.gpus if each.index == driver.stalled_gpu), None)
        found = fact("finding.driver_stall", call=driver.stalled_call, gpu=gpu and fact("word.gpu", index=gpu.index))
        replaces = GPU_SYMPTOMS if _concerns_job(host, None) else frozenset()
        yield Finding(found, "driver_stall", "gpu", _blame(host, gpu), True, replaces=replaces)


def _exclusive(host: Host, refused: bool) -> Iterator[Finding]:
    gpus = [gpu for gpu in host.gpus if gpu.compute_mode in ("exclusive", "prohibited") and _concerns_job(host, gpu)]
    gpu = min(gpus, key=lambda each: (not each.holders, _blame(host, each).pid is None), default=None)
    if gpu is None:
        return
    holders = [holder for holder in gpu.holders or () if holder.kind != "graphics"]
    held = fact("word.context_holder", pids=[each.pid or each.reported_id for each in holders]) if holders else None
    mode = fact(
        "finding.exclusive" if gpu.compute_mode == "exclusive" else "finding.prohibited", index=gpu.index, held=held
    )
    if refused:
        blame = Culprit(host.snapshot.host, pid=holders[0].pid if holders else None)
        found = fact("finding.context_refused", mode=mode)
        yield Finding(found, "gpu_exclusive", "gpu", blame, replaces=_AFTERMATH | {"rendezvous"})
    else:
        yield Finding(mode, replaces=frozenset())


def find(job: Job, logged: list[Finding]) -> Iterator[Finding]:
    for host in job.hosts:
        yield from (*of_xids(host), *_of_gpus(host), *of_driver(host))
        yield from _exclusive(host, any(each.cause == "gpu_exclusive" for each in logged))
