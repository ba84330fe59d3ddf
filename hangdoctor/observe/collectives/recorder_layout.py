"""Where torch's FlightRecorder and its entries keep each field (FlightRecorder.hpp, torch 2.6 to 2.14)."""

import itertools
import struct
from typing import NamedTuple

from hangdoctor.observe.arch import PROCESSOR
from hangdoctor.observe.memory import cxx
from hangdoctor.observe.memory.reader import Memory

_MOST_CAPACITY = 1 << 28
# The map of statuses, which the map of members follows, is right after the head, or after the fields for epochs.
_STATUSES_BEFORE = 256

EntryLayout = dict[str, int]


def head_format() -> struct.Struct:
    """Return the format of a `Head`: two flags, a mutex, and the ring."""
    return struct.Struct(f"<BB6x{PROCESSOR.glibc_mutex_size}x6Q")


class Head(NamedTuple):
    """The start of a recorder, which is the same in every version."""

    enabled: int
    cpp_stacks: int
    begin: int
    end: int
    allocated_end: int
    capacity: int
    next: int
    total: int
    """The number of entries since the last reset."""

    @classmethod
    def read(cls, memory: Memory, address: int) -> "Head":
        head = head_format()
        return cls(*head.unpack(memory.read_fresh(address, head.size)))

    def is_plausible(self) -> bool:
        if self.enabled > 1 or self.cpp_stacks > 1:
            return False
        if not self.enabled:
            return self.begin == self.end == self.next == self.total == 0
        in_order = self.begin <= self.end <= self.allocated_end < cxx.ADDRESS_LIMIT
        return in_order and self.next < self.capacity <= _MOST_CAPACITY


def statuses_offset(memory: Memory, address: int) -> int | None:
    """Return where the recorder's two maps begin, or None. The maps identify a recorder that is off or empty."""
    words = memory.words(address, (_STATUSES_BEFORE + cxx.MAP_SIZE) // 8 + 4)
    for offset in range(head_format().size, _STATUSES_BEFORE, 8):
        maps = (offset, offset + cxx.MAP_SIZE)
        # Even an empty map points to a first node, which rules most places out at no cost.
        have_first_nodes = all(cxx.is_pointer(words[start // 8 + 3]) for start in maps)
        if have_first_nodes and all(cxx.is_map(memory, address + start) for start in maps):
            return offset
    return None


def entry_layout(string: int, epochs: bool, threads: bool) -> EntryLayout:
    """Return the offsets of an entry's fields. Each of the eight choices gives an entry of another size."""
    sizes = {
        "id": 8, "epoch": 8 * epochs, "group_id": 8, "description": string, "group": string,
        "collectives": 8, "transfers": 8, "operation_id": 8, "operation": string, "traceback": 16, "events": 16,
        "created": 8, "timeout": 8, "is_transfer": 16,
        "started_at": 8, "started": 8, "completed_at": 8, "completed": 8,
        "input_dims": 48, "input_dtypes": 24, "output_dims": 48, "output_dtypes": 24, "sizes": 80,
        "thread": 8 * threads, "thread_name": string * threads, "retired": 8,
    }  # fmt: skip
    offsets = dict(zip([*sizes, "size"], itertools.accumulate(sizes.values(), initial=0), strict=True))
    return {name: offset for name, offset in offsets.items() if sizes.get(name, 1)} | {"string": string}


_LAYOUTS = [entry_layout(*choice) for choice in itertools.product(cxx.STRING_SIZES, (True, False), (True, False))]


def layouts_for(head: Head) -> list[EntryLayout]:
    """Return the layouts whose size fits the length of the ring."""
    # Until the ring is full, `next` stays 0 (torch 2.9) or counts the entries, as `total` does not after a reset.
    counts, length = (head.next, head.total, head.capacity), head.end - head.begin
    return [layout for layout in _LAYOUTS if any(length == count * layout["size"] for count in counts)]


def was_reset(memory: Memory, address: int, statuses: int) -> bool:
    """Return whether the epoch is above 0. Its number follows the head, in the versions that have epochs."""
    size = head_format().size
    return statuses > size and 0 < memory.word(address + size) < 1 << 32
