"""Which task or event loop a waiting thread has handed its work to.

Libraries that call a coroutine from plain code all do the same: they make an event or a future, pass code that sets it
to a loop on another thread, and wait. So the thread waits for whatever holds that object and names a call that sets it.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from hangdoctor.knowledge.frames import waking_calls
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Handover
from hangdoctor.observe.cpython.interpreter import PythonFrame, c_method, frame_of, names_used, variables
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.state.classes import Classes
from hangdoctor.observe.cpython.tasks.coroutines import COROUTINES
from hangdoctor.observe.cpython.tasks.futures import Futures
from hangdoctor.observe.memory.reader import Unreadable

_SETTERS = frozenset({"set", "set_result", "set_exception"})
_CARRY_CODE = ("function", "method", "functools.partial", "tuple", *COROUTINES)
_MOST_OBJECTS = 3000
_MOST_ITEMS = 16
_MOST_CALLBACKS = 256
# The frames around a wait in which its event may have been made, and its loop may be at hand.
_MOST_CALLERS = 3


class LoopTask(NamedTuple):
    address: int
    thread: int
    frames: list[PythonFrame]


class _Wait(NamedTuple):
    awaited: int
    callers: list[PythonFrame]


def _has_made(objects: Objects, frame: PythonFrame, event: int) -> bool:
    return event in variables(objects, frame) and "Event" in names_used(objects, frame.code)


def _wait_for_one_call(objects: Objects, frames: list[PythonFrame]) -> _Wait | None:
    """Return a thread's wait for a future, or for an event that a library has made for this one call."""
    depth = len(frames)
    while depth and waking_calls(frames[depth - 1].file, frames[depth - 1].function):
        depth -= 1
    if not 0 < depth < len(frames):
        return None
    awaited, callers = variables(objects, frames[depth])[0], frames[:depth][-_MOST_CALLERS:]
    kind = objects.type_name(awaited)
    # The job's own event may be set from anywhere, such as a signal handler.
    libraries = (frame for frame in callers if owner(frame.file) != "user")
    is_made_for_it = kind == "Event" and any(_has_made(objects, frame, awaited) for frame in libraries)
    return _Wait(awaited, callers) if kind == "Future" or is_made_for_it else None


class _Search:
    """Finds the code that can set the awaited objects. One budget covers all the searches of a sample."""

    def __init__(self, objects: Objects, awaited: Iterable[int]) -> None:
        self._objects, self._classes = objects, Classes(objects)
        self._sets: dict[int, bool] = {}
        self._seen: set[int] = set()
        self.wanted = set(awaited)
        self.found: dict[int, Handover] = {}

    def claim(self, held: Iterable[int], party: Handover) -> None:
        for address in self.wanted.intersection(held):
            self.wanted.remove(address)
            self.found[address] = party

    def _names_a_setter(self, code: int) -> bool:
        if code not in self._sets:
            self._sets[code] = not _SETTERS.isdisjoint(names_used(self._objects, code))
        return self._sets[code]

    def in_frames(self, frames: Iterable[PythonFrame], party: Handover) -> None:
        for frame in frames:
            if self.wanted and self._names_a_setter(frame.code):
                self.claim(variables(self._objects, frame), party)

    def _inside(self, address: int, party: Handover) -> Iterable[int]:
        """Return the objects through which an object may lead to more code, and note what its own code can set."""
        objects = self._objects
        kind = objects.type_name(address)
        if kind == "function":
            cells = objects.field(address, "function_closure")
            held = list(map(objects.unboxed, objects.items(cells))) if cells else []
            if self._names_a_setter(objects.field(address, "function_code")):
                self.claim(held, party)
            return held
        if kind in COROUTINES:
            frame = frame_of(objects, address)
            self.in_frames([frame] if frame else [], party)
            return ()
        if kind == "method":
            name, instance = c_method(objects, address)
            self.claim([instance] if name in _SETTERS else [], party)
            return [instance]
        if kind == "functools.partial":
            return objects.memory.words(address + objects.header, 2)
        if kind == "tuple":
            return objects.items(address, _MOST_ITEMS)
        if not kind or kind.endswith("Loop"):
            return ()
        return [held for held in self._classes.attributes(address).values() if objects.type_name(held) in _CARRY_CODE]

    def behind(self, starts: Iterable[int], party: Handover) -> None:
        """Search the callbacks and coroutines that these objects lead to."""
        pending = list(starts)
        for address in pending:
            if not self.wanted or len(self._seen) >= _MOST_OBJECTS:
                return
            if address not in self._seen:
                self._seen.add(address)
                with contextlib.suppress(Unreadable):
                    pending += self._inside(address, party)


class Handovers:
    """Reads the handovers of one process, for one sample. `frames` has each thread's, by its id."""

    def __init__(self, objects: Objects, frames: Mapping[int, list[PythonFrame]]) -> None:
        self._objects, self._frames = objects, frames
        self._waits: dict[int, _Wait] = {}
        for tid, own in frames.items():
            with contextlib.suppress(Unreadable, IndexError):
                if wait := _wait_for_one_call(objects, own):
                    self._waits[tid] = wait

    def _loops_in(self, frame: PythonFrame) -> Iterator[int]:
        """Yield the event loops in a frame's variables, and in their attributes, as Tornado's IOLoop has one."""
        objects = self._objects
        for address in variables(objects, frame)[:_MOST_ITEMS]:
            near = (address, *objects.attributes(address).values())
            yield from (held for held in near if objects.type_name(held).endswith("EventLoop"))

    @functools.cached_property
    def loops_at_hand(self) -> list[int]:
        """The event loops that the waiting threads hold. No thread may be left to run them."""
        loops: list[int] = []
        for frame in (frame for wait in self._waits.values() for frame in wait.callers):
            with contextlib.suppress(Unreadable):
                loops += self._loops_in(frame)
        return list(dict.fromkeys(loops))

    def _running_loops(self) -> Iterator[tuple[int, int, list[PythonFrame]]]:
        """Yield each of asyncio's running loops, with its thread and that thread's frames inside the loop."""
        for tid, frames in self._frames.items():
            for depth, frame in enumerate(frames):
                if frame.function in ("run_forever", "_run_once"):
                    with contextlib.suppress(Unreadable, IndexError):
                        yield variables(self._objects, frame)[0], tid, frames[depth:]

    def _search_loops(self, search: _Search) -> None:
        """Search the callbacks that each loop has queued, and the one that it is running."""
        objects, running = self._objects, list(self._running_loops())
        threads = dict.fromkeys(self.loops_at_hand) | {loop: tid for loop, tid, _ in running}
        for loop, tid in threads.items():
            with contextlib.suppress(Unreadable):
                if ready := objects.follow(loop, "_ready"):
                    search.behind(objects.queued(ready)[:_MOST_CALLBACKS], Handover(tid))
        for _, tid, frames in running:
            with contextlib.suppress(Unreadable):
                search.in_frames(frames, Handover(tid))
                search.behind((held for frame in frames for held in variables(objects, frame)), Handover(tid))

    def read(self, futures: Futures, tasks: list[LoopTask]) -> dict[int, Handover]:
        """Return the handover of each thread that has one, by the thread's id."""
        if not self._waits:
            return {}
        search = _Search(self._objects, (wait.awaited for wait in self._waits.values()))
        for task in tasks:
            with contextlib.suppress(Unreadable):
                search.in_frames(task.frames, Handover(task.thread, task.address))
        for task in tasks[:_MOST_CALLBACKS]:
            with contextlib.suppress(Unreadable):
                party = Handover(task.thread, task.address)
                search.claim(futures.in_first_callback(task.address) if search.wanted else (), party)
                search.behind([futures.first_callback(task.address)], party)
        self._search_loops(search)
        return {tid: search.found[wait.awaited] for tid, wait in self._waits.items() if wait.awaited in search.found}
