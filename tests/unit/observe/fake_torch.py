"""torch's C++ objects, laid out in this process's own memory, so that they can be read and spoilt without a job."""

import ctypes
import itertools
import mmap
import os
import struct
import sys
import time

from hangdoctor.observe.collectives import recorder_layout
from hangdoctor.observe.collectives.process_groups import Groups, Tables
from hangdoctor.observe.collectives.rank_records import RankRecords
from hangdoctor.observe.collectives.recorder_layout import entry_layout
from hangdoctor.observe.cpython import interpreter
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Maps, Memory

CLASSES = {"gloo": "16ProcessGroupGloo", "nccl": "16ProcessGroupNCCL", "nccl2": "5nccl216ProcessGroupNCCL"}
_STATIC_BYTES = 1024


def objects():
    return Objects(Memory(os.getpid()), interpreter._layouts()[f"3.{sys.version_info.minor}"])


class Bound(ctypes.c_char):
    """Like a pybind11 object, it begins with a pointer to what it stands for."""

    __hash__ = object.__hash__


class World:
    _default_pg = None


class Heap:
    def __init__(self, string_size):
        self.bytes = mmap.mmap(-1, 1 << 18)
        self.start = self.end = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))
        self.string_size = string_size

    def write(self, address, *values):
        data = b"".join(value if isinstance(value, bytes) else struct.pack("<q", value) for value in values)
        self.bytes[address - self.start : address - self.start + len(data)] = data
        return len(data)

    def new(self, *values, size=0):
        address = self.end
        self.end += max(size, self.write(address, *values)) + 31 & ~15
        return address

    def string(self, address, text):
        data = text.encode()
        if self.string_size == 8:
            self.write(address, self.new(len(data), len(data), 0, data) + 24)
        elif len(data) < 16:
            self.write(address, address + 16, len(data), data.ljust(16, b"\0"))
        else:
            self.write(address, self.new(data), len(data))

    def vtable(self, *lineage):
        kind = 0
        for name in lineage[::-1]:
            kind = self.new(0, self.new(name.encode()), kind, 0)
        return self.new(kind) + 8

    def map(self, address, items):
        """A tree that leans all to the right."""
        header = address + 8
        nodes = [self.new(0, header, 0, 0, *item) for item in items]
        for node, following in itertools.pairwise(nodes):
            self.write(node + 24, following)
        self.write(header + 8, *((nodes[0], nodes[0], nodes[-1]) if nodes else (0, header, header)), len(nodes))

    def hash_map(self, address, *item):
        self.write(address + 16, self.new(0, *item), 1, struct.pack("<f", 1))


class Rank:
    """Rank 1, with one backend and one recorder."""

    def __init__(self, backend="nccl", capacity=16, string_size=32, epochs=True, threads=True, linked_for=0):
        self.heap = heap = Heap(string_size)
        self.backend, self.capacity, self.at = backend, capacity, entry_layout(string_size, epochs, threads)
        segment = struct.pack("<IIQQ8xQQ8x", 1, 6, 128, linked_for + 128, 0, _STATIC_BYTES)
        self.library = heap.new(bytes(32), 64, bytes(16), struct.pack("<H6x", 1), segment, size=128 + _STATIC_BYTES)
        self.recorder = heap.new(bytes([capacity > 0]), size=320)
        self.ring = heap.new(size=capacity * self.at["size"]) if capacity else 0
        self.ring_at = self.recorder + 8 + recorder_layout.PROCESSOR.glibc_mutex_size
        self.statuses_at = self.ring_at + (112 if epochs else 48)
        heap.map(self.statuses_at, [])
        heap.map(self.statuses_at + 48, [])
        heap.write(self.ring_at + 24, capacity)
        if backend == "nccl2":
            heap.hash_map(self.library + 256, bytes(32), self.recorder)
        else:
            heap.write(self.library + 256, 1, self.recorder)
        self.names, self.ranks, self.world = {}, {}, World()
        self.statuses, self.numbers, self.group_names, self.total = [], [], [], 0
        self.groups = Groups(Tables(id(self.names), id(self.ranks), id(self.world)))
        self.records = RankRecords(os.getpid())

    def new_group(self, name, members):
        heap, size = self.heap, self.heap.string_size
        place = struct.pack("<2i", members.index(1), len(members))
        control = heap.new(
            heap.vtable("St23_Sp_counted_ptr_inplaceIN4c10d18ProcessGroupStatusE"), 1, -1, -1, -1, size=200
        )
        heap.string(control + 40, "")
        backend = heap.new(heap.vtable(f"N4c10d{CLASSES[self.backend]}E", "N4c10d7BackendE"), 1, place, size=256)
        heap.string(backend + 32, name)
        heap.write(backend + 240, control + 16, control)
        group = heap.new(heap.vtable("N4c10d12ProcessGroupE"), 1, 0, place, size=512)
        heap.string(group + 40, f"about {name}")
        heap.hash_map(group + 40 + size + 64, 1, backend)
        bound = Bound.from_address(group)
        self.names[bound], self.ranks[bound] = name, {rank: at for at, rank in enumerate(members)}
        self.world._default_pg = self.world._default_pg or bound
        self.statuses.append(control + 16)
        self.numbers.append(0)
        self.group_names.append(name)
        return len(self.statuses) - 1

    def destroy_groups(self):
        self.names.clear()
        self.ranks.clear()
        self.world._default_pg = None

    def call(self, group, operation="all_reduce", finished=True, watched=True, name=None):
        """Return the address of the call's entry."""
        heap, at = self.heap, self.at
        self.numbers[group] += 1
        number = self.numbers[group]
        if watched:
            heap.write(self.statuses[group], number)
            heap.write(self.statuses[group] + 16, *[number] * finished)
            heap.string(self.statuses[group] + 24, operation.upper())
        if not self.capacity:
            return None
        entry = self.ring + self.total % self.capacity * at["size"]
        heap.write(entry, bytes(at["size"]))
        words = {"id": self.total, "group_id": group, "collectives": number, "created": time.time_ns(), "timeout": 1000}
        for field, value in (words | {"retired": finished, "completed": finished and self.backend != "gloo"}).items():
            heap.write(entry + at[field], value)
        heap.string(entry + at["group"], self.group_names[group] if name is None else name)
        heap.string(entry + at["description"], "")
        heap.string(entry + at["operation"], f"{self.backend}:{operation}")
        for field, values in (("input_dims", [2]), ("output_dims", [1]), ("sizes", [number, 2, 3])):
            heap.write(entry + at[field], entry + at[field] + 16, struct.pack("<2I", len(values), 4), *values)
        for field in ("input_dtypes", "output_dtypes"):
            heap.write(entry + at[field], dtypes := heap.new(b"\x0f"), dtypes + 1)
        frames = heap.new(id(Rank.call.__code__), 0)
        heap.write(entry + at["traceback"], heap.new(0, frames, frames + 16))
        self.total += 1
        end = self.ring + min(self.total, self.capacity) * at["size"]
        following = self.total % self.capacity if "epoch" in at or self.total > self.capacity else 0
        heap.write(self.ring_at, self.ring, end, end, self.capacity, following, self.total)
        heap.map(
            self.statuses_at, [(group, status) for group, status in enumerate(self.statuses) if self.numbers[group]]
        )
        return entry

    def read(self, **options):
        file = "libtorch_cuda.so" if self.backend == "nccl" else "libtorch_cpu.so"
        maps = Maps(f"{self.library:x}-{self.heap.end:x} r--p 00000000 00:01 7 /lib/{file}\n")
        return self.records.read(objects, maps, self.groups.read(objects()), **options)

    def forget(self):
        """Forget what was read, as if another probe were to read the rank."""
        self.groups = Groups(Tables(id(self.names), id(self.ranks), id(self.world)))
        self.records = RankRecords(os.getpid())
