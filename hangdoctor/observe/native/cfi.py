"""DWARF call frame information: where a function keeps its caller's registers at one instruction."""

import bisect
import struct
from typing import NamedTuple

from hangdoctor.observe.arch.processor import Unwinding
from hangdoctor.observe.memory.reader import Memory, Unreadable

# Version 1; the table is pairs of int32 relative to the header, which is what GNU ld, gold and lld write.
_USUAL_HEADER = b"\x01\x1b\x03\x3b"
_MOST_RECORD_BYTES = 1 << 16


class FrameRule(NamedTuple):
    function_offset: int
    """From the instruction back to the start of its function."""
    base_register: int
    base_offset: int
    saved: dict[int, int]


class _Cursor:
    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data, self.position = data, position

    def take(self, size: int) -> int:
        self.position += size
        return int.from_bytes(self.data[self.position - size : self.position], "little")

    def leb(self, signed: bool = False) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (1 << shift + 7) if signed and byte & 0x40 else value
        raise Unreadable(self.position)

    def skip_block(self) -> None:
        size = self.leb()
        self.position += size

    def rest(self) -> bytes:
        return self.data[self.position :]


def _record(memory: Memory, address: int) -> bytes:
    length = memory.integer(address)
    if not 8 <= length <= _MOST_RECORD_BYTES:
        raise Unreadable(address)
    return memory.read(address + 4, length)


def find_rule(memory: Memory, table: int, pc: int, cpu: Unwinding) -> FrameRule:
    if memory.read(table, 4) != _USUAL_HEADER:
        raise Unreadable(table)
    rows = range(table + 12, table + 12 + 8 * memory.integer(table + 8), 8)
    index = bisect.bisect_right(rows, pc - table, key=memory.integer) - 1
    if index < 0:
        raise Unreadable(pc)
    start, description = (table + offset for offset in struct.unpack("<ii", memory.read(rows[index], 8)))
    own = _Cursor(_record(memory, description))
    common = _Cursor(_record(memory, description + 4 - own.take(4)), 5)
    own.take(4)
    if pc >= start + own.take(4):
        raise Unreadable(pc)
    augmentation = common.rest().partition(b"\0")[0]
    common.take(len(augmentation) + 1)
    common.leb()
    alignment = common.leb(signed=True)
    common.leb()
    if augmentation.startswith(b"z"):
        common.skip_block()
        own.skip_block()
    return _run(_Cursor(common.rest() + own.rest()), alignment, pc - start, cpu)


def _run(code: _Cursor, alignment: int, target: int, cpu: Unwinding) -> FrameRule:
    location, register, offset = 0, cpu.stack_pointer, cpu.entry_offset
    saved: dict[int, int] = {}
    remembered = []
    while code.position < len(code.data) and location <= target:
        opcode = code.take(1)
        kind, low = opcode >> 6, opcode & 0x3F
        if kind == 1:
            location += low
        elif kind == 2:
            saved[low] = code.leb() * alignment
        elif kind == 3:
            saved.pop(low, None)
        elif opcode in (2, 3, 4):
            location += code.take(1 << opcode - 2)
        elif opcode in (6, 7, 8):
            saved.pop(code.leb(), None)
        elif opcode == 10:
            remembered.append((register, offset, dict(saved)))
        elif opcode == 11 and remembered:
            register, offset, saved = remembered.pop()
        elif opcode == 12:
            register, offset = code.leb(), code.leb()
        elif opcode == 13:
            register = code.leb()
        elif opcode == 14:
            offset = code.leb()
        elif opcode == 0x2E:
            code.leb()
        elif opcode != 0:
            raise Unreadable(target)
    return FrameRule(target, register, offset, saved)
