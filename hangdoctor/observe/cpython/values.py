"""The values that are not read with a stack: globals, attributes, closures, and a suspended coroutine's locals."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from hangdoctor.knowledge.frames import attributes_to_store, lock_file_attributes
from hangdoctor.knowledge.names import NOT_A_STEP, SECRET, STEP, WAITING
from hangdoctor.knowledge.paths import is_library, worth_reading
from hangdoctor.model import Stack, Value
from hangdoctor.observe.cpython.interpreter import PythonFrame, names_used, variable_slots, variables
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.running_numbers import running_numbers
from hangdoctor.observe.memory.reader import Unreadable

_MOST_VALUES = 200
_MOST_FRAMES = 8
_MOST_SUMMED = 16
_SIZED = {"list", "dict", "collections.deque", "bytearray", "bytes", "collections.defaultdict", "Counter"}
_AWAITED = {"_thread.lock", "_thread.RLock", "Lock", "RLock", "Queue", "Event", "Condition", "Semaphore"}


def all_values(objects: Objects, frames: list[PythonFrame], stack: Stack) -> tuple[Value, ...]:
    """Return the locals of the job's own frames, and the values that `read_values` adds."""
    values = []
    for depth, frame in enumerate(frames):
        if is_library(frame.file):
            continue
        for name, slot in variable_slots(objects, frame).items():
            address = objects.unboxed(objects.reference(slot))
            if (kind := objects.type_name(address)) and not SECRET.search(name):
                number = objects.number(address)
                values.append(Value(depth, name, kind, address if number is None else None, number))
    return (*values, *read_values(objects, frames, stack, values))


def _describe(objects: Objects, depth: int, name: str, address: int) -> Value | None:
    kind = objects.type_name(address)
    if kind in ("int", "float", "bool") and not SECRET.search(name):
        return Value(depth, name, kind, number=objects.number(address), shared=True)
    if kind in _SIZED:
        return Value(depth, f"len({name})", "int", number=objects.length(address), shared=True)
    return Value(depth, name, kind, address, shared=True) if kind in _AWAITED else None


def _sum_of_items(objects: Objects, depth: int, name: str, address: int) -> Value | None:
    """Return the sum of a small dict or list, whose length would not show that the counters in it move."""
    kind = objects.type_name(address)
    if kind not in ("dict", "list", "collections.defaultdict", "Counter") or SECRET.search(name):
        return None
    if not 0 < objects.length(address) <= _MOST_SUMMED:
        return None
    named = dict(enumerate(objects.items(address))) if kind == "list" else objects.named(address)
    counters = (counter for key, counter in named.items() if not (WAITING.search(str(key)) or SECRET.search(str(key))))
    total = sum(number for counter in counters if isinstance(number := objects.number(counter), int))
    return Value(depth, f"sum({name})", "int", number=total % 2**31, shared=True) if total else None


def _with_attributes(objects: Objects, depth: int, name: str, address: int, used: set[str]) -> Iterator[Value | None]:
    yield _describe(objects, depth, name, address)
    yield _sum_of_items(objects, depth, name, address)
    for attribute, value in objects.attributes(address).items():
        is_wanted = attribute in used or STEP.search(attribute)
        if is_wanted and not NOT_A_STEP.fullmatch(f"{objects.type_name(address)}.{attribute}"):
            yield _describe(objects, depth, f"{name}.{attribute}", value)
            yield _sum_of_items(objects, depth, f"{name}.{attribute}", value)


def _own_frames(frames: list[PythonFrame], stack: Stack) -> list[tuple[int, PythonFrame]]:
    """Return the job's own frames that are in the stack too, each with its depth, innermost first."""
    depths = worth_reading([frame.file for frame in frames[: len(stack)]], _MOST_FRAMES)
    return [(depth, frames[depth]) for depth in depths if frames[depth].function == stack[-1 - depth].name]


def _cells(objects: Objects, frame: PythonFrame) -> dict[str, int]:
    held = {name: objects.reference(slot) for name, slot in variable_slots(objects, frame).items()}
    return {name: address for name, address in held.items() if objects.type_name(address) == "cell"}


def _of_own_frames(
    objects: Objects, frames: list[PythonFrame], stack: Stack, known: Iterable[Value]
) -> Iterator[Value | None]:
    for position, (depth, frame) in enumerate(_own_frames(frames, stack)):
        with contextlib.suppress(Unreadable):
            used = names_used(objects, frame.code)
            own = {local.name: local.address for local in known if local.depth == depth and local.address}
            # `known` lacks a closure's variables. Another thread may change those of an outer frame.
            if position == 0:
                own |= _cells(objects, frame)
            scope = objects.named(objects.field(frame.address, "frame_globals"))
            used_globals = [(name, address) for name, address in scope.items() if name in used]
            for name, address in (*own.items(), *used_globals):
                with contextlib.suppress(Unreadable):
                    yield from _with_attributes(objects, depth, name, objects.unboxed(address), used)


def _count(objects: Objects, address: int) -> int | float | None:
    return objects.length(address) if objects.type_name(address) in _SIZED else objects.number(address)


def has_library_counter(frame: PythonFrame) -> bool:
    return any(row.counts for row in attributes_to_store(frame.file, frame.function))


def _of_library_frames(objects: Objects, frames: list[PythonFrame]) -> Iterator[Value]:
    for depth, frame in enumerate(frames):
        for row in attributes_to_store(frame.file, frame.function):
            with contextlib.suppress(Unreadable, IndexError):
                owner, name = variables(objects, frame)[0], f"self.{row.attribute}"
                if row.sum_of:
                    counts = [_count(objects, part) for path in row.sum_of if (part := objects.follow(owner, path))]
                    if known := [count for count in counts if count is not None]:
                        yield Value(depth, name, number=sum(known), shared=True)
                elif address := objects.follow(owner, row.attribute):
                    number = objects.number(address)
                    yield Value(depth, name, None, address if number is None else None, number, shared=True)


def read_values(objects: Objects, frames: list[PythonFrame], stack: Stack, known: Sequence[Value]) -> list[Value]:
    have = {(value.depth, value.name) for value in known if value.type != "cell"}
    own = [value for value in _of_own_frames(objects, frames, stack, known) if value]
    new = [value for value in own if (value.depth, value.name) not in have]
    return [*new[:_MOST_VALUES], *_of_library_frames(objects, frames)]


def reread_numbers(
    objects: Objects, frames: list[PythonFrame], stack: Stack, values: tuple[Value, ...]
) -> tuple[Value, ...]:
    """Return the values with a running thread's innermost numbers read again. Half of single reads give garbage."""
    for depth, frame in _own_frames(frames, stack)[:1]:
        with contextlib.suppress(Unreadable):
            seen = running_numbers(objects, frame)
            numbers = {name: number for name, number in seen.items() if not SECRET.search(name)}
            shared = {value.name for value in values if value.depth == depth and value.shared}
            corrected = [value for value in values if value.depth != depth or value.name not in numbers]
            for name, number in numbers.items():
                if number is not None:
                    corrected.append(Value(depth, name, type(number).__name__, number=number, shared=name in shared))
            return tuple(corrected)
    return values


def awaited_lock_file(objects: Objects, frames: list[PythonFrame]) -> str | None:
    """Return the lock file that a library is polling for."""
    for frame in frames[-4:]:
        if paths := lock_file_attributes(frame.file, frame.function):
            with contextlib.suppress(Unreadable, IndexError):
                lock = variables(objects, frame)[0]
                for path in paths:
                    if address := objects.follow(lock, path):
                        return objects.text(address)
                # filelock keeps its context in a thread-local, but names the file in a local.
                for address in variables(objects, frame):
                    if text := objects.text(address):
                        return text
    return None
