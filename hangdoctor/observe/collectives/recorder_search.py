"""Finds torch's flight recorders. Each is on the heap behind a static pointer, with no vtable or exported name."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.observe.collectives.recorder_layout import Head, head_format, statuses_offset
from hangdoctor.observe.memory import cxx, elf
from hangdoctor.observe.memory.reader import Mapping, Memory, Unreadable

_MOST_STATIC_BYTES = 64 << 20
_MOST_CANDIDATES = 1 << 14
# Small enough for malloc to reuse one block. A new one for all 14 MB costs more in page faults than the search.
_CHUNK = 120 << 10
_OVERLAP = 64


class Slot(NamedTuple):
    offset: int
    """The distance from the start of the library."""
    is_map: bool
    """After torch 2.14 the slot is an unordered_map with a recorder for each backend. Otherwise it is a pointer."""


MAPS_SEARCHED = Slot(0, True)
"""A mark, and no real slot. It spares each rank of torch 2.14 the search for a map that is not there."""

Slots = dict[tuple[str, int], frozenset[Slot]]
"""The slots, by the library's device and inode. They are hints: what they lead to is checked on each use."""


def _is_recorder(memory: Memory, address: int) -> bool:
    try:
        return Head.read(memory, address).is_plausible() and statuses_offset(memory, address) is not None
    except Unreadable:
        return False


def recorders_at(memory: Memory, library: Mapping, slot: Slot) -> list[int]:
    if slot == MAPS_SEARCHED:
        return []
    try:
        address = library.start + slot.offset
        places = [key + cxx.NEW_STRING for key in cxx.hash_map_items(memory, address)] if slot.is_map else [address]
        return [recorder for recorder in map(memory.word, places) if _is_recorder(memory, recorder)]
    except Unreadable:
        return []


def search(memory: Memory, library: Mapping, with_maps: bool) -> frozenset[Slot]:
    offsets: dict[int, int] = {}  # of the candidate pointers, by their value
    slots = set()
    with contextlib.suppress(Unreadable):
        for start, data in _static_storage(memory, library):
            offsets |= {pointer: start + offset for offset, pointer in _guarded_pointers(data)}
            if with_maps:
                slots |= {Slot(start + offset, True) for offset in cxx.hash_maps(data)}
            if len(offsets) + len(slots) > _MOST_CANDIDATES:
                break
    heads = head_format().iter_unpack(memory.gather(list(offsets), head_format().size))
    candidates = zip(offsets.values(), heads, strict=True)
    slots |= {Slot(offset, False) for offset, head in candidates if Head(*head).is_plausible()}
    confirmed = [slot for slot in slots if recorders_at(memory, library, slot)]
    return frozenset([*confirmed, MAPS_SEARCHED] if with_maps else confirmed)


def _static_storage(memory: Memory, library: Mapping) -> Iterator[tuple[int, bytes]]:
    """Yield the library's .bss, in overlapping pieces: the part of each writable segment that is not in its file."""
    for segment in elf.segments_of(memory, library)[1]:
        if segment.is_data:
            start, in_file, size = segment.start - library.start, segment.in_file, segment.size
            first, end = start + in_file & ~7, start + min(size, in_file + _MOST_STATIC_BYTES) & ~7
            for offset in range(first, end, _CHUNK - _OVERLAP):
                yield offset, memory.read_fresh(library.start + offset, min(_CHUNK, end - offset))


def _guarded_pointers(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the offset and value of each pointer beside a 1. Compilers put such a guard beside a function's static."""
    words, low_bytes = memoryview(data).cast("Q"), data[::8] if 1 in data else b""
    guard = -1
    while (guard := low_bytes.find(1, guard + 1)) >= 0:
        if words[guard] == 1:
            for index in (guard - 1, guard + 1):
                if 0 <= index < len(words) and words[index] % 16 == 0 and cxx.is_pointer(words[index]):
                    yield 8 * index, words[index]
