"""Threads that may be there only to wait: a daemon between its rounds, a standby, a listener for one signal.

These are only the shapes of such code. `demand.py` weighs them against the signs that a thread is needed.
"""

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.job.channels import is_listener
from hangdoctor.analysis.parties import holders, serving
from hangdoctor.analysis.progress.loops import is_called_by_the_user, is_in_user_code
from hangdoctor.knowledge.paths import owner

_GIVEN_WORK = frozenset({"request", "event_loop", "pool_worker", "task"})


def is_a_daemon(thread: ThreadNode) -> bool:
    """Return whether a thread pauses in a loop that does more than wait and that no result ends, as a scheduler's."""
    loop = progress.enclosing_loop(thread) if progress.pauses(thread) else None
    if loop is None or loop.only_waits or thread.proc.group:
        return False
    return loop.runs_until_told and not loop.parties


def may_be_parked(entry: ThreadNode) -> bool:
    """Return whether a thread may only keep its process alive. A poll for a file may, if the file says to stop."""
    if entry.mechanism != "sleep" and not entry.has("event"):
        return False
    loop = progress.enclosing_loop(entry)
    return loop is None or "outside" not in loop.tested or loop.source.until_stopped


def _can_be_a_signal(thread: ThreadNode) -> bool:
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


def _other_holders_of_its_file(thread: ThreadNode) -> list[ProcessNode]:
    file = holders.awaited_file(thread)
    return [proc for proc in holders.file_holders(thread.proc, file) if proc is not thread.proc] if file else []


def _lock_holders(thread: ThreadNode) -> list[ThreadNode]:
    if thread.mechanism == "lock":
        return list(filter(None, [holders.recorded_holder(thread)]))
    return [proc.main for proc in _other_holders_of_its_file(thread)] if thread.mechanism == "file_lock" else []


def awaits_its_turn_to_listen(thread: ThreadNode) -> bool:
    """Return whether a thread wants a lock whose holder runs the same function, and waits there for a client."""
    place, holding = thread.wait.place, _lock_holders(thread)
    if place is None or not holding:
        return False

    def listens_there(holder: ThreadNode) -> bool:
        functions = {(frame.file, frame.function) for frame in holder.wait.stack}
        return serving.listens(holder) and (place.file, place.function) in functions

    return all(map(listens_there, holding))


def _awaits_its_turn(thread: ThreadNode) -> bool:
    """Return whether a thread may want its file lock to become the leader, or to accept the next client."""
    others = _other_holders_of_its_file(thread)
    if not others or any(proc.main.has("halted") for proc in others):
        return False
    if not any(proc.record.in_job for proc in others):
        return _runs_a_function_of_the_users(thread) and progress.enclosing_loop(thread) is None
    return any(map(is_listener, thread.proc.record.files)) and all(serving.listens(proc.main) for proc in others)


def may_never_end(task: ThreadNode) -> bool:
    """Return whether a task loops until it is told to stop, and so has no result. Without its source, it may."""
    loop = progress.enclosing_loop(task)
    return loop.runs_until_told if loop else task.proc.host.source(task.wait.place) is None


def _awaits_a_signal(thread: ThreadNode) -> bool:
    """Return whether the user's side thread is there for one wait, or an executor's was given an endless watch."""
    if thread is thread.proc.main or not _runs_a_function_of_the_users(thread):
        return False
    return may_never_end(thread) if "executor" in thread.roles else progress.enclosing_loop(thread) is None


def is_a_sidecar(thread: ThreadNode) -> bool:
    """Return whether the user has started a whole process for one wait, such as for the notice of a preemption."""
    # Every start method of multiprocessing calls its target from this file.
    is_a_target = any((frame.file or "").endswith("/multiprocessing/process.py") for frame in thread.wait.stack)
    if not is_a_target or not _can_be_a_signal(thread):
        return False
    return _runs_a_function_of_the_users(thread) and progress.enclosing_loop(thread) is None


def may_stand_by(thread: ThreadNode) -> bool:
    """Return whether a blocked thread shows no sign of having been stopped in the middle of some work."""
    if thread.mechanism == "file_lock":
        return _awaits_its_turn(thread)
    return _can_be_a_signal(thread) and _awaits_a_signal(thread)


def may_exist_to_wait(thread: ThreadNode) -> bool:
    """Return whether a thread's code may be there only to make this wait: it is a library's, or loops around it."""
    wait = thread.wait
    if not progress.runs_user_code(thread) or thread.proc.host.source(wait.place) is None:
        return True
    if (loop := progress.enclosing_loop(thread)) is None:
        return False
    if loop.source.kind == "for" and loop.source.first not in loop.lines:
        return False
    # A library's loop that has called back into the user's code is not waiting for its own input.
    is_a_callback = is_called_by_the_user(wait) and not is_in_user_code(wait.frame_at(loop.depth))
    return not is_a_callback


def may_only_listen(thread: ThreadNode) -> bool:
    """Return whether a thread's wait may be a long poll or a control pipe, in code that may be there to make it."""
    return _can_be_a_signal(thread) and may_exist_to_wait(thread)


def carries_work(thread: ThreadNode) -> bool:
    """Return whether a thread is an event loop, or runs the tasks or requests that others give it."""
    return "executor" in thread.roles or bool(thread.roles & _GIVEN_WORK)


def is_a_side_listener(thread: ThreadNode) -> bool:
    """Return whether a side thread may only listen. Pools and libraries are full of those, so it is no suspect."""
    return thread is not thread.proc.main and not carries_work(thread) and may_only_listen(thread)
