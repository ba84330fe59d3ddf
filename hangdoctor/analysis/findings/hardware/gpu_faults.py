"""Faults of a GPU or its driver, and exclusive-process mode."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding, note
from hangdoctor.analysis.findings.hardware.gpu_owners import blame_user, cuda_users, owner_of
from hangdoctor.analysis.findings.hardware.xids import GPU_AFTERMATH, weigh_xids
from hangdoctor.analysis.findings.logs.last_word import LastWords
from hangdoctor.analysis.job import Host, Job
from hangdoctor.model import Culprit, Gpu

# NVML's recovery actions.
_RECOVERY = {1: "fault.reset", 2: "fault.reboot", 3: "fault.drain", 4: "fault.drain_and_reset"}


def troubles(gpu: Gpu) -> list[Fact]:
    faults = []
    if gpu.fault:
        faults.append(fact("fault.driver_says", fault=gpu.fault))
    if action := gpu.recovery_action:
        faults.append(fact(_RECOVERY.get(action, "fault.other_action"), action=action))
    if gpu.uncorrected_ecc:
        faults.append(fact("fault.ecc", count=gpu.uncorrected_ecc))
    if gpu.remap_failed:
        faults.append(fact("fault.remap"))
    return faults


def _of_gpu(host: Host, gpu: Gpu, last_words: LastWords) -> Finding:
    fault = fact("finding.gpu_fault", index=gpu.index, faults=troubles(gpu))
    if owner_of(host, gpu) == "other":
        return note(fact("finding.unused_gpu", fault=fault))
    # An ECC count may be older than the job, so it explains only a wait that nothing else does.
    replaces = GPU_AFTERMATH if gpu.fault or gpu.recovery_action else GPU_SYMPTOMS
    finding = Finding(fault, "gpu_fault", "gpu", blame_user(host, gpu), stalled=bool(gpu.fault), replaces=replaces)
    return last_words.weighed(finding, lambda lines: any(gpu.fault and gpu.fault in line for line in lines))


def of_driver(host: Host) -> Iterator[Finding]:
    if (driver := host.snapshot.driver) and driver.stalled_call:
        gpu = next((gpu for gpu in host.gpus if gpu.index == driver.stalled_gpu), None)
        stall = fact("finding.driver_stall", call=driver.stalled_call, gpu=gpu and fact("word.gpu", index=gpu.index))
        replaces = GPU_SYMPTOMS if cuda_users(host) or not host.snapshot.live else frozenset()
        yield Finding(stall, "driver_stall", "gpu", blame_user(host, gpu), stalled=True, replaces=replaces)


def _of_compute_mode(host: Host, was_refused: bool) -> Iterator[Finding]:
    restricted = (gpu for gpu in host.gpus if gpu.compute_mode in ("exclusive", "prohibited"))
    gpus = [gpu for gpu in restricted if owner_of(host, gpu) != "other"]
    if not gpus:
        return
    gpu = min(gpus, key=lambda gpu: (not gpu.holders, blame_user(host, gpu).pid is None))
    holders = [holder for holder in gpu.holders or () if holder.kind != "graphics"]
    pids = [holder.pid or holder.reported_id for holder in holders]
    key = "finding.exclusive" if gpu.compute_mode == "exclusive" else "finding.prohibited"
    mode = fact(key, index=gpu.index, held=fact("word.context_holder", pids=pids) if pids else None)
    if was_refused:
        blame = Culprit(host.snapshot.host, pid=holders[0].pid if holders else None)
        refusal = fact("finding.context_refused", mode=mode)
        yield Finding(refusal, "gpu_exclusive", "gpu", blame, replaces=GPU_AFTERMATH | {"rendezvous"})
    else:
        yield note(mode)


def find(job: Job, logged: list[Finding]) -> Iterator[Finding]:
    last_words = LastWords(job)
    for host in job.hosts:
        of_gpus = (_of_gpu(host, gpu, last_words) for gpu in host.gpus if troubles(gpu))
        findings = (*weigh_xids(host, last_words), *of_gpus, *of_driver(host))
        # The first finding that fits decides, and few are shown. So certainties come first, then doubts, then notes.
        yield from sorted(findings, key=lambda finding: (not finding.replaces, not finding.observed))
        yield from _of_compute_mode(host, was_refused=any(finding.cause == "gpu_exclusive" for finding in logged))
