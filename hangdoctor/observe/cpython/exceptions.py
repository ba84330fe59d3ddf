"""The exception that has ended a process's main code, or that its main thread has in hand. No message is read."""

import contextlib
from collections.abc import Iterator
from itertools import pairwise

from hangdoctor.model import Frame, Raised
from hangdoctor.observe.cpython import modules
from hangdoctor.observe.cpython.interpreter import PythonFrame, Runtime, frame_at, handler_depth, stack_slots
from hangdoctor.observe.cpython.line_numbers import line_at
from hangdoctor.observe.cpython.objects import POINTER_BITS, Objects
from hangdoctor.observe.memory.reader import Unreadable

_STARTS_A_PROGRAM = ("<module>", "_run_module_as_main")
_ARE_NO_FAILURES = ("SystemExit", "GeneratorExit", "StopIteration", "StopAsyncIteration", "CancelledError")
_IS_AN_EXCEPTION = 1 << 30  # Py_TPFLAGS_BASE_EXC_SUBCLASS
_MOST_FRAMES, _MOST_KEPT_FRAMES = 1_100, 32
_MOST_FIELDS, _MOST_GENERATORS, _MOST_SLOTS = 6, 16, 256
# On entering a handler, CPython pushes two exceptions, each as three values before 3.11.
_PUSHED_SLOTS = 6


def traceback_frames(objects: Objects, link: int) -> Iterator[tuple[PythonFrame, Frame]]:
    """Yield a traceback's frames, outermost first, each with the line at which the exception left it."""
    for _ in range(_MOST_FRAMES):
        if not link:
            return
        offset = objects.memory.integer(link + objects.header + 16)
        link, address = objects.memory.words(link + objects.header, 2)
        if objects.minor >= 11:
            address = objects.memory.word(address + objects.header + 8)
        if frame := frame_at(objects, address):
            yield frame, Frame(frame.function, frame.file, line_at(objects, frame.code, offset // 2))


def _is_an_exception(objects: Objects, address: int) -> bool:
    return bool(objects.type_name(address) and objects.type_of(address).flags & _IS_AN_EXCEPTION)


def _traceback_of(objects: Objects, exception: int) -> list[tuple[PythonFrame, Frame]]:
    if not _is_an_exception(objects, exception) or objects.type_name(exception) in _ARE_NO_FAILURES:
        return []
    fields = objects.memory.words(exception + objects.header, _MOST_FIELDS)
    link = next((field for field in fields if objects.type_name(field) == "traceback"), 0)
    return list(traceback_frames(objects, link))


def _stack(traceback: list[tuple[PythonFrame, Frame]]) -> tuple[Frame, ...]:
    return tuple(place for _, place in traceback[::-1][:_MOST_KEPT_FRAMES])


def _last_printed(objects: Objects, runtime: Runtime) -> int:
    """Return the exception that the interpreter has printed. It keeps that in sys.last_value (3.8 to 3.15)."""
    loaded = modules.sys_modules(objects, runtime)
    return modules.global_of(objects, loaded, "sys", "last_value") if loaded else 0


def crashed_frames(objects: Objects, runtime: Runtime) -> list[PythonFrame]:
    """Return the frames of the main code that has crashed. Its traceback keeps them, with their variables."""
    with contextlib.suppress(Unreadable, KeyError):
        return [frame for frame, _ in _traceback_of(objects, _last_printed(objects, runtime))]
    return []


def _uncaught(objects: Objects, runtime: Runtime) -> Raised | None:
    exception = _last_printed(objects, runtime)
    traceback = _traceback_of(objects, exception)
    # pytest and debuggers set it too, to an exception that they have caught.
    if not traceback or traceback[0][0].function not in _STARTS_A_PROGRAM:
        return None
    return Raised(objects.type_name(exception), "uncaught", _stack(traceback))


def _being_handled(objects: Objects, thread_state: int) -> int:
    """Return what sys.exception() would, or 0. Each running generator has an entry of its own before the thread's."""
    entry = objects.field(thread_state, "thread_exceptions")
    for _ in range(_MOST_GENERATORS):
        if not entry:
            break
        if objects.minor >= 11:
            exception, entry = objects.memory.words(entry, 2)
        else:
            _, exception, _, entry = objects.memory.words(entry, 4)
        if _is_an_exception(objects, exception):
            return exception
    return 0


def _is_passing_through(objects: Objects, frame: PythonFrame, exception: int) -> bool:
    """Return whether the frame is in a `finally` or leaves a `with`. An `except` takes the exception off the stack."""
    count = min(handler_depth(objects, frame) + _PUSHED_SLOTS, _MOST_SLOTS)
    slots = [slot & POINTER_BITS for slot in stack_slots(objects, frame, count)]
    # A slot that was popped keeps its value, but the call that the frame is in has overwritten the one below it.
    below = (before for before, slot in pairwise(slots) if slot == exception)
    if objects.minor < 11:
        return any(objects.type_name(slot) == "traceback" for slot in below)
    return any(objects.type_name(slot) == "NoneType" or _is_an_exception(objects, slot) for slot in below)


def _in_hand(objects: Objects, thread_state: int, frames: list[PythonFrame]) -> Raised | None:
    exception = _being_handled(objects, thread_state)
    traceback = _traceback_of(objects, exception)
    addresses = [frame.address for frame in frames]
    if not traceback or traceback[0][0].address not in addresses:
        return None
    depth = addresses.index(traceback[0][0].address)
    is_passing = _is_passing_through(objects, frames[depth], exception)
    return Raised(objects.type_name(exception), "unwinding" if is_passing else "caught", _stack(traceback), depth)


def raised_in_main(objects: Objects, runtime: Runtime, thread_state: int, frames: list[PythonFrame]) -> Raised | None:
    """Return the exception of the main thread, whose state and frames are given."""
    if not frames or frames[0].function not in _STARTS_A_PROGRAM:
        with contextlib.suppress(Unreadable, KeyError):
            if uncaught := _uncaught(objects, runtime):
                return uncaught
    with contextlib.suppress(Unreadable):
        return _in_hand(objects, thread_state, frames) if frames else None
    return None
