"""Where torch's FlightRecorder and its entries keep each field (FlightRecorder.hpp, torch 2.6 to 2.14)."""

import itertools
import struct
from typing import NamedTuple

from hangdoctor.observe.memory import cxx
from hangdoctor.observe.memory.reader import Memory

HEAD = struct.Struct("<BB46x6Q")
_MOST_CAPACITY = 1 << 28
# The map of statuses, which the map of members follows. Epochs came with the means to reset the recorder.
_STATUSES_WITH_EPOCHS, _STATUSES_WITHOUT = 160, 96

EntryLayout = dict[str, int]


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
    """Since the last reset."""

    @classmethod
    def read(cls, memory: Memory, address: int) -> "Head":
        return cls(*HEAD.unpack(memory.read_fresh(address, HEAD.size)))

    def is_plausible(self) -> bool:
        if not self.enabled:
            return self.cpp_stacks <= 1 and self.begin == self.end == self.next == self.total == 0
        in_order = self.begin <= self.end <= self.allocated_end < 1 << 47
        return self.enabled == 1 >= self.cpp_stacks and in_order and self.next < self.capacity <= _MOST_CAPACITY


def statuses_offset(memory: Memory, address: int) -> int | None:
    """None unless the recorder's two maps are there, which shows it to be one even if it is off or empty."""
    for offset in (_STATUSES_WITH_EPOCHS, _STATUSES_WITHOUT):
        if cxx.is_map(memory, address + offset) and cxx.is_map(memory, address + offset + cxx.MAP_SIZE):
            return offset
    return None


def entry_layout(string: int, epochs: bool, threads: bool) -> EntryLayout:
    """Versions differ only in the size of a string and in two additions. All eight sizes differ."""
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


def layouts_for(head: Head, statuses: int) -> list[EntryLayout]:
    """The ring holds `next` entries until it is full. After a reset `total` does not say whether it is."""
    epochs = statuses == _STATUSES_WITH_EPOCHS
    every = (entry_layout(string, epochs, threads) for string in cxx.STRING_SIZES for threads in (True, False))
    return [at for at in every if head.end - head.begin in (head.next * at["size"], head.capacity * at["size"])]
