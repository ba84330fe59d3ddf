"""Counters and named locks that py-spy does not show: globals, attributes and closures."""

import contextlib
from collections.abc import Iterable, Iterator

from hangdoctor.knowledge.frames import attributes_to_store, lock_file_attributes
from hangdoctor.knowledge.names import NOT_A_STEP, SECRET, STEP, WAITING
from hangdoctor.knowledge.paths import is_library, worth_reading
from hangdoctor.model import Exit, Stack, Value
from hangdoctor.observe.cpython.interpreter import PythonFrame, names_used, variable_slots, variables
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.running_numbers import running_numbers
from hangdoctor.observe.memory.reader import Unreadable

_MOST_VALUES = 200
_MOST_FRAMES = 8
_MOST_SUMMED = 16
_SIZED = {"list", "dict", "collections.deque", "bytearray", "bytes", "collections.defaultdict", "Counter"}
_AWAITED = {"_thread.lock", "_thread.RLock", "Lock", "RLock", "Queue", "Event", "Condition", "Semaphore"}


def _describe(objects: Objects, depth: int, name: str, address: int) -> Value | None:
    kind = objects.type_name(address)
    if kind in ("int", "float", "bool") and not SECRET.search(name):
        return Value(depth, name, kind, number=objects.number(address), shared=True)
    if kind in _SIZED:
        return Value(depth, f"len({name})", "int", number=objects.length(address), shared=True)
    return Value(depth, name, kind, address, shared=True) if kind in _AWAITED else None


def _sum_of_items(objects: Objects, depth: int, name: str, address: int) -> Value | None:
    """Counters are often kept in a small dict or list, whose length does not show that they move."""
    kind = objects.type_name(address)
    if kind not in ("dict", "list", "collections.defaultdict", "Counter") or SECRET.search(name):
        return None
    if not 0 < objects.length(address) <= _MOST_SUMMED:
        return None
    named = dict(enumerate(objects.items(address))) if kind == "list" else objects.named(address)
    counters = (each for key, each in named.items() if not (WAITING.search(str(key)) or SECRET.search(str(key))))
    total = sum(number for each in counters if isinstance(number := objects.number(each), int))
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
    """With their depths, innermost first, and only those that py-spy saw too."""
    depths = worth_reading([frame.file for frame in frames[: len(stack)]], _MOST_FRAMES)
    return [(at, frames[at]) for at in depths if frames[at].function == stack[-1 - at].name]


def _of_own_frames(
    objects: Objects, frames: list[PythonFrame], stack: Stack, known: Iterable[Value]
) -> Iterator[Value | None]:
    for position, (depth, frame) in enumerate(_own_frames(frames, stack)):
        with contextlib.suppress(Unreadable):
            used = names_used(objects, frame.code)
            found = {local.name: local.address for local in known if local.depth == depth and local.address}
            # py-spy 0.4.4 leaves a closure's variables out. Those of an outer frame may be another thread's doing.
            for name, slot in variable_slots(objects, frame).items() if position == 0 else ():
                if objects.type_name(cell := objects.memory.word(slot) & ~3) == "cell":
                    found[name] = cell
            shared = objects.named(objects.field(frame.address, "frame_globals"))
            for name, address in (*found.items(), *(each for each in shared.items() if each[0] in used)):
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
                    counts = [_count(objects, at) for path in row.sum_of if (at := objects.follow(owner, path))]
                    if known := [each for each in counts if each is not None]:
                        yield Value(depth, name, number=sum(known), shared=True)
                elif address := objects.follow(owner, row.attribute):
                    number = objects.number(address)
                    yield Value(depth, name, None, address if number is None else None, number, shared=True)


def read_values(objects: Objects, frames: list[PythonFrame], stack: Stack, known: tuple[Value, ...]) -> list[Value]:
    have = {(value.depth, value.name) for value in known if value.type != "cell"}
    own = [value for value in _of_own_frames(objects, frames, stack, known) if value]
    return [value for value in own if (value.depth, value.name) not in have][:_MOST_VALUES] + list(
        _of_library_frames(objects, frames)
    )


def reread_numbers(
    objects: Objects, frames: list[PythonFrame], stack: Stack, values: tuple[Value, ...]
) -> tuple[Value, ...]:
    """Corrects the values of a running thread's innermost frame, for which one read gives garbage half the time."""
    for depth, frame in _own_frames(frames, stack)[:1]:
        with contextlib.suppress(Unreadable):
            numbers = {name: each for name, each in running_numbers(objects, frame).items() if not SECRET.search(name)}
            shared = {value.name for value in values if value.depth == depth and value.shared}
            return (
                *(value for value in values if value.depth != depth or value.name not in numbers),
                *(
                    Value(depth, name, type(each).__name__, number=each, shared=name in shared)
                    for name, each in numbers.items()
                    if each is not None
                ),
            )
    return values


def awaited_lock_file(objects: Objects, frames: list[PythonFrame]) -> str | None:
    """The lock file that a library is polling for."""
    for frame in frames[-4:]:
        if paths := lock_file_attributes(frame.file, frame.function):
            with contextlib.suppress(Unreadable, IndexError):
                lock = variables(objects, frame)[0]
                for path in paths:
                    if address := objects.follow(lock, path):
                        return objects.text(address)
                # filelock keeps its context in a thread-local, but names the file in a local.
                texts = (objects.text(address) for address in variables(objects, frame))
                if text := next((text for text in texts if text), None):
                    return text
    return None


def ended_children(objects: Objects, frames: list[PythonFrame]) -> set[Exit]:
    """Children that were collected already, and whose Process or Popen objects the job's code still has."""
    near: list[int] = []
    for frame in frames:
        if not is_library(frame.file):
            with contextlib.suppress(Unreadable):
                near += variables(objects, frame)
                if frame.function == "<module>":
                    near += objects.named(objects.field(frame.address, "frame_globals")).values()
    ended = set()
    for _ in range(3):
        following: list[int] = []
        for address in near[:500]:
            with contextlib.suppress(Unreadable):
                kind = objects.type_name(address)
                attributes = objects.attributes(address)
                if kind == "Popen":
                    status, pid = (objects.number(attributes.get(name, 0)) for name in ("returncode", "pid"))
                    if isinstance(status, int) and isinstance(pid, int):
                        ended.add(Exit(status, pid))
                elif "_popen" in attributes:
                    following.insert(0, attributes["_popen"])
                else:
                    following += objects.items(address)[:64] if kind in ("list", "tuple") else attributes.values()
        near = following
    return ended
