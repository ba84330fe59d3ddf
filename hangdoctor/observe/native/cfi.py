"""DWARF call frame information: where a function keeps its caller's registers at one instruction."""

import bisect
import struct
from typing import NamedTuple

from hangdoctor.observe.arch.processor import Unwinding
from hangdoctor.observe.memory.reader import Memory, Unreadable

# Version 1; the table is pairs of int32 relative to the header, which is what GNU ld, gold and lld write.
_USUAL_HEADER = b"\x01\x1b\x03\x3b"
_MOST_RECORD_BYTES = 1 << 16
# DWARF's DW_CFA opcodes. The first three are in the top two bits of a byte, whose other bits are an operand.
_ADVANCE, _OFFSET, _RESTORE = 1, 2, 3
_NOP, _ADVANCE_1, _ADVANCE_2, _ADVANCE_4, _OFFSET_EXTENDED, _RESTORE_EXTENDED = 0, 2, 3, 4, 5, 6
_UNDEFINED, _SAME_VALUE, _IN_REGISTER, _REMEMBER_STATE, _RESTORE_STATE = 7, 8, 9, 10, 11
_BASE, _BASE_REGISTER, _BASE_OFFSET, _BASE_BY_EXPRESSION, _OFFSET_EXTENDED_SIGNED = 12, 13, 14, 15, 17
_BY_EXPRESSION, _ARGUMENTS_SIZE = (16, 22), 0x2E
# Arm's pointer authentication. Every return address is stripped, so it does not matter which are signed.
_SIGNS_RETURN_ADDRESS = (0x2C, 0x2D)


class FrameRule(NamedTuple):
    function_offset: int
    """The distance from the start of the function to the instruction."""
    function_size: int
    base_register: int | None
    """None where the base takes an expression, as in a frame with SVE vectors."""
    base_offset: int
    saved: dict[int, int]
    lost: frozenset[int]
    """Registers whose values in the caller are neither saved in the frame nor still in place."""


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
    if pc >= start + (size := own.take(4)):
        raise Unreadable(pc)
    augmentation = common.rest().partition(b"\0")[0]
    common.take(len(augmentation) + 1)
    unit, alignment = common.leb(), common.leb(signed=True)
    common.leb()
    if augmentation.startswith(b"z"):
        common.skip_block()
        own.skip_block()
    return FrameRule(pc - start, size, *_run(_Cursor(common.rest() + own.rest()), unit, alignment, pc - start, cpu))


def _run(
    code: _Cursor, unit: int, alignment: int, target: int, cpu: Unwinding
) -> tuple[int | None, int, dict[int, int], frozenset[int]]:
    """Run the frame's instructions up to the offset `target`, and return the last four fields of a FrameRule."""
    register: int | None = cpu.stack_pointer
    location, offset = 0, cpu.entry_offset
    places: dict[int, int | None] = {}
    remembered = []
    while code.position < len(code.data) and location <= target:
        opcode = code.take(1)
        if opcode >> 6 == _ADVANCE:
            location += (opcode & 0x3F) * unit
        elif opcode in (_ADVANCE_1, _ADVANCE_2, _ADVANCE_4):
            location += code.take(1 << opcode - _ADVANCE_1) * unit
        elif opcode == _REMEMBER_STATE:
            remembered.append((register, offset, dict(places)))
        elif opcode == _RESTORE_STATE and remembered:
            register, offset, places = remembered.pop()
        elif opcode == _BASE:
            register, offset = code.leb(), code.leb()
        elif opcode == _BASE_REGISTER:
            register = code.leb()
        elif opcode == _BASE_OFFSET:
            offset = code.leb()
        elif opcode == _BASE_BY_EXPRESSION:
            register = None
            code.skip_block()
        else:
            _update_places(places, opcode, code, alignment)
    saved = {number: place for number, place in places.items() if place is not None}
    return register, offset, saved, frozenset(places.keys() - saved.keys())


def _update_places(places: dict[int, int | None], opcode: int, code: _Cursor, alignment: int) -> None:
    """Run an instruction that says where a register is saved, or that changes nothing. A lost register gets None."""
    if opcode >> 6 == _OFFSET:
        places[opcode & 0x3F] = code.leb() * alignment
    elif opcode >> 6 == _RESTORE:
        places.pop(opcode & 0x3F, None)
    elif opcode in (_OFFSET_EXTENDED, _OFFSET_EXTENDED_SIGNED):
        number = code.leb()
        places[number] = code.leb(signed=opcode == _OFFSET_EXTENDED_SIGNED) * alignment
    elif opcode in (_RESTORE_EXTENDED, _SAME_VALUE):
        places.pop(code.leb(), None)
    elif opcode in (_UNDEFINED, _IN_REGISTER, *_BY_EXPRESSION):
        places[code.leb()] = None
        if opcode == _IN_REGISTER:
            code.leb()
        elif opcode in _BY_EXPRESSION:
            code.skip_block()
    elif opcode == _ARGUMENTS_SIZE:
        code.leb()
    elif opcode not in (_NOP, *_SIGNS_RETURN_ADDRESS):
        raise Unreadable(code.position)
