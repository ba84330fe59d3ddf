"""The line that a frame is on, where py-spy gives none. The formats are those of CPython's notes in Objects/."""

import functools
import struct
from collections.abc import Iterator

from hangdoctor.observe.cpython.interpreter import PythonFrame, instruction_of, table_of
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Unreadable

_Spans = Iterator[tuple[int, int]]
"""A span is a number of instructions, and by how much the line changes at their start."""


def _pairs(table: bytes) -> list[tuple[int, int]]:
    return list(struct.iter_unpack("Bb", table[: len(table) // 2 * 2]))


def _spans_before_3_10(table: bytes) -> _Spans:
    """Yield the spans of co_lnotab, in which a change comes after its span."""
    pending = 0
    for length, change in _pairs(table):
        yield length // 2, pending
        pending = change
    yield 1 << 30, pending


def _spans_of_3_10(table: bytes) -> _Spans:
    return ((length // 2, 0 if change == -128 else change) for length, change in _pairs(table))


def _signed_varint(data: bytes) -> int:
    value = 0
    for place, byte in enumerate(data):
        value |= (byte & 0x3F) << 6 * place
        if not byte & 0x40:
            break
    return -(value >> 1) if value & 1 else value >> 1


def _spans_since_3_11(table: bytes) -> _Spans:
    """Yield the spans of a location table. An entry's first byte has the top bit set, then its kind and length."""
    for offset, first in enumerate(table):
        if first & 0x80:
            kind, length = first >> 3 & 15, (first & 7) + 1
            if kind in (13, 14):
                yield length, _signed_varint(table[offset + 1 : offset + 6])
            else:
                yield length, kind - 10 if kind in (11, 12) else 0


def line_at(objects: Objects, code: int, instruction: int) -> int | None:
    # A frame that has not begun is at -1. Below that, its code and its place were read at different instants.
    if instruction < -1:
        return None
    first = objects.int_field(code, "code_first_line")
    return _line(objects.minor, table_of(objects, code, "code_lines"), first, instruction)


# A job's processes and threads are mostly on the same few lines.
@functools.lru_cache(maxsize=256)
def _line(minor: int, table: bytes, line: int, instruction: int) -> int | None:
    spans = {8: _spans_before_3_10, 9: _spans_before_3_10, 10: _spans_of_3_10}.get(minor, _spans_since_3_11)
    for length, change in spans(table):
        line, instruction = line + change, instruction - length
        if instruction < 0:
            return line if line > 0 else None
    return None


def line_of(objects: Objects, frame: PythonFrame) -> int | None:
    try:
        return line_at(objects, frame.code, instruction_of(objects, frame))
    except Unreadable:
        return None
