"""Threads that may be there only to wait: a daemon between its rounds, a standby, a listener for one signal."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.channels import is_listener
from hangdoctor.analysis.parties import holders, serving
from hangdoctor.knowledge.paths import owner

_GIVEN_WORK = frozenset({"request", "event_loop", "pool_worker", "task"})


def is_a_daemon(thread: ThreadNode) -> bool:
    """Return whether a thread pauses in a loop that does more than wait and that no result ends, as a scheduler's."""
    loop = progress.enclosing_loop(thread) if progress.pauses(thread) else None
    if loop is None or loop.only_waits or thread.proc.group:
        return False
    return loop.runs_until_told and not loop.parties


def can_be_a_signal(thread: ThreadNode) -> bool:
    """Return whether programs make this kind of wait by design: a long poll, a control pipe, a lock used as a gate."""
    if thread.mechanism == "lock":
        awaited = thread.wait.sample.lock
        return awaited is None or not (awaited.holder or awaited.holder_gone)
    return thread.mechanism == "socket" or thread.has("named_pipe")


def _runs_a_function_of_the_users(thread: ThreadNode) -> bool:
    """Return whether a thread was started in the user's code, and not given a request or a package's task."""
    owners = (owner(frame.file or "") for frame in reversed(thread.wait.stack))
    outermost = next((name for name in owners if name != "stdlib"), None)
    return outermost == "user" and not thread.roles & _GIVEN_WORK


def _awaits_its_turn(thread: ThreadNode) -> bool:
    """Return whether a thread may want its file lock to become the leader, or to accept the next client."""
    file = holders.awaited_file(thread)
    others = [proc for proc in holders.file_holders(thread.proc, file) if proc is not thread.proc] if file else []
    if not others or any(proc.main.has("halted") for proc in others):
        return False
    if not any(proc.record.in_job for proc in others):
        return _runs_a_function_of_the_users(thread) and progress.enclosing_loop(thread) is None
    return any(map(is_listener, thread.proc.record.files)) and all(serving.listens(proc.main) for proc in others)


def _awaits_a_signal(thread: ThreadNode) -> bool:
    """Return whether the user's side thread is there for one wait, or an executor's was given an endless watch."""
    if thread is thread.proc.main or not _runs_a_function_of_the_users(thread):
        return False
    loop = progress.enclosing_loop(thread)
    # Without its source, a task may be an endless one.
    if "executor" in thread.roles and thread.proc.host.source(thread.wait.place):
        return loop is not None and loop.runs_until_told
    return loop is None


def is_a_sidecar(thread: ThreadNode) -> bool:
    """Return whether the user has started a whole process for one wait, such as for the notice of a preemption."""
    # Every start method of multiprocessing calls its target from this file.
    is_a_target = any((frame.file or "").endswith("/multiprocessing/process.py") for frame in thread.wait.stack)
    if not is_a_target or not can_be_a_signal(thread):
        return False
    return _runs_a_function_of_the_users(thread) and progress.enclosing_loop(thread) is None


def may_stand_by(thread: ThreadNode) -> bool:
    """Return whether a blocked thread shows no sign of having been stopped in the middle of some work."""
    if thread.mechanism == "file_lock":
        return _awaits_its_turn(thread)
    return can_be_a_signal(thread) and _awaits_a_signal(thread)
