"""The children that the kernel no longer lists, from the Process and Popen objects that the job still has."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Exit
from hangdoctor.observe.cpython import modules
from hangdoctor.observe.cpython.interpreter import PythonFrame, variables
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Unreadable

_WAITS_FOR_PROCESSES = re.compile(r"/(multiprocess(ing)?|billiard|loky)/|/futures/process\.py$")
# Enough for self.pool._processes[pid], as concurrent.futures and loky have it.
_MOST_LINKS = 4
_MOST_OBJECTS, _MOST_ITEMS = 500, 64


class Handle(NamedTuple):
    pid: int
    status: int | None
    """None until the job has asked how the child ended."""


def _handle(objects: Objects, popen: int) -> Handle | None:
    attributes = objects.attributes(popen)
    pid, status = (objects.number(attributes.get(name, 0)) for name in ("pid", "returncode"))
    if not isinstance(pid, int):
        return None
    return Handle(pid, status if isinstance(status, int) else None)


def _items(objects: Objects, address: int, kind: str) -> Iterable[int]:
    if kind in ("list", "tuple"):
        return objects.items(address, _MOST_ITEMS)
    if kind == "dict":
        is_small = objects.length(address) <= _MOST_ITEMS
        return [value for _, value in objects.entries(address)] if is_small else ()
    return ()


def _handles_near(objects: Objects, near: list[int]) -> Iterator[Handle | None]:
    seen: set[int] = set()
    for _ in range(_MOST_LINKS):
        following: list[int] = []
        for address in [address for address in dict.fromkeys(near) if address not in seen][:_MOST_OBJECTS]:
            seen.add(address)
            with contextlib.suppress(Unreadable):
                kind, attributes = objects.type_name(address), objects.attributes(address)
                if kind == "Popen":
                    yield _handle(objects, address)
                elif popen := attributes.get("_popen"):
                    yield _handle(objects, popen)
                else:
                    following += attributes.values() or _items(objects, address, kind)
        near = following


def _starting_points(objects: Objects, frames: list[PythonFrame]) -> list[int]:
    """Return the job's own variables; and if the thread waits in a library of processes, each library's `self` too."""
    own: list[int] = []
    of_libraries: list[int] = []
    waits_for_processes = any(_WAITS_FOR_PROCESSES.search(frame.file) for frame in frames[-4:])
    for frame in frames:
        with contextlib.suppress(Unreadable):
            if not is_library(frame.file):
                own += variables(objects, frame)
                if frame.function == "<module>":
                    own += objects.named(objects.field(frame.address, "frame_globals")).values()
            elif waits_for_processes:
                of_libraries += variables(objects, frame)[:1]
    return own + of_libraries[::-1]


def ended_children(objects: Objects, frames: list[PythonFrame]) -> set[Exit]:
    """Return the children that were already collected, and to which a thread's frames still lead."""
    handles = filter(None, _handles_near(objects, _starting_points(objects, frames)))
    return {Exit(status, pid) for pid, status in handles if status is not None}


def uncollected_children(objects: Objects, frames: list[PythonFrame]) -> list[int]:
    """Return the PIDs that multiprocessing takes for living children, if the thread waits in that package.

    A fork server collects its children at once, and the job learns of it only when it asks (CPython 3.8 to 3.15).
    """
    for frame in frames[-4:]:
        if not frame.file.endswith(("/multiprocessing/connection.py", "/multiprocessing/synchronize.py")):
            continue
        with contextlib.suppress(Unreadable, KeyError):
            (util,) = modules.look_up(objects, objects.field(frame.address, "frame_globals"), "util")
            (process,) = modules.look_up(objects, modules.globals_of(objects, util), "process")
            (children,) = modules.look_up(objects, modules.globals_of(objects, process), "_children")
            if objects.type_name(children) == "set":
                popens = (objects.follow(child, "_popen") for child in objects.members(children)[:_MOST_OBJECTS])
                handles = filter(None, (_handle(objects, popen) for popen in popens if popen))
                return sorted(pid for pid, status in handles if status is None)
    return []
