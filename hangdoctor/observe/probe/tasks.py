"""Reads a process's asyncio tasks: where each stands, and for a few at each place, all that is read of a thread."""

import contextlib
import itertools
import time
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from hangdoctor.knowledge.frames import waking_calls
from hangdoctor.knowledge.paths import is_library, owner
from hangdoctor.model import Stack, TaskSample
from hangdoctor.observe.cpython import values, wakers
from hangdoctor.observe.cpython.interpreter import PythonFrame, variables
from hangdoctor.observe.cpython.locks import Python
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.state.classes import Classes
from hangdoctor.observe.cpython.tasks import transports
from hangdoctor.observe.cpython.tasks.awaits import PRIMITIVES, Awaits
from hangdoctor.observe.cpython.tasks.coroutines import Coroutines
from hangdoctor.observe.cpython.tasks.futures import Futures
from hangdoctor.observe.cpython.tasks.nearby import tasks_near
from hangdoctor.observe.cpython.tasks.registry import MOST_TASKS, Registry
from hangdoctor.observe.cpython.tasks.variables import local_values
from hangdoctor.observe.linux.descriptors import Descriptors
from hangdoctor.observe.memory.reader import Unreadable
from hangdoctor.observe.probe.loop_state import LoopStateReader
from hangdoctor.observe.probe.messages import TASKS, Request, TaskReading
from hangdoctor.observe.probe.process import ProcessProbe

_SETS_A_FUTURE = frozenset({"set_result", "set_exception", "cancel"})
_MOST_DETAILED_AT_A_PLACE = 4
_MOST_DETAILED = 32
_MOST_WITH_FILES = 512
_MOST_FAILED = 16
_MOST_ARGUMENTS = 6
# Of our own CPU time, for one sample of one process.
_LISTING_BUDGET_S = 1.5
_DETAIL_BUDGET_S = 0.25


@dataclass
class _Read:
    loop: int
    frames: list[PythonFrame]
    reading: TaskReading


def _own(frames: list[PythonFrame]) -> list[PythonFrame]:
    return [each for each in frames if not is_library(each.file)]


def _loop_thread(objects: Objects, loop: int, idents: dict[int, int]) -> int | None:
    """A loop that runs has its thread's ident, which uvloop keeps in its C structure."""
    if ident := objects.follow(loop, "_thread_id"):
        return idents.get(int(objects.number(ident) or 0))
    return next((idents[each] for each in objects.fields(loop) if each in idents), None)


def _was_forked_from(task: PythonFrame, thread: list[PythonFrame]) -> bool:
    """A child of multiprocessing has copies of its parent's loop and tasks, which will never run."""
    below = itertools.dropwhile(lambda frame: frame.address != task.address, thread)
    return any(frame.file.endswith("/popen_fork.py") for frame in below)


def _held_by_libraries(python: Python) -> dict[int, int]:
    """With the thread that has each: the task that run() awaits, and the future that a pool works on."""
    objects, held = python.objects, dict[int, int]()
    for tid, frames in python.frames.items():
        for frame in frames:
            if frame.function in ("run", "run_until_complete") and is_library(frame.file):
                with contextlib.suppress(Unreadable, IndexError):
                    found = variables(objects, frame)
                    held |= dict.fromkeys([*found, objects.follow(found[0], "future") or 0], tid)
    return held


class TaskProbe:
    def __init__(self, probe: ProcessProbe, states: LoopStateReader) -> None:
        self._probe, self._states = probe, states
        self._registry: Registry | None = None
        self._last: list[TaskReading] = []
        self._detailed: set[int] = set()
        self.awaited: set[wakers.Awaited] = set()
        """What the tasks wait on, so that threads can be searched for code that would wake them."""

    def may_have_tasks(self, python: Python) -> bool:
        """uvloop's run_forever() leaves no frame."""
        in_asyncio = any("/asyncio/" in frame.file for frames in python.frames.values() for frame in frames)
        return in_asyncio or bool(self._probe.maps.containing("/uvloop/"))

    def read(self, python: Python, request: Request, by_threads: set[wakers.Awaited]) -> list[TaskReading] | None:
        """None if they could not be listed. `by_threads` is what threads wait on, which a task may feed."""
        probe, objects = self._probe, python.objects
        loops = {each.thread for each in self._last}
        if loops and not any(tid not in probe.threads or probe.threads[tid].ran for tid in loops):
            return [each.with_sample(index=request.number) for each in self._last]
        assert probe.runtime
        try:
            self._registry = self._registry or Registry(objects, probe.runtime, probe.maps)
            listed = self._registry.tasks(objects)
        except KeyError:
            return None
        except Unreadable:
            probe.gap("unsupported", TASKS, "asyncio's tables were not found where this version should have them")
            return None
        futures = Futures(objects, self._registry.task_size)
        found = self._read_all(python, futures, listed, request)
        _add_files(objects, Descriptors(probe.task), found)
        self._add_details(objects, futures, self._chosen(found), request, by_threads)
        self._last = [each.reading for each in found]
        return self._last

    def _read_all(self, python: Python, futures: Futures, listed: list[int], request: Request) -> list[_Read]:
        objects, until = python.objects, time.thread_time() + _LISTING_BUDGET_S
        idents = {each.ident: tid for tid, each in self._probe.threads.items() if each.ident}
        coroutines, held = Coroutines(objects), _held_by_libraries(python)
        awaits = Awaits(objects, futures, set(listed), held)
        threads: dict[int, int | None] = {}
        found: list[_Read] = []
        inherited: set[int] = set()

        def read_one(address: int) -> None:
            fields = futures.task(address)
            if fields.loop not in threads:
                threads[fields.loop] = _loop_thread(objects, fields.loop, idents)
            if (tid := threads[fields.loop]) is None or not fields.name:
                return
            if fields.exception:
                failure, frames, places = futures.failure(address, fields.exception)
                sample = TaskSample(request.number)
            else:
                failure, chain = None, coroutines.chain(fields.coroutine)
                frames, places, running = chain
                if not frames:
                    return
                future = fields.awaited if objects.type_name(fields.awaited) != "NoneType" else 0
                sample = TaskSample(request.number, awaits=None if running else awaits.of(address, chain, future))
                if running and _was_forked_from(frames[0], python.frames.get(tid, [])):
                    inherited.add(fields.loop)
            # Before Python 3.11, uvloop.run() keeps neither its task nor its wrapper around main (0.24).
            is_wrapper = any(each.file.endswith("/uvloop/__init__.py") for each in frames)
            is_main = is_wrapper or tid in (held.get(address), held.get(fields.coroutine))
            found.append(
                _Read(
                    fields.loop, frames, TaskReading(address, fields.name, tid, is_main, failure, places[::-1], sample)
                )
            )

        for count, address in enumerate(listed):
            if count == MOST_TASKS or time.thread_time() > until:
                self._probe.gap("skipped", TASKS, f"there are more than could be read: {len(listed):,} or so")
                break
            # A task that runs is freed and replaced as it is read.
            with contextlib.suppress(Unreadable):
                read_one(address)
        if objects.minor >= 14:
            frames = (frame for each in (*python.frames.values(), *(one.frames for one in found)) for frame in each)
            for address in set(tasks_near(objects, frames)).difference(listed):
                with contextlib.suppress(Unreadable):
                    read_one(address) if futures.task(address).exception else None
        found = [each for each in found if each.loop not in inherited]
        failed = [each for each in found if each.reading.failure][:_MOST_FAILED]
        return _spliced(objects, [each for each in found if not each.reading.failure]) + failed

    def _chosen(self, found: list[_Read]) -> list[_Read]:
        """A few from each place in the job's own code, and the same ones from sample to sample."""
        at_place: Counter[Stack] = Counter()
        chosen: list[tuple[int, _Read]] = []
        for each in sorted(found, key=lambda each: each.reading.address not in self._detailed):
            at_place[each.reading.stack] += 1
            if at_place[each.reading.stack] <= _MOST_DETAILED_AT_A_PLACE and _own(each.frames):
                chosen.append((0 if each.reading.address in self._detailed else at_place[each.reading.stack], each))
        return [each for _, each in sorted(chosen, key=lambda pair: pair[0])[:_MOST_DETAILED]]

    def _add_details(
        self, objects: Objects, futures: Futures, chosen: list[_Read], request: Request, by_threads: set[wakers.Awaited]
    ) -> None:
        self._detailed = {each.reading.address for each in chosen}
        self.awaited = set(filter(None, map(_awaited_by, chosen)))
        until = time.thread_time() + _DETAIL_BUDGET_S
        for each in chosen:
            if time.thread_time() > until:
                break
            with contextlib.suppress(Unreadable):
                pooled = filter(futures.is_pooled, futures.in_first_callback(each.reading.address))
                each.reading = each.reading._replace(reports_to=next(pooled, None))
                if awaited := self.awaited | by_threads:
                    each.reading = each.reading.with_sample(serves=wakers.can_wake(objects, each.frames, awaited))
                if each.reading.sample.awaits:
                    known = local_values(objects, each.frames)
                    known += tuple(values.read_values(objects, each.frames, each.reading.stack, known))
                    each.reading = each.reading.with_sample(values=known)
                    if request.compared:
                        states = self._states.read_suspended(self._probe.task, objects, each.frames, request.salt)
                        each.reading = each.reading.with_sample(frame_states=states)


def _spliced(objects: Objects, found: list[_Read]) -> list[_Read]:
    """Before 3.12 wait_for() runs its argument as another task. The two are joined, as they are from then on."""
    tasks = {each.reading.address: each for each in found}
    for outer in found:
        while outer.reading.address in tasks and outer.frames[-1].function == "wait_for":
            own = outer.reading.sample.awaits
            inner = tasks.get(own.tasks[0]) if own and len(own.tasks) == 1 else None
            if not (own and inner and inner is not outer and (awaits := inner.reading.sample.awaits)):
                break
            # Behind shield(), the other task outlives the timeout.
            if inner.reading.address not in variables(objects, outer.frames[-1]):
                break
            del tasks[inner.reading.address]
            awaits = replace(awaits, holds=own.holds + awaits.holds, timed=own.timed or awaits.timed)
            if own.left_s is not None and (awaits.left_s is None or own.left_s < awaits.left_s):
                awaits = replace(awaits, left_s=own.left_s, turn=own.turn)
            stack = inner.reading.stack + outer.reading.stack
            outer.frames, outer.reading = outer.frames + inner.frames, outer.reading._replace(stack=stack)
            outer.reading = outer.reading.with_sample(awaits=awaits)
    return list(tasks.values())


def _awaited_by(task: _Read) -> wakers.Awaited | None:
    """The queue, event, lock or future that the job's own code awaits."""
    if (awaits := task.reading.sample.awaits) is None:
        return None
    if awaits.subject:
        called = next(each for each in task.frames[-2:] if each.file.endswith(PRIMITIVES))
        return wakers.Awaited(awaits.subject, waking_calls(called.file, called.function))
    return wakers.Awaited(awaits.future, _SETS_A_FUTURE) if awaits.future and not awaits.tasks else None


def _add_files(objects: Objects, descriptors: Descriptors, found: list[_Read]) -> None:
    """What its innermost frames wait on, and the connection that it was started for."""
    classes = Classes(objects)
    for each in (each for each in found[:_MOST_WITH_FILES] if each.reading.sample.awaits):
        with contextlib.suppress(Unreadable):
            inner = [frame for frame in each.frames[:-4:-1] if owner(frame.file) != "user"]
            waited = (address for frame in inner for address in variables(objects, frame)[:2])
            given = variables(objects, each.frames[0])[:_MOST_ARGUMENTS]
            fds = (transports.descriptor_behind(objects, classes, starts) for starts in (waited, given))
            file, connection = (descriptors.describe(fd) if fd is not None and fd >= 0 else None for fd in fds)
            each.reading = each.reading.with_sample(file=file, connection=connection)
