"""Whether a process holds a multiprocessing lock that somebody waits for."""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Mapping

from hangdoctor.model import HeldSemaphore
from hangdoctor.observe.cpython.interpreter import entered, variables
from hangdoctor.observe.cpython.locks import Python
from hangdoctor.observe.cpython.objects import C_METHODS, Objects
from hangdoctor.observe.memory.reader import Maps, Memory, Unreadable, find_all
from hangdoctor.observe.native.glibc import tid_of

_SEMLOCK = "_multiprocessing.SemLock"
_RECURSIVE = 0
_SCAN_BUDGET = 128 << 20
_CHUNK = 4 << 20
_THREAD_STACK = 8 << 20
_MOST_HITS = 64


class SemaphoreReader:
    """Remembers where each SemLock is, so that the heap is scanned at most once in a process's life."""

    def __init__(self) -> None:
        self._semlocks: dict[int, int] = {}
        self._budget = _SCAN_BUDGET

    def held(self, python: Python, maps: Maps, tids: Mapping[int, int]) -> tuple[HeldSemaphore, ...]:
        objects, memory = python.objects, python.objects.memory
        contended = _contended(memory, maps)
        if contended.keys() - self._semlocks.keys():
            for semlock in _near_frames(python):
                with contextlib.suppress(Unreadable):
                    self._semlocks[memory.word(semlock + objects.header)] = semlock
        held = []
        for handle, inode in contended.items():
            with contextlib.suppress(Unreadable):
                if semlock := self._semlocks.get(handle, 0) or self._scan(objects, maps, handle):
                    self._semlocks[handle] = semlock
                    recorded, ident, count, most = struct.unpack("<QQii", memory.read(semlock + objects.header, 24))
                    # Only a lock has a holder; counting semaphores also serve as events and as a queue's bound.
                    if recorded == handle and most == 1:
                        holder = tids.get(tid_of(memory, ident)) if count > 0 else None
                        is_bare = _anyone_may_release(python, holder, semlock) if holder else False
                        held.append(HeldSemaphore(inode, holder, is_bare))
        return tuple(held)

    def _scan(self, objects: Objects, maps: Maps, handle: int) -> int:
        wanted = struct.pack("<Q", handle)
        # Python's arenas are small mappings, and tensors large ones.
        for mapping in sorted(maps.containing(" rw-p 00000000 00:00 0"), key=lambda area: area.end - area.start):
            if mapping.end - mapping.start == _THREAD_STACK:
                continue
            for start in range(mapping.start, mapping.end, _CHUNK):
                if self._budget <= 0:
                    return 0
                size = min(_CHUNK, mapping.end - start)
                self._budget -= size
                with contextlib.suppress(Unreadable):
                    data = objects.memory.read_fresh(start, size)
                    for position in itertools.islice(find_all(data, wanted), _MOST_HITS):
                        if objects.type_name(start + position - objects.header) == _SEMLOCK:
                            return start + position - objects.header
        return 0


def _contended(memory: Memory, maps: Maps) -> dict[int, int]:
    """Return the inode of each semaphore that has waiters, by its address."""
    contended = {}
    for mapping in maps.containing("/sem."):
        with contextlib.suppress(Unreadable):
            # glibc 2.21 and later: the value, then the number of waiters.
            value, waiters = struct.unpack("<II", memory.read(mapping.start, 8))
            if value == 0 and waiters:
                contended[mapping.start] = mapping.inode
    return contended


def _anyone_may_release(python: Python, holder: int, semlock: int) -> bool:
    """Return whether the SemLock is a plain lock that was taken with acquire(), outside any `with` block."""
    objects = python.objects
    if objects.memory.integer(semlock + objects.header + 24) == _RECURSIVE:
        return False
    for frame in python.frames.get(holder, ()):
        with contextlib.suppress(Unreadable):
            for target in entered(objects, frame):
                if semlock in (target, objects.follow(target, "_semlock"), objects.follow(target, "_lock._semlock")):
                    return False
    return True


def _near_frames(python: Python) -> Iterator[int]:
    """Yield the SemLocks within two attributes of a variable or a `with` block, where nearly all of them are."""
    objects = python.objects
    level: set[int] = set()
    for frames in python.frames.values():
        for frame in frames[-8:]:
            with contextlib.suppress(Unreadable):
                level.update(entered(objects, frame), variables(objects, frame))
    for _ in range(3):
        following: set[int] = set()
        for address in list(level)[:2000]:
            with contextlib.suppress(Unreadable):
                kind = objects.type_name(address)
                if kind == _SEMLOCK:
                    yield address
                elif kind in C_METHODS:
                    following.add(objects.memory.word(address + objects.header + 8))
                else:
                    following.update(objects.attributes(address).values())
        level = following
