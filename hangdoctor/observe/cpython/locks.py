"""Which lock a thread in a futex call waits for, and who holds it. glibc on x86-64 and aarch64."""

import contextlib
import functools
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.knowledge import paths
from hangdoctor.model import LockKind, LockWait
from hangdoctor.observe.cpython.interpreter import PythonFrame, Runtime, entered, names_used, variables
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.suspended import Suspended
from hangdoctor.observe.cpython.wrapped_locks import Wrappers
from hangdoctor.observe.linux.syscalls import Futex
from hangdoctor.observe.memory.reader import Maps, Memory, Unreadable
from hangdoctor.observe.native.glibc import tid_of

_WAIT, _WAIT_BITSET = 0, 9
_MOST_TID = 1 << 22
_PARKED_WITHIN_BYTES = 8192
_RELEASES = re.compile("release|unlock", re.IGNORECASE)


class Python(NamedTuple):
    objects: Objects
    frames: dict[int, list[PythonFrame]]
    """Each thread's frames, by its id."""


class LockReader:
    def __init__(
        self, memory: Memory, maps: Maps, tids: Mapping[int, int], runtime: Runtime | None, python: Python | None
    ) -> None:
        """`tids` turns the ids that the process knows, which differ in a PID namespace, into ours."""
        self.memory, self.maps, self.tids, self.runtime, self.python = memory, maps, tids, runtime, python

    def awaited(self, tid: int, futex: Futex) -> LockWait | None:
        with contextlib.suppress(Unreadable):
            return self._classify(tid, futex)
        return None

    def _owned(self, kind: LockKind, address: int, owner: int) -> LockWait:
        return LockWait(kind, address, self.tids.get(owner), holder_gone=owner not in self.tids)

    def _classify(self, tid: int, futex: Futex) -> LockWait | None:
        memory, address = self.memory, futex.address
        mapping = self.maps.at(address)
        if mapping and "/sem." in mapping.path:
            return LockWait("semaphore", mapping.inode)
        if self.runtime and futex.timed and 0 <= address - self.runtime.start < self.runtime.size:
            return LockWait("gil", address)
        if futex.value > 3 and futex.value in self.tids and memory.integer(address) == futex.value:
            return self._owned("join", address, futex.value)
        if self.python and tid in self.python.frames and (lock := self._python_lock(self.python.objects, futex)):
            return lock
        return self._pthread_lock(futex)

    def _pthread_lock(self, futex: Futex) -> LockWait | None:
        """Return the pthread_mutex_t, or the write-locked pthread_rwlock_t, that the futex is part of."""
        memory, address = self.memory, futex.address
        if futex.command in (_WAIT, _WAIT_BITSET) and futex.value == 2:
            state, _, owner, users = struct.unpack("<4i", memory.read(address, 16))
            if state == 2 and users == 1 and 0 < owner <= _MOST_TID:
                return self._owned("mutex", address, owner)
        if futex.command == _WAIT_BITSET and futex.value in (2, 3):
            for start in (address - 8, address - 12):
                if start % 8 == 0 and (writer := memory.integer(start + 24)) in self.tids:
                    return self._owned("rwlock", start, writer)
        return None

    def _python_lock(self, objects: Objects, futex: Futex) -> LockWait | None:
        memory, header = self.memory, objects.header
        if 0 <= futex.address - futex.sp < _PARKED_WITHIN_BYTES:
            # The parking lot of 3.13 and later: the futex is on the waiter's own stack, after the lock's address.
            return self.first_lock(objects, [memory.word(futex.address - 8) - header])
        stack, wanted = memory.read_some(futex.sp & ~7, 1024), struct.pack("<Q", futex.address)
        words = dict.fromkeys(word for word in memoryview(stack).cast("Q") if word > 0xFFFF and word % 8 == 0)
        return self.first_lock(objects, (word for word in words if memory.read_some(word + header, 8) == wanted))

    def first_lock(self, objects: Objects, candidates: Iterable[int]) -> LockWait | None:
        memory, header = self.memory, objects.header
        for lock in candidates:
            kind = objects.type_name(lock)
            if kind == "_thread.RLock" and (ident := memory.word(lock + header + 8)):
                owned = self._owned("rlock", lock, tid_of(memory, ident))
                return replace(owned, holder_has_left=self._has_left(owned.holder, lock))
            if kind == "_thread.lock":
                return self._plain_lock(lock)
        return None

    def _has_left(self, owner: int | None, rlock: int) -> bool:
        """Return whether an RLock's owner is in no code that would release it."""
        if self.python is None or owner not in self.python.frames or rlock in self._inside_with:
            return False
        frames = (frame for frame in self.python.frames[owner] if paths.owner(frame.file) != "stdlib")
        names = (name for frame in frames for name in names_used(self.python.objects, frame.code))
        is_wrapped = any(rlock in self.python.objects.attributes(target).values() for target in self._inside_with)
        return not is_wrapped and not any(map(_RELEASES.search, names))

    def _plain_lock(self, lock: int) -> LockWait:
        """Return a lock with the thread whose `with` block holds it, because a plain Lock records no owner."""
        blocks = self._inside_with.get(lock) or self._inside_wrappers.get(lock, [])
        # A wrapper may not have taken its lock, and if several threads are inside it, some have not.
        if len({tid for tid, _ in blocks}) == 1:
            return LockWait("lock", lock, *blocks[-1])
        iterating = self._inside_generators.get(lock, set())
        if len(iterating) == 1:
            return LockWait("lock", lock, min(iterating), in_generator=True)
        return LockWait("lock", lock)

    @functools.cached_property
    def _inside_generators(self) -> dict[int, set[int]]:
        """The threads that have a suspended generator which holds each lock."""
        assert self.python
        suspended, inside = Suspended(self.python.objects), dict[int, set[int]]()
        for tid, frames in self.python.frames.items():
            for frame in (frame for frame in frames if paths.owner(frame.file) != "stdlib"):
                for lock in suspended.locks_of_generators(frame):
                    inside.setdefault(lock, set()).add(tid)
        return inside

    def _released(self, tid: int) -> int | None:
        """Return the lock that a thread has given up in Condition.wait, although it has not left the `with` block."""
        assert self.python
        objects, innermost = self.python.objects, self.python.frames[tid][-1]
        if innermost.function in ("wait", "_acquire_restore") and innermost.file.endswith("threading.py"):
            return objects.follow(variables(objects, innermost)[0], "_lock")
        return None

    def _entered_by(self, tid: int) -> Iterator[tuple[int, int]]:
        """Yield the object and depth of each `with` block that a thread is inside. A Condition stands for its lock."""
        assert self.python
        objects, released = self.python.objects, self._released(tid)
        for depth, frame in enumerate(self.python.frames[tid]):
            for target in entered(objects, frame):
                lock = objects.follow(target, "_lock") if objects.type_name(target) == "Condition" else target
                if lock and lock != released:
                    yield lock, depth

    @functools.cached_property
    def _inside_with(self) -> dict[int, list[tuple[int, int]]]:
        """The thread and depth of each object's `with` blocks."""
        assert self.python
        inside: dict[int, list[tuple[int, int]]] = {}
        for tid in self.python.frames:
            with contextlib.suppress(Unreadable):
                for target, depth in self._entered_by(tid):
                    inside.setdefault(target, []).append((tid, depth))
        return inside

    @functools.cached_property
    def _inside_wrappers(self) -> dict[int, list[tuple[int, int]]]:
        """The same, by the locks that those objects have acquired."""
        assert self.python
        wrappers, inside = Wrappers(self.python.objects), dict[int, list[tuple[int, int]]]()
        for target, blocks in self._inside_with.items():
            with contextlib.suppress(Unreadable):
                for lock in wrappers.locks_in(target):
                    inside.setdefault(lock, []).extend(block for block in blocks if lock != self._released(block[0]))
        return inside
