"""Reads a process's asyncio tasks: the place of each and, for a few at each place, all that is read of a thread."""

import contextlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from hangdoctor.knowledge.frames import attributes_to_store, waking_calls
from hangdoctor.knowledge.paths import is_library, owner
from hangdoctor.model import Stack, TaskSample
from hangdoctor.observe.cpython import values, wakers
from hangdoctor.observe.cpython.interpreter import PythonFrame, variables
from hangdoctor.observe.cpython.locks import Python
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.state.classes import Classes
from hangdoctor.observe.cpython.suspended import Suspended
from hangdoctor.observe.cpython.tasks import primitives, thinning, transports
from hangdoctor.observe.cpython.tasks.awaits import Awaits
from hangdoctor.observe.cpython.tasks.coroutines import Coroutines
from hangdoctor.observe.cpython.tasks.futures import Futures
from hangdoctor.observe.cpython.tasks.handovers import Handovers, LoopTask
from hangdoctor.observe.cpython.tasks.nearby import tasks_near
from hangdoctor.observe.cpython.tasks.registry import MOST_TASKS, Registry
from hangdoctor.observe.linux.descriptors import Descriptors
from hangdoctor.observe.memory.reader import Unreadable
from hangdoctor.observe.probe.loop_state import LoopStateReader
from hangdoctor.observe.probe.messages import TASKS, Request, TaskReading
from hangdoctor.observe.probe.process import ProcessProbe

_SETS_A_FUTURE = frozenset({"set_result", "set_exception", "cancel"})
# The last is anyio's (4.17).
_RUNNERS = ("run", "run_until_complete", "_run_job")
_MOST_DETAILED_AT_A_PLACE = 4
_MOST_DETAILED = 32
_MOST_WITH_FILES = 512
_MOST_FAILED = 16
_MOST_ARGUMENTS = 6
# Our own CPU time for one sample of one process.
_LISTING_BUDGET_S = 1.5
_DETAIL_BUDGET_S = 0.25


@dataclass
class _Task:
    loop: int
    frames: list[PythonFrame]
    reading: TaskReading


def _loop_thread(objects: Objects, loop: int, idents: dict[int, int]) -> int | None:
    """Return the thread that runs an event loop. A running loop has its ident, which uvloop keeps in a C structure."""
    if ident := objects.follow(loop, "_thread_id"):
        return idents.get(int(objects.number(ident) or 0))
    return next((idents[field] for field in objects.fields(loop) if field in idents), None)


def _was_forked_from(task: PythonFrame, thread: list[PythonFrame]) -> bool:
    """Return whether the thread has forked inside the task. The child's copies of the loop's tasks will never run."""
    below = itertools.dropwhile(lambda frame: frame.address != task.address, thread)
    return any(frame.file.endswith("/popen_fork.py") for frame in below)


def _held_by_libraries(python: Python) -> dict[int, int]:
    """Return the task that run() awaits and the future that a pool works on, each with the thread that has it."""
    objects, held = python.objects, dict[int, int]()
    for tid, frames in python.frames.items():
        for frame in frames:
            if frame.function in _RUNNERS and is_library(frame.file):
                with contextlib.suppress(Unreadable, IndexError):
                    addresses = variables(objects, frame)
                    held |= dict.fromkeys([*addresses, objects.follow(addresses[0], "future") or 0], tid)
    return held


class _TaskReader:
    """Reads the place and the wait of each task, for one sample."""

    def __init__(self, probe: ProcessProbe, python: Python, futures: Futures, listed: list[int], number: int) -> None:
        self._python, self._futures, self._number = python, futures, number
        self._idents = {thread.ident: tid for tid, thread in probe.threads.items() if thread.ident}
        self._coroutines, self._held = Coroutines(python.objects), _held_by_libraries(python)
        self._awaits = Awaits(python.objects, futures, set(listed), self._held)
        self._loop_threads: dict[int, int | None] = {}
        self.tasks: list[_Task] = []
        self.inherited_loops: set[int] = set()

    def read(self, address: int) -> None:
        objects, fields = self._python.objects, self._futures.task(address)
        if fields.loop not in self._loop_threads:
            self._loop_threads[fields.loop] = _loop_thread(objects, fields.loop, self._idents)
        if (tid := self._loop_threads[fields.loop]) is None or not fields.name:
            return
        failure = awaits = None
        if fields.exception:
            failure, frames, places = self._futures.failure(address, fields.exception)
        else:
            frames, places, running = chain = self._coroutines.chain(fields.coroutine)
            if not frames:
                return
            if not running:
                future = fields.awaited if objects.type_name(fields.awaited) != "NoneType" else 0
                awaits = self._awaits.of(address, chain, future)
            elif _was_forked_from(frames[0], self._python.frames.get(tid, [])):
                self.inherited_loops.add(fields.loop)
        # Before Python 3.11, uvloop.run() keeps neither its task nor its wrapper around main (0.24).
        is_wrapper = any(frame.file.endswith("/uvloop/__init__.py") for frame in frames)
        is_main = is_wrapper or tid in (self._held.get(address), self._held.get(fields.coroutine))
        sample = TaskSample(self._number, awaits=awaits)
        reading = TaskReading(address, fields.name, tid, is_main, failure, places[::-1], sample)
        self.tasks.append(_Task(fields.loop, frames, reading))


class TaskProbe:
    def __init__(self, probe: ProcessProbe, states: LoopStateReader) -> None:
        self._probe, self._states = probe, states
        self._registry: Registry | None = None
        self._last: list[_Task] = []
        self._detailed: set[int] = set()
        self.left_out: set[int] = set()
        self.awaited: set[wakers.Awaited] = set()
        """What the tasks wait on, so that threads can be searched for code that would wake them."""

    def may_have_tasks(self, python: Python) -> bool:
        """Return whether an event loop may run, or a thread may wait for one. uvloop's run_forever() has no frame."""
        in_asyncio = any("/asyncio/" in frame.file for frames in python.frames.values() for frame in frames)
        if in_asyncio or self._probe.maps.containing("/uvloop/"):
            return True
        return bool(Handovers(python.objects, python.frames).loops_at_hand)

    def read(self, python: Python, request: Request, by_threads: set[wakers.Awaited]) -> list[TaskReading] | None:
        """Return the tasks, or None if they cannot be listed. A task may feed `by_threads`, which threads wait on."""
        probe, loop_tids = self._probe, {task.reading.thread for task in self._last}
        is_unchanged = loop_tids and all(tid in probe.threads and not probe.threads[tid].ran for tid in loop_tids)
        if not is_unchanged:
            if (tasks := self._read_anew(python, request, by_threads)) is None:
                return None
            self._last = tasks
        if self.left_out:
            probe.gap(
                "skipped", TASKS, f"{len(self.left_out):,} of them wait on the same lines as others that were read"
            )
        self._add_handovers(python)
        self._add_lock_holders(python.objects)
        return [task.reading.with_sample(index=request.number) for task in self._last]

    def _add_lock_holders(self, objects: Objects) -> None:
        """Add to each thread that waits for a lock which no thread holds the task that holds it across an `await`."""
        threads = self._probe.threads.values()
        plain = [(thread, lock) for thread in threads if (lock := thread.sample.lock) and lock.kind == "lock"]
        # threading.py waits for a signal on a lock of its own.
        taking = [(thread, lock) for thread, lock in plain if thread.python and thread.python[0].name != "wait"]
        if not (unheld := [(thread, lock) for thread, lock in taking if not lock.holder]):
            return
        suspended = Suspended(objects)
        tasks = (task for task in self._last[:_MOST_WITH_FILES] if task.reading.sample.awaits)
        holders = {lock: task.reading.address for task in tasks for lock in suspended.locks_of(task.frames)}
        for thread, lock in unheld:
            thread.sample = replace(thread.sample, lock=replace(lock, holder_task=holders.get(lock.address)))

    def _add_handovers(self, python: Python) -> None:
        assert self._registry
        living = (task for task in self._last if not task.reading.failure)
        tasks = [LoopTask(task.reading.address, task.reading.thread, task.frames) for task in living]
        futures = Futures(python.objects, self._registry.task_size)
        handovers = Handovers(python.objects, python.frames).read(futures, tasks)
        for tid, thread in self._probe.threads.items():
            if thread.sample.handover != handovers.get(tid):
                thread.sample = replace(thread.sample, handover=handovers.get(tid))

    def _read_anew(self, python: Python, request: Request, by_threads: set[wakers.Awaited]) -> list[_Task] | None:
        probe, objects = self._probe, python.objects
        assert probe.runtime
        try:
            self._registry = self._registry or Registry(objects, probe.runtime, probe.maps)
            listed = self._registry.tasks(objects)
        except KeyError:
            return None
        except Unreadable:
            probe.gap("unsupported", TASKS, "asyncio's list of tasks was not found in memory")
            return None
        futures = Futures(objects, self._registry.task_size)
        tasks = self._read_all(python, futures, listed, request)
        if request.number == 0 and request.loop_state_s < math.inf:
            tasks = self._thinned(tasks, lambda: self._read_all(python, futures, listed, request))
        _add_files(objects, Descriptors(probe.task), tasks)
        self._add_details(objects, futures, self._chosen(tasks), request, by_threads)
        return tasks

    def _thinned(self, tasks: list[_Task], read_again: Callable[[], list[_Task]]) -> list[_Task]:
        """Return the tasks that a hurried capture follows. Those that wait_for() runs show only in a second reading."""
        for _ in range(2):
            living = (task.reading for task in tasks if not (task.reading.failure or task.reading.main))
            if repeats := thinning.left_out({reading.address: reading.stack for reading in living}):
                self.left_out |= repeats
                tasks = read_again()
        return tasks

    def _read_all(self, python: Python, futures: Futures, listed: list[int], request: Request) -> list[_Task]:
        objects, until = python.objects, time.thread_time() + _LISTING_BUDGET_S
        listed = [address for address in listed if address not in self.left_out]
        reader = _TaskReader(self._probe, python, futures, listed, request.number)
        for count, address in enumerate(listed):
            if count == MOST_TASKS or time.thread_time() > until:
                self._probe.gap("skipped", TASKS, f"there are about {len(listed):,}, too many to read them all")
                break
            # A running task may be freed and replaced while it is read.
            with contextlib.suppress(Unreadable):
                reader.read(address)
        if objects.minor >= 14:
            frames = itertools.chain(*python.frames.values(), *(task.frames for task in reader.tasks))
            for address in set(tasks_near(objects, frames)).difference(listed):
                with contextlib.suppress(Unreadable):
                    if futures.task(address).exception:
                        reader.read(address)
        tasks = [task for task in reader.tasks if task.loop not in reader.inherited_loops]
        failed = [task for task in tasks if task.reading.failure][:_MOST_FAILED]
        return _spliced(objects, [task for task in tasks if not task.reading.failure]) + failed

    def _chosen(self, tasks: list[_Task]) -> list[_Task]:
        """Return a few tasks from each place in the job's own code. Those of the last sample come first."""
        at_place: Counter[Stack] = Counter()
        chosen: list[tuple[int, _Task]] = []
        for task in sorted(tasks, key=lambda task: task.reading.address not in self._detailed):
            at_place[task.reading.stack] += 1
            position = at_place[task.reading.stack]
            if position <= _MOST_DETAILED_AT_A_PLACE and any(map(_has_values, task.frames)):
                chosen.append((0 if task.reading.address in self._detailed else position, task))
        return [task for _, task in sorted(chosen, key=lambda pair: pair[0])[:_MOST_DETAILED]]

    def _add_details(
        self, objects: Objects, futures: Futures, chosen: list[_Task], request: Request, by_threads: set[wakers.Awaited]
    ) -> None:
        self._detailed = {task.reading.address for task in chosen}
        self.awaited = set(filter(None, map(_awaited_by, chosen)))
        until = time.thread_time() + _DETAIL_BUDGET_S
        for task in chosen:
            if time.thread_time() > until:
                break
            with contextlib.suppress(Unreadable):
                pooled = filter(futures.is_pooled, futures.in_first_callback(task.reading.address))
                task.reading = task.reading._replace(reports_to=next(pooled, None))
                if awaited := self.awaited | by_threads:
                    task.reading = task.reading.with_sample(serves=wakers.can_wake(objects, task.frames, awaited))
                if task.reading.sample.awaits:
                    known = values.all_values(objects, task.frames, task.reading.stack)
                    task.reading = task.reading.with_sample(values=known)
                    if request.compared:
                        states = self._states.read_suspended(self._probe.task, objects, task.frames, request)
                        task.reading = task.reading.with_sample(frame_states=states)


def _has_values(frame: PythonFrame) -> bool:
    """Return whether a frame is of the job's own code, or has a server's count of requests."""
    rows = attributes_to_store(frame.file, frame.function)
    return not is_library(frame.file) or any(row.counts_requests for row in rows)


def _spliced(objects: Objects, tasks: list[_Task]) -> list[_Task]:
    """Return the tasks, each joined with the task that wait_for() runs for it. From 3.12 the two are one task."""
    remaining = {task.reading.address: task for task in tasks}
    for outer in tasks:
        while outer.reading.address in remaining and outer.frames[-1].function == "wait_for":
            own = outer.reading.sample.awaits
            if own is None or len(own.tasks) != 1:
                break
            inner = remaining.get(own.tasks[0], outer)
            awaits = inner.reading.sample.awaits
            # Behind shield() the inner task is no variable of wait_for(), and outlives the timeout.
            if inner is outer or awaits is None or inner.reading.address not in variables(objects, outer.frames[-1]):
                break
            del remaining[inner.reading.address]
            awaits = replace(awaits, holds=own.holds + awaits.holds, timed=own.timed or awaits.timed)
            if own.left_s is not None and (awaits.left_s is None or own.left_s < awaits.left_s):
                awaits = replace(awaits, left_s=own.left_s, turn=own.turn)
            stack = inner.reading.stack + outer.reading.stack
            outer.frames = outer.frames + inner.frames
            outer.reading = outer.reading._replace(stack=stack).with_sample(awaits=awaits)
    return list(remaining.values())


def _awaited_by(task: _Task) -> wakers.Awaited | None:
    """Return the queue, event, lock or future that the job's own code awaits."""
    if (awaits := task.reading.sample.awaits) is None:
        return None
    if awaits.subject and (called := primitives.waiting_frame(task.frames)):
        return wakers.Awaited(awaits.subject, waking_calls(called.file, called.function))
    return wakers.Awaited(awaits.future, _SETS_A_FUTURE) if awaits.future and not awaits.tasks else None


def _add_files(objects: Objects, descriptors: Descriptors, tasks: list[_Task]) -> None:
    """Add to each task the file that its innermost frames wait on, and the connection that it was started for."""
    classes = Classes(objects)
    for task in (task for task in tasks[:_MOST_WITH_FILES] if task.reading.sample.awaits):
        with contextlib.suppress(Unreadable):
            inner = [frame for frame in task.frames[:-4:-1] if owner(frame.file) != "user"]
            waited = (address for frame in inner for address in variables(objects, frame)[:2])
            given = variables(objects, task.frames[0])[:_MOST_ARGUMENTS]
            fds = (transports.descriptor_behind(objects, classes, starts) for starts in (waited, given))
            file, connection = (descriptors.describe(fd) if fd is not None and fd >= 0 else None for fd in fds)
            task.reading = task.reading.with_sample(file=file, connection=connection)
