"""Finds finished tasks, which CPython 3.14 no longer lists, among the objects that the job's frames lead to."""

import contextlib
from collections.abc import Iterable, Iterator

from hangdoctor.knowledge.paths import is_library
from hangdoctor.observe.cpython.interpreter import PythonFrame, variables
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Unreadable

_MOST_OBJECTS = 3000
_MOST_ITEMS = 256


def _held_by(objects: Objects, address: int, kind: str) -> Iterable[int]:
    if kind in ("list", "tuple"):
        return objects.items(address, _MOST_ITEMS)
    if kind == "set":
        return objects.members(address)[:_MOST_ITEMS]
    if kind == "dict":
        return [value for _, value in objects.entries(address)]
    return objects.attributes(address).values()


def tasks_near(objects: Objects, frames: Iterable[PythonFrame]) -> Iterator[int]:
    reached: list[int] = []
    for frame in {frame.code: frame for frame in frames if not is_library(frame.file)}.values():
        with contextlib.suppress(Unreadable):
            reached += [*variables(objects, frame), objects.field(frame.address, "frame_globals")]
    seen = set(reached)
    for address in reached:
        if (kind := objects.type_name(address)) == "_asyncio.Task":
            yield address
        elif len(reached) < _MOST_OBJECTS:
            with contextlib.suppress(Unreadable):
                new = [held for held in _held_by(objects, address, kind) if held not in seen]
                reached += new
                seen.update(new)
