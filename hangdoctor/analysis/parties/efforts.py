"""Who in a whole job is at work, where polls and heartbeats do not count."""

from collections.abc import Iterator

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode, gpu_load, scheduler_roles
from hangdoctor.analysis.parties import serving
from hangdoctor.analysis.progress.effort import Effort, effort_of


def threads_of(job: Job) -> Iterator[ThreadNode]:
    """Yield the living threads of the job's processes, and the tasks that run the user's code. Helpers are left out."""
    for proc in job.members:
        if not proc.dead and "helper" not in proc.roles:
            yield from (thread for thread in proc.threads if thread.present)
            yield from filter(progress.runs_user_code, proc.typical_tasks)


def _came_or_went(job: Job, proc: ProcessNode) -> bool:
    """Return whether a Python process began or ended while the job was watched. A sidecar's tools do so all along."""
    is_young = proc.record.age_s is not None and proc.record.age_s < (job.window_s or 0)
    is_new = is_young and len(proc.record.samples) < job.samples
    return bool(proc.record.python) and (is_new or proc.record.vanished)


def _shows_work(job: Job, proc: ProcessNode) -> bool:
    """Return whether a process shows work that none of its threads' samples may have caught."""
    if _came_or_went(job, proc) or gpu_load.load(proc.held_gpu) == "working":
        return True
    # Each child that a thread waits for in turn is some of its work.
    runs_programs = proc.main.is_working and proc.main.mechanism in ("child", "pipe_read")
    starts_children = len({sample.children for sample in proc.record.samples} - {None}) > 1
    if runs_programs and starts_children:
        return True
    return scheduler_roles.results_arrive(proc.main) or (proc.parent is None and serving.answers(proc) is not None)


def efforts(job: Job) -> dict[ThreadNode, Effort]:
    """Return each thread that works, or may."""
    by_thread = {thread: effort_of(job, thread) for thread in threads_of(job)}
    for proc in job.members:
        if "helper" not in proc.roles and _shows_work(job, proc):
            by_thread[proc.main] = "work"
    return {thread: effort for thread, effort in by_thread.items() if effort != "none"}
