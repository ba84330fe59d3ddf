"""Finds the addresses of a process's communicators. Each search is bounded, and follows pointers only into its heap."""

import contextlib
import itertools
from collections.abc import Iterable

from hangdoctor.observe.collectives.nccl.layout import MAGIC
from hangdoctor.observe.memory import cxx, elf
from hangdoctor.observe.memory.reader import Mapping, Maps, Memory, Unreadable, find_all

MOST_COMMUNICATORS = 256
# RAS's array grows by this many places, and has a null where a communicator was destroyed (2.24 to 2.30, ras.cc).
_LIST_PLACES = 32
_MOST_STATIC_BYTES = 4 << 20
_MOST_CANDIDATES = 4096
_HEAP_BYTES, _HEAP_CHUNK = 128 << 20, 120 << 10
_SMALLEST_COMMUNICATOR = 8 << 10


def is_allocated(word: int) -> bool:
    """Return whether malloc could have returned this."""
    return word % 16 == 0 and cxx.is_pointer(word)


def is_in_heap(maps: Maps, address: int) -> bool:
    mapping = maps.at(address) if cxx.is_pointer(address) else None
    return mapping is not None and mapping.is_private_memory


def starts_with_magic(memory: Memory, address: int) -> bool:
    try:
        return cxx.is_pointer(address) and memory.read_fresh(address, len(MAGIC)) == MAGIC
    except Unreadable:
        return False


def _communicators_among(memory: Memory, maps: Maps, words: Iterable[int]) -> list[int]:
    pointers = itertools.islice(filter(is_allocated, dict.fromkeys(words)), _MOST_CANDIDATES)
    return [pointer for pointer in pointers if is_in_heap(maps, pointer) and starts_with_magic(memory, pointer)]


def _words(data: bytes) -> list[int]:
    return memoryview(data)[: len(data) & ~7].cast("Q").tolist()


def listed(memory: Memory, list_pointer: int) -> list[int]:
    """Return the communicators in RAS's array, in its order. The array ends where anything else follows."""
    try:
        array = memory.word(list_pointer)
    except Unreadable:
        return []
    places = _words(memory.read_some(array, 8 * MOST_COMMUNICATORS)) if is_allocated(array) else []
    communicators = itertools.takewhile(lambda place: starts_with_magic(memory, place), filter(None, places))
    return list(dict.fromkeys(communicators))


def find_list(memory: Memory, maps: Maps, library: Mapping) -> int | None:
    """Return how far from the library's start the pointer to RAS's array is. It has no exported name."""
    with contextlib.suppress(Unreadable):
        for segment in elf.segments_of(memory, library)[1]:
            start = segment.start + segment.in_file & ~7
            size = min(segment.size - segment.in_file, _MOST_STATIC_BYTES) if segment.is_data else 0
            words = _words(memory.read_fresh(start, size))
            for array in itertools.islice(filter(is_allocated, set(words)), _MOST_CANDIDATES):
                if _is_list(memory, maps, array):
                    return start + 8 * words.index(array) - library.start
    return None


def _is_list(memory: Memory, maps: Maps, array: int) -> bool:
    places = _words(memory.read_some(array, 8 * _LIST_PLACES)) if is_in_heap(maps, array) else []
    taken = list(filter(None, places))
    if not taken or not all(map(is_allocated, taken)):
        return False
    return _communicators_among(memory, maps, taken) == taken


def on_stacks(memory: Memory, maps: Maps, stacks: Iterable[Mapping]) -> list[int]:
    """Return the communicators that these parts of stacks point to. One that is forming is in no list."""
    words: dict[int, None] = {}
    for stack in stacks:
        with contextlib.suppress(Unreadable):
            held = set(_words(memory.read_fresh(stack.start, stack.end - stack.start)))
            words |= dict.fromkeys(word for word in held if not (word % 16 or stack.start <= word < stack.end))
    return sorted(_communicators_among(memory, maps, words))


def in_heap(memory: Memory, maps: Maps) -> list[int]:
    """Return where the magic number is in the first part of the heap, for a process in which RAS keeps no list.

    Some of these places are the ends of communicators. Small mappings come first, since tensors are in large ones.
    """
    stacks = set(maps.thread_stacks())
    heaps = [mapping for mapping in maps.private_memory() if mapping not in stacks]
    heaps.sort(key=lambda mapping: mapping.end - mapping.start)
    chunks = (
        (start, min(_HEAP_CHUNK, heap.end - start))
        for heap in heaps
        if heap.end - heap.start >= _SMALLEST_COMMUNICATOR
        for start in range(heap.start, heap.end, _HEAP_CHUNK)
    )
    found: list[int] = []
    for start, size in itertools.islice(chunks, _HEAP_BYTES // _HEAP_CHUNK):
        with contextlib.suppress(Unreadable):
            offsets = itertools.islice(find_all(memory.read_fresh(start, size), MAGIC), MOST_COMMUNICATORS)
            found += filter(is_allocated, (start + offset for offset in offsets))
    return sorted(found)[:MOST_COMMUNICATORS]
