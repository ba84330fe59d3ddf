"""Whether a GPU is the job's. A host's GPUs, and its kernel log, are shared with other jobs."""

import re
from typing import Literal

from hangdoctor.analysis.job import Host, ProcessNode
from hangdoctor.analysis.job.gpu_load import is_desktop
from hangdoctor.model import Culprit, Gpu

Owner = Literal["job", "unsure", "other"]

_DEVICE = re.compile(r"/dev/nvidia(\d{1,3})")


def cuda_users(host: Host) -> list[ProcessNode]:
    """Launchers and forked workers have libcuda loaded too, so they count only where nothing else does."""
    users = [proc for proc in host.procs if proc.record.in_job and proc.uses_cuda]
    return [proc for proc in users if proc.gpu or proc.group] or users


def _holders(host: Host, gpu: Gpu) -> list[ProcessNode]:
    return [proc for each in gpu.holders or () if not is_desktop(each) and (proc := host.by_pid.get(each.pid))]


def blame_user(host: Host, gpu: Gpu | None) -> Culprit:
    placed = [proc for proc in host.procs if gpu and proc.gpu is gpu and proc.record.in_job]
    users = placed or [proc for proc in (_holders(host, gpu) if gpu else ()) if proc.record.in_job]
    proc = min(users, key=lambda each: each.group is None, default=None)
    return Culprit(host.snapshot.host, proc.rank if proc else None, proc.record.pid if proc else None)


def _has_lost_a_process(host: Host) -> bool:
    """A rank that a fault has killed holds nothing any more."""
    members = [proc for proc in host.procs if proc.record.in_job]
    exits = (each for proc in members for each in (proc.record.exit, *proc.record.ended_children) if each)
    return any(each.status for each in exits)


def owner_of(host: Host, gpu: Gpu) -> Owner:
    users, holders = cuda_users(host), _holders(host, gpu)
    if not host.snapshot.live or any(proc.gpu is gpu for proc in users) or any(each.record.in_job for each in holders):
        return "job"
    # A lost GPU lists no holders, so a process that holds nothing elsewhere may have been on it.
    unplaced = any(proc.gpu is None or (gpu.fault and proc.held_gpu is None) for proc in users)
    return "unsure" if not holders and (unplaced or (users and _has_lost_a_process(host))) else "other"


def is_list_whole(host: Host) -> bool:
    """NVML, or a pasted nvidia-smi, gave the address of each GPU that may be opened."""
    driver = host.snapshot.driver
    named = [gpu for gpu in host.gpus if gpu.bus_id]
    refused = [gpu for gpu in host.gpus if "handle" in gpu.missing and not gpu.fault]
    return bool(driver and named and not driver.stalled_call) and len(named) + len(refused) == len(host.gpus)


def stranded(host: Host) -> list[ProcessNode]:
    """Those that hold no listed GPU, and have one open that is not listed."""
    minors = {gpu.minor for gpu in host.gpus if gpu.bus_id}

    def opens_another(proc: ProcessNode) -> bool:
        devices = filter(None, (_DEVICE.fullmatch(file.path) for file in proc.record.files))
        return any(int(each[1]) not in minors for each in devices)

    idle = (proc for proc in cuda_users(host) if proc.held_gpu is None)
    return list(filter(opens_another, idle)) if minors and None not in minors else []
