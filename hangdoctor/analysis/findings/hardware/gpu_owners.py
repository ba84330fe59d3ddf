"""Whether a GPU is the job's. A host's GPUs, and its kernel log, are shared with other jobs."""

import re
from typing import Literal

from hangdoctor.analysis.job import Host, ProcessNode
from hangdoctor.analysis.job.gpu_load import is_desktop
from hangdoctor.model import Culprit, Gpu, GpuHolder

Owner = Literal["job", "unsure", "other"]

_DEVICE = re.compile(r"/dev/nvidia(\d{1,3})")


def cuda_users(host: Host) -> list[ProcessNode]:
    """Return the job's CUDA processes. Launchers and forked workers load libcuda too, so they count only if alone."""
    users = [proc for proc in host.procs if proc.record.in_job and proc.uses_cuda]
    return [proc for proc in users if proc.gpu or proc.group] or users


def compute_holders(gpu: Gpu) -> list[GpuHolder]:
    return [holder for holder in gpu.holders or () if not is_desktop(holder)]


def _holders(host: Host, gpu: Gpu) -> list[ProcessNode]:
    return [host.by_pid[holder.pid] for holder in compute_holders(gpu) if holder.pid in host.by_pid]


def blame_user(host: Host, gpu: Gpu | None) -> Culprit:
    """Return the job's process on a GPU, a rank if there is one, or else only the host."""
    users = [proc for proc in host.procs if gpu and proc.gpu is gpu and proc.record.in_job]
    if gpu and not users:
        users = [proc for proc in _holders(host, gpu) if proc.record.in_job]
    if not users:
        return Culprit(host.snapshot.host)
    user = min(users, key=lambda proc: proc.group is None)
    return Culprit(host.snapshot.host, user.rank, user.record.pid)


def _has_lost_a_process(host: Host) -> bool:
    members = (proc.record for proc in host.procs if proc.record.in_job)
    return any(end and end.status for record in members for end in (record.exit, *record.ended_children))


def owner_of(host: Host, gpu: Gpu) -> Owner:
    users, holders = cuda_users(host), _holders(host, gpu)
    if not host.snapshot.live or any(proc.gpu is gpu for proc in users) or any(proc.record.in_job for proc in holders):
        return "job"
    if holders or not users:
        return "other"
    # A lost GPU lists no holders, so a process that holds nothing elsewhere may have been on it.
    has_unplaced_user = any(proc.gpu is None or (gpu.fault and proc.held_gpu is None) for proc in users)
    # A rank that a fault has killed holds nothing any more.
    return "unsure" if has_unplaced_user or _has_lost_a_process(host) else "other"


def is_list_whole(host: Host) -> bool:
    """Return whether NVML, or a pasted nvidia-smi, gave the address of each GPU that may be opened."""
    if host.snapshot.driver is None or host.snapshot.driver.stalled_call:
        return False
    named = [gpu for gpu in host.gpus if gpu.bus_id]
    refused = [gpu for gpu in host.gpus if "handle" in gpu.missing and not gpu.fault]
    return bool(named) and len(named) + len(refused) == len(host.gpus)


def _opened_minors(proc: ProcessNode) -> set[int]:
    return {int(device[1]) for file in proc.record.files if (device := _DEVICE.fullmatch(file.path))}


def stranded(host: Host) -> list[ProcessNode]:
    """Return the CUDA processes that hold no listed GPU, and have an unlisted GPU open."""
    minors = {gpu.minor for gpu in host.gpus if gpu.bus_id}
    if not minors or None in minors:
        return []
    return [proc for proc in cuda_users(host) if proc.held_gpu is None and _opened_minors(proc) - minors]
