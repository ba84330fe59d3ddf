"""What a suspended task awaits and holds, from its frames and its future. It follows asyncio of 3.8 to 3.15."""

import time
from collections.abc import Container

from hangdoctor.model import Await
from hangdoctor.observe.cpython.interpreter import PythonFrame, entered, variable_slots
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.tasks.coroutines import Chain
from hangdoctor.observe.cpython.tasks.futures import Futures
from hangdoctor.observe.cpython.tasks.registry import MOST_TASKS

_QUEUES, _TASKS = "asyncio/queues.py", "asyncio/tasks.py"
PRIMITIVES = ("asyncio/locks.py", _QUEUES)
_LOCKS = ("Lock", "Semaphore", "BoundedSemaphore")


class Awaits:
    def __init__(self, objects: Objects, futures: Futures, tasks: Container[int], runners: dict[int, int]) -> None:
        """`runners` has the futures that a pool's thread works on, each with that thread."""
        self._objects, self._futures, self._tasks, self._runners = objects, futures, tasks, runners
        self._slots: dict[int, dict[str, int]] = {}
        self._inside_nothing: set[int] = set()

    def _variable(self, frame: PythonFrame, name: str) -> int:
        if frame.code not in self._slots:
            slots = variable_slots(self._objects, frame)
            self._slots[frame.code] = {each: slot - frame.address for each, slot in slots.items()}
        offset = self._slots[frame.code].get(name)
        return self._objects.unboxed(self._objects.memory.word(frame.address + offset) & ~3) if offset else 0

    def _items(self, address: int | None) -> list[int]:
        kind = self._objects.type_name(address or 0)
        if not address or kind not in ("set", "list", "tuple"):
            return []
        return self._objects.members(address) if kind == "set" else list(self._objects.items(address, MOST_TASKS))

    def _named_futures(self, frame: PythonFrame) -> list[int]:
        """wait(), a TaskGroup and, before 3.12, wait_for() await a future of their own in place of these."""
        if frame.function in ("__aexit__", "_aexit"):
            return self._items(self._objects.follow(self._variable(frame, "self"), "_tasks"))
        if frame.function == "_wait" and frame.file.endswith(_TASKS):
            return self._items(self._variable(frame, "fs"))
        if frame.function in ("wait_for", "_cancel_and_wait") and frame.file.endswith(_TASKS):
            return [self._variable(frame, "fut")]
        return []

    def _behind(self, task: int, futures: list[int]) -> dict[int, None]:
        """These, and the futures that they stand for, as those of gather(), shield() and run_in_executor() do."""
        found = dict.fromkeys(futures)
        for future in futures:
            if future in self._tasks or len(found) > MOST_TASKS:
                continue
            if self._objects.type_name(future) == "_GatheringFuture":
                inner = self._items(self._objects.follow(future, "_children"))
            else:
                inner = self._futures.in_first_callback(future)
            futures += (fresh := [each for each in inner if each not in found and each != task])
            found.update(dict.fromkeys(fresh))
        return found

    def _entered(self, chain: Chain) -> list[int]:
        """The objects whose `async with` blocks it is inside."""
        found = []
        for frame, place in zip(chain.frames, chain.places, strict=True):
            # There is one place object for each instruction, and most are inside no block.
            if id(place) not in self._inside_nothing:
                found += (inside := list(entered(self._objects, frame, exit_name="__aexit__")))
                self._inside_nothing.update(() if inside else (id(place),))
        if self._objects.minor == 12 and found:
            # There, a block that is still being entered already counts as live.
            entering = (self._variable(frame, "self") for frame in chain.frames if frame.function == "__aenter__")
            return found[:-1] if found[-1] in entering else found
        return found

    def _lock_in(self, address: int) -> int | None:
        kind = self._objects.type_name(address)
        return address if kind in _LOCKS else self._objects.follow(address, "_lock") if kind == "Condition" else None

    def _turn(self, frame: PythonFrame) -> int | None:
        """A deque counts its changes (_collectionsmodule.c). With one waiter in it, those are that one's."""
        objects, name = self._objects, {"get": "_getters", "put": "_putters", "wait": "_waiters"}.get(frame.function)
        waiters = objects.follow(self._variable(frame, "self"), name) if name else None
        if not waiters or objects.type_name(waiters) != "collections.deque":
            return None
        length, *_, changes = objects.memory.words(waiters + objects.header, 6)
        return changes if length == 1 else None

    def _due(self, frame: PythonFrame, length: str, handle: str) -> tuple[int | None, float | None]:
        """Return a timer's deadline in microseconds, and the seconds that are left. The last two name variables."""
        objects, now = self._objects, time.monotonic()
        delay, timer = objects.number(self._variable(frame, length)), self._variable(frame, handle)
        if not timer or delay is None:
            return None, None
        when = None
        for field in objects.fields(timer)[::-1]:
            if objects.type_name(field) == "uvloop.loop.UVTimer":
                # It ends with its timeout and its start, in milliseconds (uvloop 0.24, handles/timer.pxd).
                when = when or sum(objects.fields(field)[-2:]) / 1000
            elif objects.type_name(field) == "float":
                when = when or objects.number(field)
        # In a time namespace the job's clock is not ours.
        left_s = when - now if when and -1 < when - now <= delay else delay
        return int(when * 1e6) if when else None, round(max(left_s, 0), 3)

    def _has_timeout(self, frame: PythonFrame) -> bool:
        if not frame.file.endswith(_TASKS):
            return False
        return frame.function.startswith(("sleep", "__sleep")) or bool(
            self._objects.number(self._variable(frame, "timeout"))
        )

    def _timeouts(self, frames: list[PythonFrame], managers: list[int]) -> list[tuple[float, int | None]]:
        """Return the seconds left, and the deadline, of each wait(), wait_for() and timeout() around the wait."""
        objects, found = self._objects, []
        for frame in frames:
            if frame.function in ("_wait", "wait_for") and frame.file.endswith(_TASKS):
                found.append(self._due(frame, "timeout", "timeout_handle"))
        for manager in managers:
            is_a_timeout = objects.type_name(manager) == "Timeout"
            if is_a_timeout and (when := objects.number(objects.follow(manager, "_when") or 0)):
                found.append((int(when * 1e6), round(max(when - time.monotonic(), 0), 3)))
        return [(left_s, deadline) for deadline, left_s in found if left_s is not None]

    def of(self, task: int, chain: Chain, future: int) -> Await:
        objects, frames, last = self._objects, chain.frames, chain.frames[-1]
        inside = self._entered(chain)
        holds = [lock for each in inside if (lock := self._lock_in(each))]
        subject = turn = left_s = child = None
        if last.file.endswith(PRIMITIVES):
            # Queue.join() waits on an Event of the queue's.
            subject = self._variable(frames[-2] if frames[1:] and frames[-2].file.endswith(_QUEUES) else last, "self")
            turn = self._turn(last)
            if last.function == "wait" and (released := self._lock_in(subject)) and released in holds:
                holds.remove(released)
        elif last.function == "sleep" and last.file.endswith(_TASKS):
            turn, left_s = self._due(last, "delay", "h")
        elif last.file.endswith("asyncio/base_subprocess.py"):
            child = int(objects.number(objects.follow(self._variable(last, "self"), "_pid") or 0) or 0) or None
        behind = {} if subject or turn else self._behind(task, self._named_futures(last) or [future] * bool(future))
        groups = (objects.follow(each, "_tasks") for each in inside if objects.type_name(each) == "TaskGroup")
        timers = self._timeouts(frames, inside) + ([] if left_s is None else [(left_s, turn)])
        left_s, deadline = min(timers, key=lambda timer: timer[0], default=(None, None))
        return Await(
            future or None,
            subject,
            deadline or turn,
            tasks=tuple(each for each in behind if each in self._tasks),
            started=tuple(each for group in groups for each in self._items(group)),
            holds=tuple(holds),
            threads=tuple(self._runners[each] for each in behind if each in self._runners),
            pooled=any(map(self._futures.is_pooled, behind.keys() - {future} if len(behind) < 64 else ())),
            child=child,
            timed=any(map(self._has_timeout, frames)) or bool(timers),
            left_s=left_s,
        )
