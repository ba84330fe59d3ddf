"""Faults of a GPU or its driver, and exclusive-process mode."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.findings.hardware.gpu_owners import blame_user, cuda_users, owner_of
from hangdoctor.analysis.findings.hardware.xids import GPU_AFTERMATH, of_xids, weigh_xids
from hangdoctor.analysis.findings.logs.last_word import HasStall, LastWords
from hangdoctor.analysis.job import Host, Job
from hangdoctor.model import Culprit, Gpu

__all__ = ["find", "of_driver", "of_xids", "troubles"]

# NVML's recovery actions.
_RECOVERY = {1: "fault.reset", 2: "fault.reboot", 3: "fault.drain", 4: "fault.drain_and_reset"}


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


def _has_fault(gpu: Gpu) -> HasStall:
    return lambda lines: any(gpu.fault in line for line in lines) if gpu.fault else False


def _of_gpus(host: Host, endings: LastWords) -> Iterator[Finding]:
    for gpu in host.gpus:
        if not (faults := troubles(gpu)):
            continue
        found = fact("finding.gpu_fault", index=gpu.index, faults=faults)
        # An ECC count may be older than the job, so it explains only a wait that nothing else does.
        replaces = GPU_AFTERMATH if gpu.fault or gpu.recovery_action else GPU_SYMPTOMS
        if owner_of(host, gpu) != "other":
            finding = Finding(found, "gpu_fault", "gpu", blame_user(host, gpu), bool(gpu.fault), replaces=replaces)
            yield endings.weighed(finding, _has_fault(gpu))
        else:
            yield Finding(fact("finding.unused_gpu", fault=found), replaces=frozenset())


def of_driver(host: Host) -> Iterator[Finding]:
    if (driver := host.snapshot.driver) and driver.stalled_call:
        gpu = next((each for each in host.gpus if each.index == driver.stalled_gpu), None)
        found = fact("finding.driver_stall", call=driver.stalled_call, gpu=gpu and fact("word.gpu", index=gpu.index))
        replaces = GPU_SYMPTOMS if cuda_users(host) or not host.snapshot.live else frozenset()
        yield Finding(found, "driver_stall", "gpu", blame_user(host, gpu), True, replaces=replaces)


def _exclusive(host: Host, refused: bool) -> Iterator[Finding]:
    gpus = [
        gpu for gpu in host.gpus if gpu.compute_mode in ("exclusive", "prohibited") and owner_of(host, gpu) != "other"
    ]
    gpu = min(gpus, key=lambda each: (not each.holders, blame_user(host, each).pid is None), default=None)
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
        yield Finding(found, "gpu_exclusive", "gpu", blame, replaces=GPU_AFTERMATH | {"rendezvous"})
    else:
        yield Finding(mode, replaces=frozenset())


def find(job: Job, logged: list[Finding]) -> Iterator[Finding]:
    endings = LastWords(job)
    for host in job.hosts:
        # The first that fits decides, and few are shown. So doubts come after what is certain, and mere notes last.
        found = (*weigh_xids(host, endings), *_of_gpus(host, endings), *of_driver(host))
        yield from sorted(found, key=lambda each: (not each.replaces, not each.observed))
        yield from _exclusive(host, any(each.cause == "gpu_exclusive" for each in logged))
