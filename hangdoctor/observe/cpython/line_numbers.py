"""The line that a frame stands on, for where py-spy gives none. The formats are those of CPython's Objects/ notes."""

import functools
import struct
from collections.abc import Iterator

from hangdoctor.observe.cpython.interpreter import PythonFrame, instruction_of, table_of
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Unreadable

_Spans = Iterator[tuple[int, int]]
"""Each is a number of instructions, and by how much the line changes at their start."""


def _pairs(table: bytes) -> list[tuple[int, int]]:
    return list(struct.iter_unpack("Bb", table[: len(table) // 2 * 2]))


def _spans_before_3_10(table: bytes) -> _Spans:
    """The change comes after its span."""
    pending = 0
    for length, change in _pairs(table):
        yield length // 2, pending
        pending = change
    yield 1 << 30, pending


def _spans_of_3_10(table: bytes) -> _Spans:
    return ((length // 2, 0 if change == -128 else change) for length, change in _pairs(table))


def _spans_since_3_11(table: bytes) -> _Spans:
    for at, first in enumerate(table):
        if first & 0x80:
            kind, change = first >> 3 & 15, 0
            if kind in (13, 14):
                for place, byte in enumerate(table[at + 1 : at + 6]):
                    change |= (byte & 0x3F) << 6 * place
                    if not byte & 0x40:
                        break
                change = -(change >> 1) if change & 1 else change >> 1
            yield (first & 7) + 1, kind - 10 if kind in (11, 12) else change


def line_at(objects: Objects, code: int, instruction: int) -> int | None:
    # A frame that has not begun stands at -1. Below that, its code and its place were read at different instants.
    if instruction < -1:
        return None
    first = objects.memory.integer(code + objects.at["code_first_line"])
    return _line(objects.minor, table_of(objects, code, "code_lines"), first, instruction)


# A job's processes and threads mostly stand on the same few lines.
@functools.lru_cache(maxsize=256)
def _line(minor: int, table: bytes, line: int, instruction: int) -> int | None:
    spans = _spans_before_3_10 if minor < 10 else _spans_of_3_10 if minor == 10 else _spans_since_3_11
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
