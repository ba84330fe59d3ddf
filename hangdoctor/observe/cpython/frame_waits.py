"""What a sleeping thread's frames say of its wait, where the kernel does not show it."""

import math

from hangdoctor.observe.cpython import interpreter
from hangdoctor.observe.cpython.interpreter import PythonFrame, c_method, variable
from hangdoctor.observe.cpython.objects import POINTER_BITS, Objects

# The opcode that calls __enter__, by minor version. From 3.14 that is an ordinary call, of four code units.
_ENTERS = {8: 143, 9: 143, 10: 143, 11: 53, 12: 53, 13: 2}
_CALL_UNITS = 4
_MOST_SLOTS = 32
_LOCKS = ("_thread.lock", "_thread.RLock")


def _is_in_threading(frame: PythonFrame, *functions: str) -> bool:
    return frame.function in functions and frame.file.endswith("/threading.py")


def has_timeout(objects: Objects, frame: PythonFrame) -> bool | None:
    """Return whether a join or Condition.wait has a timeout. Queues, events, futures and semaphores use the latter."""
    if not _is_in_threading(frame, "wait", "join", "_wait_for_tstate_lock"):
        return None
    timeout = variable(objects, frame, "timeout")
    if not (kind := objects.type_name(timeout)):
        return None
    return kind != "NoneType" and objects.number(timeout) != -1


def given_timeout_s(objects: Objects, frames: list[PythonFrame]) -> float | None:
    """Return the `timeout` of the outermost library call below the job's own code that has one."""
    for frame in interpreter.library_calls(frames):
        # selectors turns its timeout into milliseconds, which the system call shows.
        if not frame.file.endswith("/selectors.py") and (timeout := variable(objects, frame, "timeout")):
            seconds = objects.number(timeout)
            return float(seconds) if seconds and 0 < seconds < math.inf else None
    return None


def _is_at_enter(objects: Objects, frame: PythonFrame, instruction: int) -> bool:
    if objects.minor < 11:
        # Before 3.11 the bytecode is an object of its own, whose pointer is followed by co_consts and co_names.
        start = objects.memory.word(frame.code + objects.layout["code_names"] - 16) + objects.layout["bytes_data"]
    else:
        start = frame.code + objects.layout["code_bytes"]
    return objects.memory.read(start + 2 * instruction, 1)[0] == _ENTERS[objects.minor]


def _depth_of_block_at(objects: Objects, frame: PythonFrame, instruction: int) -> int:
    """Return the height of the value stack in a block that begins at the instruction, or 0."""
    begun = set()
    for first, _, handler, depth in interpreter.handlers(objects, frame.code):
        if first == instruction and handler not in begun:
            return depth
        begun.add(handler)
    return 0


def _entering_before_3_11(objects: Objects, frame: PythonFrame) -> int:
    """Return the lock that is being entered. Its __exit__ is the first above those of the enclosing blocks."""
    floor = interpreter.handler_depth(objects, frame)
    methods = (c_method(objects, slot) for slot in interpreter.stack_slots(objects, frame, floor + _MOST_SLOTS)[floor:])
    lock = next((owner for name, owner in methods if name == "__exit__"), 0)
    if objects.type_name(lock) not in _LOCKS:
        return 0
    # A thread can lose the GIL just after it has entered, and that slot is then stale. glibc counts the waiters.
    return lock if objects.memory.integer(objects.memory.word(lock + objects.header) + 4) > 0 else 0


def lock_being_entered(objects: Objects, frame: PythonFrame) -> int:
    """Return the lock that the frame's `with` is waiting to enter, or 0. Such a wait has no timeout."""
    if _is_in_threading(frame, "__enter__"):
        return objects.follow(variable(objects, frame, "self"), "_lock") or 0
    instruction = interpreter.instruction_of(objects, frame)
    if objects.minor not in _ENTERS:
        if (depth := _depth_of_block_at(objects, frame, instruction + _CALL_UNITS)) < 2:
            return 0
        leave, lock, enter = (slot & POINTER_BITS for slot in interpreter.stack_slots(objects, frame, depth + 1)[-3:])
        names = c_method(objects, leave)[0], c_method(objects, enter)[0]
        return lock if names == ("__exit__", "__enter__") else 0
    if not _is_at_enter(objects, frame, instruction):
        return 0
    if objects.minor < 11:
        return _entering_before_3_11(objects, frame)
    if not (depth := _depth_of_block_at(objects, frame, instruction + 1)):
        return 0
    # 3.11 has put the bound __exit__ in the object's place by now; later versions do that afterwards.
    top = interpreter.stack_slots(objects, frame, depth)[-1]
    return c_method(objects, top)[1] or top
