"""A thread that asks for a lock again while it holds it, as when a finalizer or a signal handler interrupts it."""

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.results import Wait

_LOCKING = ("__enter__", "acquire")


def _interruption_at(wait: Wait, position: int) -> Fact | None:
    """Return what a frame is, if the interpreter calls such a frame at any moment."""
    frame, depth = wait.stack[position], wait.depth(position)
    if frame.name == "__del__" or (frame.name == "__call__" and (frame.file or "").endswith("/weakref.py")):
        return fact("word.finalizer")
    # A handler's second argument is the frame that it interrupted.
    is_given_a_frame = any(value.depth == depth and value.type == "frame" for value in wait.sample.values)
    return fact("word.signal_handler") if is_given_a_frame else None


def _instance(wait: Wait, position: int) -> int | None:
    value = wait.value(position, "self")
    return value.address if value else None


def _calls_a_queue_twice(wait: Wait) -> bool:
    calls = []
    for position, frame in enumerate(wait.stack):
        if frame.name in ("put", "get") and (frame.file or "").endswith("queue.py"):
            calls.append((frame.file, frame.function, _instance(wait, position)))
    return len(set(calls)) < len(calls)


def _interrupter_of_same_object(wait: Wait) -> Fact | None:
    """Return the finalizer or handler that has called a method of the very object whose method it interrupted."""
    instance = _instance(wait, 0) if wait.stack else None
    for position in range(len(wait.stack) if instance else 0):
        if interruption := _interruption_at(wait, position):
            interrupted = (_instance(wait, outer) for outer in range(position + 1, len(wait.stack)))
            return interruption if instance in interrupted else None
    return None


def suggested(thread: ThreadNode) -> Fact | None:
    """Return why the thread is taken to hold the lock that it waits for, where no holder was read."""
    functions = [(frame.file, frame.function) for frame in thread.wait.stack]
    innermost_recurs = bool(functions) and functions[0] in functions[1:]
    if _calls_a_queue_twice(thread.wait) or (innermost_recurs and not thread.proc.coverage.threads):
        return fact("inferred.reenters")
    interruption = _interrupter_of_same_object(thread.wait)
    return fact("inferred.interrupted", by=interruption) if interruption else None


def both_places(thread: ThreadNode) -> Fact | None:
    """Return where a thread took the lock that it waits for and where it asks again, if its `with` block was read."""
    wait, lock = thread.wait, thread.wait.sample.lock
    if lock and lock.in_generator:
        return fact("seen.in_generator")
    if lock is None or lock.holder_depth is None:
        return None
    inside = range(wait.depth(0) - lock.holder_depth)
    first = wait.frame_at(lock.holder_depth)
    if first is None or not inside:
        return None
    second = next((frame for frame in wait.stack if frame.name not in _LOCKING), wait.stack[0])
    interruption = next(filter(None, (_interruption_at(wait, position) for position in inside)), None)
    return fact("seen.taken_again", first=first, second=second, by=interruption)
