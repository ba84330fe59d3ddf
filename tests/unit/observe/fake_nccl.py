"""NCCL's structures, laid out in this process's own memory, so that they can be read and spoilt without a job."""

import ctypes
import mmap
import os
import socket
import struct

from msgspec.structs import replace

from hangdoctor.model import Communicator, LaunchedCall, Transfer
from hangdoctor.observe.collectives.nccl import identity
from hangdoctor.observe.collectives.nccl.layout import MAGIC
from hangdoctor.observe.collectives.nccl.reader import LibraryReader, Places
from hangdoctor.observe.memory.reader import Maps, Memory

_LIBRARY_BYTES, _STATIC_AT, _HEAP_BYTES = 8192, 4096, 4 << 20
_STACK_BYTES = 4096
_UNSET = 1 << 31
_OPERATION_TAIL = 256

RECEIVE = Transfer("recv", 0, 3, "AllReduce", 40, 8, 320, 2, 2, "network")
SEND = Transfer("send", 2, 3, "AllReduce", 40, 8, 320, 4, 2, "network")
CALLS = (LaunchedCall("AllGather", 4096, "int8"), LaunchedCall("AllReduce", 5000, "bfloat16"))


class Process:
    """A libnccl, a heap and one thread's stack. `fields` has the address and size of all that is written."""

    def __init__(self, layout, release=None):
        self.layout, self.fields = layout, []
        self._bytes = mmap.mmap(-1, _LIBRARY_BYTES + _STACK_BYTES + _HEAP_BYTES, mmap.MAP_PRIVATE)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self._bytes))
        stack = self.start + _LIBRARY_BYTES
        heap = self._free = stack + _STACK_BYTES
        self.maps = Maps(
            f"{self.start:x}-{stack:x} rw-p 00000000 00:01 7 /lib/libnccl.so.2\n"
            f"{stack:x}-{heap:x} rw-p 00000000 00:00 0 [stack]\n"
            f"{heap:x}-{heap + _HEAP_BYTES:x} rw-p 00000000 00:00 0 [heap]\n"
        )
        self.stack = self.maps.at(stack)
        self.write(self.start, struct.pack("<4sBB12xH12xQ16xH", b"\x7fELF", 2, 1, 62, 64, 1))
        self.write(self.start + 64, struct.pack("<IIQQ8xQQ8x", 1, 6, 0, 0, _STATIC_AT, _LIBRARY_BYTES))
        self.write(self.start + 512, f"NCCL version {release or layout.releases[0]}+cuda12.9\0".encode())
        self._list, self._listed = self.new(256), 0
        self.fields.clear()
        self.write(self.start + _STATIC_AT + 64, self._list)

    def new(self, size):
        address = self._free
        self._free += size + 31 & ~15
        return address

    def write(self, address, *values):
        for value in values:
            data = value if isinstance(value, bytes) else struct.pack("<Q", value)
            self._bytes[address - self.start : address - self.start + len(data)] = data
            self.fields.append((address, len(data)))
            address += len(data)

    def peek(self, address, size):
        return self._bytes[address - self.start : address - self.start + size]

    def word(self, address):
        return int.from_bytes(self.peek(address, 8), "little")

    def _begin(self, name, rank, size, capabilities):
        address = self.new(self.layout.size)
        self.write(address, MAGIC)
        self.write(address + self.layout.size - 8, MAGIC)
        who = identity.FORMAT.pack(name, rank, size, 1, 5, 80, *capabilities, 0, 0x1A000, 800)
        self.write(address + self.layout.rank - 8, who[:48])
        self.write(address + self.layout.rank - 8 + len(who) - 4, who[-4:])
        return address

    def add_forming(self):
        self.write(self.stack.end - 64, self._begin(0xF0, 0, 4, (0, 0)))
        return Communicator(f"{0xF0:016x}", 0, 4, 1, 5, forming=True)

    def add(self, name=0xAB, size=3, is_listed=True):
        """Return what should be read of the new communicator, whose addresses are in `self.communicator` and so on."""
        layout = self.layout
        self.communicator = self._begin(name, 1, size, (80, 80))
        if is_listed:
            self.write(self._list + 8 * self._listed, self.communicator)
            self._listed += 2  # as if the next had been destroyed
        self._add_proxy(size)
        self._add_transfers()
        if layout.launches:
            self.write(self.communicator + layout.launches - 120, _UNSET)
            self.write(self.communicator + layout.launches, 0, 0, 11, 0, 30, self._list, self._list)
        if layout.plans:
            self._add_plans()
        transfers = (RECEIVE, SEND)
        if not layout.transfers.collectives_have_peer:
            transfers = tuple(replace(one, peer=None) for one in transfers)
        launches = {"AllGather": 11, "AllReduce": 30} if layout.launches else None
        calls = CALLS if layout.plans else None
        return Communicator(f"{name:016x}", 1, size, 1, 5, False, launches, None, 41, 0, False, transfers, calls)

    def _add_proxy(self, size):
        proxy = self.layout.proxy
        self.shared, self.state, self.flag, table = self.new(2048), self.new(2048), self.new(4), self.new(28 * size)
        self.write(self.communicator + proxy.shared, self.shared)
        self.write(self.communicator + proxy.state, self.state)
        self.write(self.communicator + proxy.abort_flag - 8, 0, self.flag)
        self.write(self.flag, bytes(4))
        self.write(self.shared, 1, self.communicator)
        self.write(self.shared + proxy.total, 41, size, self.state)
        self.write(self.state + 88, self.flag)
        self.write(self.state + proxy.addresses - 8, 0, table)
        for rank in range(size):
            host = bytes([10, 0, rank // 512, rank // 2 % 256])
            self.write(table + 28 * rank, struct.pack("<HH4s", socket.AF_INET, 4242, host))

    def _add_transfers(self):
        layout = self.layout.transfers
        link, self.operations = self.state + layout.active, []
        for transfer in (RECEIVE, SEND):
            sends = transfer.direction == "send"
            operation, connection = self.new(layout.progress + _OPERATION_TAIL), self.new(64)
            self.write(link, operation)
            self.write(connection, struct.pack("<II8xI", sends, 2, 1))
            self.write(operation, connection)
            self.write(operation + layout.channel, struct.pack("<II", transfer.channel, transfer.steps))
            self.write(operation + layout.peer, struct.pack("<I", transfer.peer))
            # A send's `received` is left over from the operation's last user.
            received = 99 if sends else transfer.moved
            self.write(
                operation + layout.first_step, transfer.first_step, 6, received, 0, transfer.moved, transfer.done
            )
            self.write(operation + layout.progress + 8, struct.pack("<I", 1))
            self.write(operation + layout.number, 2 * transfer.number)
            self.write(operation + layout.number + 59, b"\4")
            self.write(operation + layout.number + 64, struct.pack("<I", 2))
            link = operation + layout.next
            self.operations.append(operation)
        self.write(link, 0)

    def _add_plans(self):
        link = queue = self.communicator + self.layout.plans.queue
        self.plans = []
        for kind, call, dtype in zip((2, 4), CALLS, (0, 9), strict=True):
            plan, task = self.new(512), self.new(256)
            self.write(link, plan)
            self.write(plan + 16, self.communicator)
            self.write(plan + self.layout.plans.tasks, task, task)
            self.write(task, 0, struct.pack("<I", kind))
            self.write(task + 32, call.elements)
            self.write(task + 44, struct.pack("<I", dtype))
            self.plans.append(link := plan)
        self.write(queue + 8, link)

    def reader(self, learnt=None):
        return LibraryReader(Memory(os.getpid()), self.maps, self.maps.at(self.start), learnt)

    def read(self, reader=None, has_ras=True, uses_cuda=True):
        places = Places(lambda: [self.stack], has_ras, uses_cuda)
        return (reader or self.reader()).read(Memory(os.getpid()), self.maps, places)

    def communicators(self, reader=None, **places):
        return [reading.communicator for reading in self.read(reader, **places)]
