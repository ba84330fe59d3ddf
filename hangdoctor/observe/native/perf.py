"""The registers of a thread that is running, from one perf event sample. /proc has none for it."""

import ctypes
import mmap
import os
import select
import struct

from hangdoctor.observe.arch.processor import Unwinding
from hangdoctor.observe.native.unwind import Registers
from hangdoctor.system.libc import LIBC, last_error

_SOFTWARE, _CPU_CLOCK = 1, 0
_USER_REGISTERS, _USER_STACK = 1 << 12, 1 << 13
_USER_ONLY = 1 << 5 | 1 << 6
_RECORD_SAMPLE, _ABI_64 = 9, 2
_ATTRIBUTES_BYTES = 128
_PERIOD_NS = 250_000
_STACK_BYTES = 16384
_WAIT_MS = 40


def sample_registers(tid: int, cpu: Unwinding) -> Registers | None:
    """Return the registers, or None if the thread does not run in user space in time. Raise OSError if denied."""
    # struct perf_event_attr, in two parts: the event, and then what each sample holds and after how many we wake.
    attributes = struct.pack("<IIQQ", _SOFTWARE, _ATTRIBUTES_BYTES, _CPU_CLOCK, _PERIOD_NS)
    registers = sum(1 << number for number in cpu.perf_registers.values())
    attributes += struct.pack("<Q8xQI28xQI36x", _USER_REGISTERS | _USER_STACK, _USER_ONLY, 1, registers, _STACK_BYTES)
    arguments = map(ctypes.c_long, (tid, -1, -1, 0))
    event = LIBC.syscall(ctypes.c_long(cpu.perf_event_open), ctypes.create_string_buffer(attributes), *arguments)
    if event < 0:
        raise last_error()
    try:
        # The kernel's own pages count here, and GH200's are of 64 KiB: one for the header, then a power of two.
        with mmap.mmap(event, mmap.PAGESIZE + max(2 * _STACK_BYTES, mmap.PAGESIZE)) as ring:
            poller = select.poll()
            poller.register(event, select.POLLIN)
            return parse_sample(ring[mmap.PAGESIZE :], cpu) if poller.poll(_WAIT_MS) else None
    finally:
        os.close(event)


def parse_sample(record: bytes, cpu: Unwinding) -> Registers | None:
    names = sorted(cpu.perf_registers, key=cpu.perf_registers.__getitem__)
    head = struct.Struct(f"<I4x{len(names) + 2}Q")
    kind, abi, *values, size = head.unpack_from(record)
    if kind != _RECORD_SAMPLE or abi != _ABI_64 or size != _STACK_BYTES:
        return None
    (copied,) = struct.unpack_from("<Q", record, head.size + size)
    return Registers(**dict(zip(names, values, strict=True)), stack=record[head.size : head.size + copied])
