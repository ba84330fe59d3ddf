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
    """It holds the GIL or, where there is none, would hold it."""


def thread_names(objects: Objects, runtime: Runtime) -> dict[int, str]:
    """By ident. Empty while `threading` is not imported."""
    with contextlib.suppress(Unreadable, KeyError):
        (threading,) = modules.look_up(objects, modules.sys_modules(objects, runtime) or 0, "threading")
        (active,) = modules.look_up(objects, modules.globals_of(objects, threading), "_active")
        pairs = zip(*modules.columns(objects, active), strict=True)
        named = ((objects.number(ident), objects.follow(thread, "_name")) for ident, thread in pairs if thread)
        return {int(ident): objects.text(name) for ident, name in named if ident and name}
    return {}


def _shown(objects: Objects, address: int) -> tuple[str, object]:
    return objects.type_name(address), objects.text(address) or objects.number(address)


def _digest(objects: Objects, address: int, kind: str, salt: bytes) -> int:
    """Of a scalar, or of the first items of a container."""
    content: list[object] = [_shown(objects, address)]
    if kind in ("list", "tuple", "dict"):
        entries = objects.entries(address)[:_MOST_ITEMS] if kind == "dict" else [objects.items(address, _MOST_ITEMS)]
        content += objects.length(address), *(_shown(objects, each) for entry in entries for each in entry)
    return int.from_bytes(hashlib.blake2s(ascii(content).encode(), key=salt, digest_size=3).digest(), "little")


def _library_slots(objects: Objects, frame: PythonFrame) -> dict[str, int]:
    """Those that are kept. The names lie all over the heap, and are the same in each process that runs this code."""
    first_line = objects.memory.integer(frame.code + objects.at["code_first_line"])
    code = (objects.minor, frame.file, first_line, interpreter.table_of(objects, frame.code, "code_lines"))
    if code not in _library_variables:
        slots = interpreter.variable_slots(objects, frame)
        _library_variables[code] = {name: slot - frame.address for name, slot in slots.items()}
    slots = {name: frame.address + offset for name, offset in _library_variables[code].items()}
    bound = {name: address for name, slot in slots.items() if (address := objects.memory.word(slot) & ~3)}
    kinds = objects.type_names(list(bound.values()))
    return {
        name: slots[name] for name, kind in zip(bound, kinds, strict=True) if kind == "int" or name in KEPT_IN_LIBRARIES
    }


def _values(objects: Objects, depth: int, frame: PythonFrame, salt: bytes) -> Iterator[Value]:
    """Those that pyspy.local_values keeps. A closure's variables are left to values.py."""
    library = is_library(frame.file)
    for name, slot in (_library_slots if library else interpreter.variable_slots)(objects, frame).items():
        with contextlib.suppress(Unreadable):
            address = objects.memory.word(slot) & ~3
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
    """Before 3.13. In 3.12 each interpreter points to its own."""
    if objects.minor == 12:
        return objects.field(objects.field(runtime.start, "interpreters"), "gil")
    return runtime.start + objects.at["gil"]


def finds_the_gil(objects: Objects, runtime: Runtime, states: Collection[int]) -> bool:
    """Whether it is where the layout says. It names its last holder even while it is free."""
    with contextlib.suppress(Unreadable):
        return "thread_status" in objects.at or objects.field(_gil(objects, runtime), "gil_holder") in states
    return False


def _is_attached(objects: Objects, runtime: Runtime, state: int) -> bool:
    if "thread_status" in objects.at:
        return objects.memory.integer(state + objects.at["thread_status"]) == _ATTACHED
    gil = _gil(objects, runtime)
    return objects.field(gil, "gil_holder") == state and objects.memory.integer(gil + objects.at["gil_locked"]) == 1


def _read_once(objects: Objects, runtime: Runtime, state: int, salt: bytes) -> PythonThread:
    frames = interpreter.frames_of_thread(objects, state)
    stack = tuple(
        Frame(objects.text(objects.field(each.code, "code_full_name")), each.file, line_of(objects, each))
        for each in reversed(frames)
    )
    values = tuple(value for depth, each in enumerate(frames) for value in _values(objects, depth, each, salt))
    return PythonThread(stack, values, _is_attached(objects, runtime, state))


def read_thread(objects: Objects, runtime: Runtime, state: int, salt: bytes) -> PythonThread | None:
    """A thread that runs meanwhile can cut its stack short or tear its innermost frame, and is then read again."""
    found = None
    for _ in range(_TRIES):
        with contextlib.suppress(Unreadable):
            reading = _read_once(objects, runtime, state, salt)
            found = reading if reading.stack else found
            if reading.stack and reading.stack[0].line and OUTERMOST.match(reading.stack[-1].function):
                break
        objects.memory.forget()
    return found
