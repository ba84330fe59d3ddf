"""Which threads may be doing the job's work. No answer here depends on what the job calls its threads or functions."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import Job, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.progress import traffic
from hangdoctor.analysis.progress.changes import changes_of
from hangdoctor.analysis.watchdog import history
from hangdoctor.analysis.watchdog.work import is_called_a_step, read_step
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.paths import owner


def does_work(thread: ThreadNode) -> bool:
    """Return whether it advances, and is more than a periodic helper. Unlike `is_working`, this ignores names."""
    if thread.is_working:
        return True
    if thread.motion != "advancing" or not thread.may_be_working or progress.is_chatter(thread):
        return False
    loop = progress.enclosing_loop(thread)
    return loop is None or not loop.is_endless


def only_keeps_alive(thread: ThreadNode) -> bool:
    """Return whether it sleeps in an endless loop that does nothing else."""
    loop = progress.enclosing_loop(thread) if thread.mechanism == "sleep" else None
    if loop is None or not loop.is_endless or not loop.only_waits:
        return False
    return loop.effects <= {"pause"} and not loop.source.assigns


def is_periodic(thread: ThreadNode) -> bool:
    """Return whether it is a thread beside the main one that does a little between pauses, until it is told to stop."""
    if thread is thread.proc.main or not progress.pauses(thread) or traffic.streams_data(thread):
        return False
    loop = progress.enclosing_loop(thread)
    return loop is not None and loop.runs_until_told and (thread.share("cpu_s") or 0) < thresholds.ASLEEP_SHARE


def keeps_its_state(thread: ThreadNode) -> bool:
    """Return whether nothing that its loop can reach was seen to change, but for the insides of libraries' objects."""
    return all(change.opaque for change in changes_of(thread, progress.enclosing_loop(thread)))


def only_polls(thread: ThreadNode) -> bool:
    """Return whether it goes round a loop that only tests and pauses, inside one that could not be read in full."""
    loop = progress.enclosing_loop(thread) if thread.motion == "unread" else None
    if loop is None or not loop.may_be_reentered:
        return False
    if not (loop.only_waits and loop.goes_round):
        return False
    return (thread.share("cpu_s") or 0) < thresholds.ASLEEP_SHARE and not traffic.streams_data(thread)


def is_a_frameworks(thread: ThreadNode) -> bool:
    """Return whether a known library has started it for its own ends: it runs none of the job's code."""
    if thread is thread.proc.main:
        return False
    owners = {owner(frame.file or "") for frame in thread.wait.stack}
    if "user" in owners:
        return False
    if not owners or thread.is_idle:
        return True
    return "framework" in owners and "executor" not in thread.roles


def activities(proc: ProcessNode) -> list[ThreadNode]:
    """Return the threads and tasks of a process in which the job's own work may go on."""
    threads = (thread for thread in proc.threads if thread.present and not is_a_frameworks(thread))
    tasks = (task for task in proc.typical_tasks if progress.runs_user_code(task))
    return [*threads, *tasks]


def is_a_renewed_timer(thread: ThreadNode) -> bool:
    """Return whether it is a threading.Timer that was started while the job was watched, as when each sets the next."""
    stack = thread.wait.stack
    is_a_timer = bool(stack) and all((frame.file or "").endswith("/threading.py") for frame in stack)
    return is_a_timer and thread.record.samples[0].index > thread.proc.record.samples[0].index


def _is_native(thread: ThreadNode) -> bool:
    frames = thread.proc.host.stack(thread.wait.sample.native)
    return bool(frames) and not any("Py" in frame.function for frame in frames)


def threads_come_and_go(proc: ProcessNode) -> bool:
    """Return whether several threads began or ended while it was watched."""
    brief = [thread for thread in proc.threads if len(thread.waits) < len(proc.record.samples)]
    # A slow timer that sets the next accounts for two: the one that fired and the one that it set.
    renewed = list(filter(is_a_renewed_timer, brief))[:2]
    brief = [thread for thread in brief if thread not in renewed]
    # On a busy machine such a thread may have ended before its stack is read.
    may_be_python = [thread for thread in brief if thread.wait.stack or not _is_native(thread)]
    return len(may_be_python) > 1


def was_a_bystander(job: Job, other: ThreadNode, has_parked: bool = False) -> bool:
    """Return whether a watchdog saw it do the same while the job was healthy, so that it has not taken the work over.

    `has_parked`: the stall is of a kind in which a thread that has done its part may wait by design.
    """
    known, worker = job.capture.history, history.stalled_worker(job)
    if isinstance(other, TaskNode):
        return False
    if not (known and known.work and worker):
        return False
    if other.proc is worker.proc:
        was_there = other.record.tid in known.work.active
    else:
        was_there = (other.proc.record.age_s or 0) > (known.stood_s or 0) + 1
    if not was_there:
        return False
    reading = read_step(job, known.step) if known.step and known.step.kind == "counter" else None
    if known.step is None or reading is None or reading.value is None:
        return not (does_work(other) or has_parked)
    # A paced thread that looks like a worker may be one, unless what has stalled is plainly the job's step.
    return not does_work(other) or (progress.pauses(other) and is_called_a_step(known.step))
