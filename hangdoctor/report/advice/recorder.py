"""Whether torch's Flight Recorder could have seen the call in which the ranks wait."""

from hangdoctor.analysis.job import Job, ProcessNode
from hangdoctor.analysis.parties.ranks import communicating
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge.libraries import AnyOf

_UNRECORDED = AnyOf(lambda library: library.unrecorded_calls)


def _has_nothing_outstanding(proc: ProcessNode) -> bool:
    """Return whether torch's own counters show that every call which it has made has ended."""
    groups = proc.flight_record.process_groups if proc.flight_record else ()
    awaited = (group for group in groups if group.backend != "gloo" or not proc.uses_cuda)
    counted = [group for group in awaited if group.enqueued is not None]
    return bool(counted) and all(group.enqueued == group.completed for group in counted)


def _is_in_torchs_call(proc: ProcessNode) -> bool:
    thread = communicating(proc)
    return thread is not None and thread.has("collective") and not thread.has("hidden")


def _torch_saw_a_stall(job: Job) -> bool:
    return any(not group.is_counted for group in job.recorded_groups)


def cannot_see(analysis: Analysis) -> bool:
    """Return whether the ranks wait in a call that torch does not make, so that its recorder would be of no use."""
    job = analysis.job
    if _torch_saw_a_stall(job):
        return False
    frames = {frame for proc in job.members for thread in proc.python_threads for frame in thread.wait.stack}
    if any(_UNRECORDED.search(f"{frame.name} {frame.file}") for frame in frames):
        return True
    ranks = [proc for group in job.groups for proc in group.members if not proc.dead]
    if any(map(_is_in_torchs_call, ranks)):
        return False
    return bool(ranks) and (all(map(_has_only_gloo, ranks)) or all(map(_has_nothing_outstanding, ranks)))


def _has_only_gloo(proc: ProcessNode) -> bool:
    """Return whether a rank on a GPU has only gloo's groups, as an engine that calls NCCL itself may."""
    groups = proc.flight_record.process_groups if proc.flight_record else ()
    return proc.uses_cuda and bool(groups) and all(group.backend == "gloo" for group in groups)
