"""What a suspended task awaits and holds, from its frames and its future. It follows asyncio of 3.8 to 3.15."""

import time
from collections.abc import Container

from hangdoctor.model import Await
from hangdoctor.observe.cpython.interpreter import PythonFrame, entered, variable_slots
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.state.classes import Classes
from hangdoctor.observe.cpython.tasks import primitives
from hangdoctor.observe.cpython.tasks.coroutines import Chain
from hangdoctor.observe.cpython.tasks.futures import Futures
from hangdoctor.observe.cpython.tasks.registry import MOST_TASKS

_TASKS = "asyncio/tasks.py"
_LOCKS = ("Lock", "Semaphore", "BoundedSemaphore", "CapacityLimiter")
# The attribute in which each of these classes has its lock. The adapters are anyio's (4.17).
_WRAPPED_LOCKS = {
    "Condition": "_lock",
    "LockAdapter": "_internal_lock",
    "SemaphoreAdapter": "_internal_semaphore",
    "CapacityLimiterAdapter": "_internal_limiter",
}
_MOST_POOLED = 64


def _is_in_tasks(frame: PythonFrame, *functions: str) -> bool:
    return frame.function in functions and frame.file.endswith(_TASKS)


class Awaits:
    def __init__(self, objects: Objects, futures: Futures, tasks: Container[int], runners: dict[int, int]) -> None:
        """`runners` has the futures that a pool's thread works on, each with that thread."""
        self._objects, self._futures, self._tasks, self._runners = objects, futures, tasks, runners
        self._classes = Classes(objects)
        self._slots: dict[int, dict[str, int]] = {}
        self._inside_nothing: set[int] = set()

    def _variable(self, frame: PythonFrame, name: str) -> int:
        if frame.code not in self._slots:
            slots = variable_slots(self._objects, frame)
            self._slots[frame.code] = {variable: slot - frame.address for variable, slot in slots.items()}
        offset = self._slots[frame.code].get(name)
        return self._objects.unboxed(self._objects.reference(frame.address + offset)) if offset else 0

    def _items(self, address: int | None) -> list[int]:
        kind = self._objects.type_name(address or 0)
        if not address or kind not in ("set", "list", "tuple"):
            return []
        return self._objects.members(address) if kind == "set" else list(self._objects.items(address, MOST_TASKS))

    def _tasks_of(self, group: int) -> list[int]:
        """Return a task group's tasks. anyio 3.7 keeps them in its cancel scope, with the task that made the group."""
        objects = self._objects
        if tasks := objects.follow(group, "_tasks"):
            return self._items(tasks)
        host = objects.follow(group, "cancel_scope._host_task")
        return [task for task in self._items(objects.follow(group, "cancel_scope._tasks")) if task != host]

    def _named_futures(self, frame: PythonFrame) -> list[int]:
        """Return the futures behind the private one that wait(), a TaskGroup or, before 3.12, wait_for() awaits."""
        if frame.function in ("__aexit__", "_aexit"):
            return self._tasks_of(self._variable(frame, "self"))
        if _is_in_tasks(frame, "_wait"):
            return self._items(self._variable(frame, "fs"))
        if _is_in_tasks(frame, "wait_for", "_cancel_and_wait"):
            return [self._variable(frame, "fut")]
        return []

    def _behind(self, task: int, frame: PythonFrame, awaited: int) -> dict[int, None]:
        """Return the awaited futures, and those that they stand for in gather(), shield() and run_in_executor()."""
        futures = self._named_futures(frame) or ([awaited] if awaited else [])
        seen = dict.fromkeys(futures)
        for future in futures:
            if future in self._tasks or len(seen) > MOST_TASKS:
                continue
            if self._objects.type_name(future) == "_GatheringFuture":
                inner = self._items(self._objects.follow(future, "_children"))
            else:
                inner = self._futures.in_first_callback(future)
            new = [address for address in inner if address not in seen and address != task]
            futures += new
            seen.update(dict.fromkeys(new))
        return seen

    def _entered(self, chain: Chain) -> list[int]:
        """Return the objects whose `async with` blocks the task is inside."""
        managers = []
        for frame, place in zip(chain.frames, chain.places, strict=True):
            # There is one place object for each instruction, and most are inside no block.
            if id(place) in self._inside_nothing:
                continue
            if inside := list(entered(self._objects, frame, exit_name="__aexit__")):
                managers += inside
            else:
                self._inside_nothing.add(id(place))
        if self._objects.minor == 12 and managers:
            # In 3.12 a block that is still being entered already counts as live.
            entering = (self._variable(frame, "self") for frame in chain.frames if frame.function == "__aenter__")
            return managers[:-1] if managers[-1] in entering else managers
        return managers

    def _lock_in(self, address: int) -> int | None:
        kind = self._objects.type_name(address)
        if kind in _WRAPPED_LOCKS:
            inner = self._classes.attributes(address).get(_WRAPPED_LOCKS[kind], 0)
            return self._lock_in(inner) if self._objects.type_name(inner) != kind else None
        return address if kind in _LOCKS else None

    def _subject(self, frame: PythonFrame) -> int | None:
        """Return the object that a frame waits on. For a stream, that is what both its ends share."""
        instance = self._variable(frame, "self")
        return self._classes.attributes(instance).get("_state") if frame.file.endswith(primitives.STREAMS) else instance

    def _turn(self, frame: PythonFrame) -> int | None:
        """Return how often the deque of waiters has changed (_collectionsmodule.c), if this task is its only waiter."""
        objects, name = self._objects, {"get": "_getters", "put": "_putters", "wait": "_waiters"}.get(frame.function)
        waiters = objects.follow(self._variable(frame, "self"), name) if name else None
        if not waiters or objects.type_name(waiters) != "collections.deque":
            return None
        length, *_, changes = objects.memory.words(waiters + objects.header, 6)
        return changes if length == 1 else None

    def _due(self, frame: PythonFrame, length: str, handle: str) -> tuple[int | None, float | None]:
        """Return a timer's deadline in microseconds, and the seconds left. `length` and `handle` name variables."""
        objects, now = self._objects, time.monotonic()
        delay, timer = objects.number(self._variable(frame, length)), self._variable(frame, handle)
        if not timer or delay is None:
            return None, None
        when = None
        for field in objects.fields(timer)[::-1]:
            if objects.type_name(field) == "uvloop.loop.UVTimer":
                # A UVTimer ends with its timeout and its start, in milliseconds (uvloop 0.24, handles/timer.pxd).
                when = when or sum(objects.fields(field)[-2:]) / 1000
            elif objects.type_name(field) == "float":
                when = when or objects.number(field)
        # In a time namespace the job's clock is not ours.
        left_s = when - now if when and -1 < when - now <= delay else delay
        return int(when * 1e6) if when else None, round(max(left_s, 0), 3)

    def _has_timeout(self, frame: PythonFrame) -> bool:
        if not frame.file.endswith(_TASKS):
            return False
        is_a_sleep = frame.function.startswith(("sleep", "__sleep"))
        return is_a_sleep or bool(self._objects.number(self._variable(frame, "timeout")))

    def _timeouts(self, frames: list[PythonFrame], managers: list[int]) -> list[tuple[float, int | None]]:
        """Return the seconds left, and the deadline, of each wait(), wait_for() and timeout() around the wait."""
        objects, timers = self._objects, []
        for frame in frames:
            if _is_in_tasks(frame, "_wait", "wait_for"):
                timers.append(self._due(frame, "timeout", "timeout_handle"))
        for manager in managers:
            is_a_timeout = objects.type_name(manager) == "Timeout"
            if is_a_timeout and (when := objects.number(objects.follow(manager, "_when") or 0)):
                timers.append((int(when * 1e6), round(max(when - time.monotonic(), 0), 3)))
        return [(left_s, deadline) for deadline, left_s in timers if left_s is not None]

    def _child(self, frame: PythonFrame) -> int | None:
        if not frame.file.endswith("asyncio/base_subprocess.py"):
            return None
        pid = self._objects.number(self._objects.follow(self._variable(frame, "self"), "_pid") or 0)
        return int(pid or 0) or None

    def _started(self, managers: list[int]) -> tuple[int, ...]:
        """Return the tasks of the TaskGroups among these context managers."""
        groups = (manager for manager in managers if self._objects.type_name(manager) == "TaskGroup")
        return tuple(task for group in groups for task in self._tasks_of(group))

    def of(self, task: int, chain: Chain, future: int) -> Await:
        frames, last = chain.frames, chain.frames[-1]
        managers = self._entered(chain)
        holds = list(filter(None, map(self._lock_in, managers)))
        timers = self._timeouts(frames, managers)
        subject = turn = None
        if waiting := primitives.waiting_frame(frames):
            subject = self._subject(waiting)
            turn = self._turn(last) if waiting.file.endswith(primitives.OF_ASYNCIO) else None
            if waiting.function == "wait" and (released := self._lock_in(subject or 0)) in holds:
                holds.remove(released)
        elif _is_in_tasks(last, "sleep"):
            turn, left_s = self._due(last, "delay", "h")
            if left_s is not None:
                timers.append((left_s, turn))
        behind = {} if subject or turn else self._behind(task, last, future)
        left_s, deadline = min(timers, key=lambda timer: timer[0], default=(None, None))
        return Await(
            future or None,
            subject,
            deadline or turn,
            tasks=tuple(address for address in behind if address in self._tasks),
            started=self._started(managers),
            holds=tuple(holds),
            threads=tuple(self._runners[address] for address in behind if address in self._runners),
            pooled=len(behind) < _MOST_POOLED and any(map(self._futures.is_pooled, behind.keys() - {future})),
            child=self._child(last),
            timed=any(map(self._has_timeout, frames)) or bool(timers),
            left_s=left_s,
        )
