"""Python stacks from our own reading of memory, where py-spy cannot read a build or need not be started again."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

from hangdoctor.knowledge.names import SECRET
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Frame, Stack, Value
from hangdoctor.observe.cpython import interpreter, modules
from hangdoctor.observe.cpython.interpreter import PythonFrame, Runtime
from hangdoctor.observe.cpython.line_numbers import line_of
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.pyspy import DIGESTED, KEPT_IN_LIBRARIES, OUTERMOST
from hangdoctor.observe.memory.reader import Unreadable

_TRIES = 5
_MOST_ITEMS = 32
# _Py_THREAD_ATTACHED, in pycore_pystate.h from 3.13 to 3.15.
_ATTACHED = 1

_library_variables: dict[tuple[int, str, int, bytes], dict[str, int]] = {}


class PythonThread(NamedTuple):
    stack: Stack
    values: tuple[Value, ...]
    attached: bool
    """Whether the thread holds the GIL or, in a free-threaded build, would hold it."""


def thread_names(objects: Objects, runtime: Runtime) -> dict[int, str]:
    """Return the threads' names by ident, or nothing while `threading` is not imported."""
    with contextlib.suppress(Unreadable, KeyError):
        active = modules.global_of(objects, modules.sys_modules(objects, runtime) or 0, "threading", "_active")
        pairs = zip(*modules.columns(objects, active), strict=True)
        named = ((objects.number(ident), objects.follow(thread, "_name")) for ident, thread in pairs if thread)
        return {int(ident): objects.text(name) for ident, name in named if ident and name}
    return {}


def _shown(objects: Objects, address: int) -> tuple[str, object]:
    return objects.type_name(address), objects.text(address) or objects.number(address)


def _digest(objects: Objects, address: int, kind: str, salt: bytes) -> int:
    """Return a keyed digest of a scalar, or of the first items of a container."""
    content: list[object] = [_shown(objects, address)]
    if kind in ("list", "tuple", "dict"):
        entries = objects.entries(address)[:_MOST_ITEMS] if kind == "dict" else [objects.items(address, _MOST_ITEMS)]
        content += objects.length(address), *(_shown(objects, element) for entry in entries for element in entry)
    return int.from_bytes(hashlib.blake2s(ascii(content).encode(), key=salt, digest_size=3).digest(), "little")


def _library_slots(objects: Objects, frame: PythonFrame) -> dict[str, int]:
    """Return the slots that are kept of a library's frame. Names are slow to read, so all processes share them."""
    first_line = objects.int_field(frame.code, "code_first_line")
    code = (objects.minor, frame.file, first_line, interpreter.table_of(objects, frame.code, "code_lines"))
    if code not in _library_variables:
        slots = interpreter.variable_slots(objects, frame)
        _library_variables[code] = {name: slot - frame.address for name, slot in slots.items()}
    slots = {name: frame.address + offset for name, offset in _library_variables[code].items()}
    bound = {name: address for name, slot in slots.items() if (address := objects.reference(slot))}
    kinds = objects.type_names(list(bound.values()))
    return {
        name: slots[name] for name, kind in zip(bound, kinds, strict=True) if kind == "int" or name in KEPT_IN_LIBRARIES
    }


def _values(objects: Objects, depth: int, frame: PythonFrame, salt: bytes) -> Iterator[Value]:
    """Yield the values that pyspy.local_values keeps. A closure's variables are left to values.py."""
    library = is_library(frame.file)
    slots = _library_slots(objects, frame) if library else interpreter.variable_slots(objects, frame)
    for name, slot in slots.items():
        with contextlib.suppress(Unreadable):
            address = objects.reference(slot)
            address = objects.unboxed(address) if library and name == "self" else address
            kind = objects.type_name(address) if address else ""
            if kind in ("", "cell"):
                continue
            if not library and (kind in DIGESTED or SECRET.search(name)):
                yield Value(depth, name, kind, address, digest=_digest(objects, address, kind, salt))
            elif kind in ("int", "float"):
                yield Value(depth, name, kind, number=objects.number(address))
            elif (number := objects.numpy_number(address)) is not None:
                yield Value(depth, name, type(number).__name__, number=number)
            else:
                yield Value(depth, name, kind, None if kind in ("NoneType", "bool") else address)


def _gil(objects: Objects, runtime: Runtime) -> int:
    """Return the GIL's address, before 3.13. In 3.12 each interpreter points to its own GIL."""
    if objects.minor == 12:
        return objects.field(objects.field(runtime.start, "interpreters"), "gil")
    return runtime.start + objects.layout["gil"]


def finds_the_gil(objects: Objects, runtime: Runtime, states: Collection[int]) -> bool:
    """Return whether the GIL is where the layout says. It names its last holder even while it is free."""
    with contextlib.suppress(Unreadable):
        return "thread_status" in objects.layout or objects.field(_gil(objects, runtime), "gil_holder") in states
    return False


def _is_attached(objects: Objects, runtime: Runtime, state: int) -> bool:
    if "thread_status" in objects.layout:
        return objects.int_field(state, "thread_status") == _ATTACHED
    gil = _gil(objects, runtime)
    return objects.field(gil, "gil_holder") == state and objects.int_field(gil, "gil_locked") == 1


def _read_once(objects: Objects, runtime: Runtime, state: int, salt: bytes) -> PythonThread:
    frames = interpreter.frames_of_thread(objects, state)
    stack = tuple(
        Frame(objects.text_field(frame.code, "code_full_name"), frame.file, line_of(objects, frame))
        for frame in reversed(frames)
    )
    values = tuple(value for depth, frame in enumerate(frames) for value in _values(objects, depth, frame, salt))
    return PythonThread(stack, values, _is_attached(objects, runtime, state))


def read_thread(objects: Objects, runtime: Runtime, state: int, salt: bytes) -> PythonThread | None:
    """Return a thread's stack and values. A running thread can tear a reading or cut it short, so try again."""
    best = None
    for _ in range(_TRIES):
        with contextlib.suppress(Unreadable):
            reading = _read_once(objects, runtime, state, salt)
            best = reading if reading.stack else best
            if reading.stack and reading.stack[0].line and OUTERMOST.match(reading.stack[-1].function):
                break
        objects.memory.forget()
    return best
