"""What the job runs on, since advice for one maker's GPUs is no use to another's."""

from hangdoctor.analysis.findings.logs import job_end
from hangdoctor.analysis.job import Job
from hangdoctor.knowledge.libraries import AnyOf

_AMD_CODE = AnyOf(lambda library: library.amd_code)


def is_on_cpus(job: Job) -> bool:
    """Return whether the job has ranks, and they use gloo and no GPU."""
    if job.recorded_groups and not job.watched:
        return not any(group.on_gpu for group in job.recorded_groups)
    return bool(job.groups) and job.watched and not any(proc.uses_cuda for proc in job.members)


def is_on_amd(job: Job) -> bool:
    frames = (frame for host in job.hosts for stack in host.snapshot.stacks for frame in stack)
    names = {f"{frame.function} {frame.file or frame.library}" for frame in frames}
    names.update(name for proc in job.members for name in proc.record.libraries)
    return job_end.has_amd_gpus(job) or any(map(_AMD_CODE.search, names))
