"""Without perf events, only a stack slot that is seen to change shows where a thread spins."""

import itertools
import struct

import pytest

from hangdoctor.observe.arch import aarch64
from hangdoctor.observe.arch.x86_64 import PROCESSOR
from hangdoctor.observe.memory.reader import Mapping
from hangdoctor.observe.native import spins

STACK = Mapping(0x70000, 0x71000, "rw-p", 0, "00:00", 0, "[stack]")
LIBRARY = Mapping(0x10000, 0x20000, "r-xp", 0, "08:01", 7, "/lib/libmpi.so.40")
ONE_CALL, OTHER_CALL, NO_CALL, ELSEWHERE = 0x10100, 0x10200, 0x10301, 0x30000
OUTER, INNER = 0xE00, 0x400


class Spinner:
    """Each read of its stack gives the next of these slots' values."""

    def __init__(self, *copies):
        self._copies = itertools.cycle(copies)

    def read_fresh(self, address, size):
        stack = bytearray(size)
        for slot, value in next(self._copies).items():
            struct.pack_into("<Q", stack, slot, value)
        return bytes(stack)

    def read(self, address, size):
        return bytes(size) if address + size == NO_CALL else b"\0\0\xe8\0\0\0\0"


def registers(*copies):
    return spins.spinning_registers(Spinner(*copies), STACK, [LIBRARY], PROCESSOR.unwinding)


def test_it_unwinds_from_the_outermost_slot_that_changes():
    spin = registers({OUTER: ONE_CALL, INNER: OTHER_CALL}, {OUTER: OTHER_CALL, INNER: ONE_CALL})
    assert (spin.sp, spin.pc) == (STACK.start + OUTER + 8, OTHER_CALL - 1)


def test_on_aarch64_the_frame_pointer_lies_below_a_signed_slot():
    spinner = Spinner(*({OUTER: call | 0x5A << 48, OUTER - 8: STACK.end - 32} for call in (ONE_CALL, OTHER_CALL)))
    spinner.read = lambda address, size: b"\0\0\0\x94"
    spin = spins.spinning_registers(spinner, STACK, [LIBRARY], aarch64.PROCESSOR.unwinding)
    assert (spin.pc, spin.bp, spin.is_sp_exact) == (OTHER_CALL - 1, STACK.end - 32, False)


@pytest.mark.parametrize(
    "values",
    [(ONE_CALL, ONE_CALL), (ONE_CALL, ELSEWHERE), (ONE_CALL, NO_CALL)],
    ids=["left by an earlier call", "overwritten by other code", "a pointer to a function"],
)
def test_what_shows_no_spin(values):
    assert registers(*({OUTER: value} for value in values)) is None
