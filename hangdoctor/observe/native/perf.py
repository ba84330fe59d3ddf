"""The registers of a thread that is running, from one perf event sample. /proc has none for it."""

import ctypes
import mmap
import os
import select
import struct

from hangdoctor.observe.arch.processor import Unwinding
from hangdoctor.observe.memory.reader import PAGE
from hangdoctor.observe.native.unwind import Registers
from hangdoctor.system.libc import LIBC, last_error

_SOFTWARE, _CPU_CLOCK = 1, 0
_USER_REGISTERS, _USER_STACK = 1 << 12, 1 << 13
_USER_ONLY = 1 << 5 | 1 << 6
_RECORD_SAMPLE = 9
_PERIOD_NS = 250_000
_STACK_BYTES = 16384
_WAIT_MS = 40


def sample_registers(tid: int, cpu: Unwinding) -> Registers | None:
    """None if the thread did not run in user space in time. Raises OSError where perf events are denied."""
    attributes = struct.pack(
        "<IIQQQQQI28xQI36x",
        _SOFTWARE,
        128,
        _CPU_CLOCK,
        _PERIOD_NS,
        _USER_REGISTERS | _USER_STACK,
        0,
        _USER_ONLY,
        1,
        cpu.perf_registers,
        _STACK_BYTES,
    )
    arguments = map(ctypes.c_long, (tid, -1, -1, 0))
    event = LIBC.syscall(ctypes.c_long(cpu.perf_event_open), ctypes.create_string_buffer(attributes), *arguments)
    if event < 0:
        raise last_error()
    try:
        with mmap.mmap(event, 9 * PAGE) as ring:
            poller = select.poll()
            poller.register(event, select.POLLIN)
            if not poller.poll(_WAIT_MS):
                return None
            kind, has_registers, bp, sp, pc, size = struct.unpack_from("<I4x5Q", ring, PAGE)
            if kind != _RECORD_SAMPLE or not has_registers or size != _STACK_BYTES:
                return None
            (copied,) = struct.unpack_from("<Q", ring, PAGE + 48 + size)
            return Registers(sp, pc, bp, ring[PAGE + 48 : PAGE + 48 + copied])
    finally:
        os.close(event)
