"""Which threads may be doing the job's work. No answer here depends on what the job calls its threads or functions."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import Job, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.progress.changes import changes_of
from hangdoctor.analysis.watchdog import history
from hangdoctor.analysis.watchdog.work import is_called_a_step, read_step
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.paths import owner

_UNDER_ANY_WAIT = ("libc.", "libc-", "libpthread", "ld-musl")


def does_work(thread: ThreadNode) -> bool:
    """Return whether a thread advances, and is more than a periodic helper. Unlike `is_working`, this ignores names."""
    if thread.is_working:
        return True
    if thread.motion != "advancing" or not thread.may_be_working or progress.only_logs(thread):
        return False
    loop = progress.enclosing_loop(thread)
    return loop is None or not loop.is_endless


def only_keeps_alive(thread: ThreadNode) -> bool:
    """Return whether a thread sleeps in an endless loop that does nothing else."""
    loop = progress.enclosing_loop(thread) if thread.mechanism == "sleep" else None
    if loop is None or not loop.is_endless or not loop.only_waits:
        return False
    return loop.effects <= {"pause"} and not loop.source.assigns


def _does_little(thread: ThreadNode) -> bool:
    return (thread.share("cpu_s") or 0) < thresholds.ASLEEP_SHARE and not progress.streams_data(thread)


def is_periodic(thread: ThreadNode) -> bool:
    """Return whether a thread beside the main thread does a little between pauses, until it is told to stop."""
    if thread is thread.proc.main or not progress.pauses(thread):
        return False
    loop = progress.enclosing_loop(thread)
    return loop is not None and loop.runs_until_told and _does_little(thread)


def keeps_its_state(thread: ThreadNode) -> bool:
    """Return whether nothing that a thread's loop can reach has changed, but for the insides of libraries' objects."""
    return all(change.opaque for change in changes_of(thread, progress.enclosing_loop(thread)))


def only_polls(thread: ThreadNode) -> bool:
    """Return whether a thread repeats a loop that only tests and pauses, inside a loop that was not read in full."""
    loop = progress.enclosing_loop(thread) if thread.motion == "unread" else None
    if loop is None or not loop.may_be_reentered:
        return False
    return loop.only_waits and loop.iterates and _does_little(thread)


def is_a_frameworks(thread: ThreadNode) -> bool:
    """Return whether a known library started a thread for its own ends, to run none of the job's code."""
    owners = {owner(frame.file or "") for frame in thread.wait.stack}
    if thread is thread.proc.main or "user" in owners:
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
    """Return whether a thread is a threading.Timer that began during the watching, as when each sets the next."""
    stack = thread.wait.stack
    is_a_timer = bool(stack) and all((frame.file or "").endswith("/threading.py") for frame in stack)
    return is_a_timer and thread.record.samples[0].index > thread.proc.record.samples[0].index


def _is_native(thread: ThreadNode) -> bool:
    """Return whether a thread is seen in a library's code, and not in Python's. A stack may break off within libc."""
    frames = thread.proc.host.stack(thread.wait.sample.native)
    is_beyond_libc = any(not (frame.library or "").startswith(_UNDER_ANY_WAIT) for frame in frames)
    return is_beyond_libc and not any("Py" in frame.function for frame in frames)


def threads_come_and_go(proc: ProcessNode) -> bool:
    """Return whether several of a process's threads began or ended while it was watched."""
    brief = [thread for thread in proc.threads if len(thread.waits) < len(proc.record.samples)]
    # A slow timer that sets the next accounts for two: the timer that fired and the timer that it set.
    renewed = list(filter(is_a_renewed_timer, brief))[:2]
    brief = [thread for thread in brief if thread not in renewed]
    # On a busy machine such a thread may have ended before its stack is read.
    may_be_python = [thread for thread in brief if thread.wait.stack or not _is_native(thread)]
    return len(may_be_python) > 1


def was_a_bystander(job: Job, thread: ThreadNode, has_parked: bool = False) -> bool:
    """Return whether a watchdog saw a thread do the same while the job was healthy, so it has not taken over.

    `has_parked`: the stall is of a kind in which a thread that has done its part may wait by design.
    """
    watchdog, worker = job.capture.history, history.stalled_worker(job)
    if isinstance(thread, TaskNode):
        return False
    if not (watchdog and watchdog.work and worker):
        return False
    if thread.proc is worker.proc:
        was_there = thread.record.tid in watchdog.work.active
    else:
        was_there = (thread.proc.record.age_s or 0) > (watchdog.stood_s or 0) + 1
    if not was_there:
        return False
    reading = read_step(job, watchdog.step) if watchdog.step and watchdog.step.kind == "counter" else None
    if watchdog.step is None or reading is None or reading.value is None:
        return not (does_work(thread) or has_parked)
    # A paced thread that looks like a worker may be one, unless what has stalled is plainly the job's step.
    return not does_work(thread) or (progress.pauses(thread) and is_called_a_step(watchdog.step))
