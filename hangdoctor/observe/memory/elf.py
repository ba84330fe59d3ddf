"""Exported symbols and unwind tables of a loaded ELF module, read from memory so that no file is opened."""

import contextlib
import ctypes
import functools
import os
import struct
from typing import NamedTuple

from hangdoctor.observe.memory.reader import Mapping, Memory, Unreadable, find_all
from hangdoctor.system.libc import LIBC

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_EH_FRAME = 1, 2, 0x6474E550
_EXECUTABLE, _WRITABLE = 1, 2
_DT_STRTAB, _DT_SYMTAB, _DT_FINI, _DT_GNU_HASH = 5, 6, 13, 0x6FFFFEF5
_SYMBOL_SIZE = 24
_MOST_CHAIN = 4096

# Ranks load the same libraries, so tables are shared between processes, by device and inode. Each has the columns
# of addresses and of names, at four bytes a row: no library is so large as to need more.
_symbol_tables: dict[tuple[str, int], tuple[bytes, bytes]] = {}


class Machine(NamedTuple):
    """What a file was built for."""

    number: int
    bits: int = 64
    is_little_endian: bool = True


class Segment(NamedTuple):
    kind: int
    flags: int
    start: int
    in_file: int
    size: int

    @property
    def is_code(self) -> bool:
        return self.kind == _PT_LOAD and bool(self.flags & _EXECUTABLE)

    @property
    def is_data(self) -> bool:
        return self.kind == _PT_LOAD and bool(self.flags & _WRITABLE)


def machine_of(memory: Memory, base: Mapping) -> Machine:
    header = memory.read(base.start, 20)
    if header[:4] != b"\x7fELF":
        raise Unreadable(base.start)
    is_little = header[5] == 1
    return Machine(int.from_bytes(header[18:], "little" if is_little else "big"), 32 * header[4], is_little)


def segments_of(memory: Memory, base: Mapping) -> tuple[int, list[Segment]]:
    """Return how far the file was moved from the addresses that it was linked for, and its loaded segments.

    A library need not be linked for address 0: those of torch 2.9 for aarch64 begin at 0x400000.
    """
    table, count = struct.unpack_from("<Q16xH", memory.read(base.start, 64), 32)
    rows = list(struct.iter_unpack("<IIQQ8xQQ8x", memory.read(base.start + table, 56 * min(count, 64))))
    bias = base.start - next((start - offset for kind, _, offset, start, *_ in rows if kind == _PT_LOAD), 0)
    return bias, [Segment(kind, flags, start + bias, *sizes) for kind, flags, _, start, *sizes in rows]


class Module:
    def __init__(self, memory: Memory, base: Mapping) -> None:
        self.machine = machine_of(memory, base)
        if self.machine != Machine(self.machine.number):
            raise Unreadable(base.start)
        self.key = (base.device, base.inode)
        self.name = os.path.basename(base.path.removesuffix(" (deleted)"))
        self.bias, self._segments = segments_of(memory, base)
        segments = {segment.kind: segment.start for segment in self._segments}
        self.unwind_table = segments.get(_PT_GNU_EH_FRAME)
        self._dynamic: dict[int, int] = {}
        entries = memory.read_some(segments.get(_PT_DYNAMIC, 0), 16 * 256)
        for tag, value in struct.iter_unpack("<QQ", entries[: len(entries) // 16 * 16]):
            if tag == 0:
                break
            # glibc relocates these in place; musl does not.
            self._dynamic[tag] = value if value >= self.bias else value + self.bias

    @property
    def end_of_code(self) -> int | None:
        """Return where its last function is. GNU ld puts the constants right after that."""
        return self._dynamic.get(_DT_FINI)

    def has_code_in(self, mapping: Mapping) -> bool:
        code = (segment for segment in self._segments if segment.is_code)
        return any(segment.start < mapping.end and mapping.start < segment.start + segment.size for segment in code)

    def _tables(self, memory: Memory) -> tuple[int, int, int, int]:
        """Return the GNU hash table's number of buckets, its first symbol, and where its buckets and chains start."""
        if not {_DT_GNU_HASH, _DT_SYMTAB, _DT_STRTAB} <= self._dynamic.keys():
            raise Unreadable(self.bias)
        table = self._dynamic[_DT_GNU_HASH]
        count, first, bloom_words = struct.unpack("<3I", memory.read(table, 12))
        if count == 0:
            raise Unreadable(table)
        buckets = table + 16 + 8 * bloom_words
        return count, first, buckets, buckets + 4 * count

    def symbol(self, memory: Memory, name: str) -> tuple[int, int] | None:
        """Return the address and size of an exported symbol."""
        count, first, buckets, chains = self._tables(memory)
        hashed = functools.reduce(lambda total, byte: (total * 33 + byte) & 0xFFFFFFFF, name.encode(), 5381)
        start = memory.integer(buckets + 4 * (hashed % count))
        for index in range(start, start + _MOST_CHAIN if start > 0 else 0):
            entry = memory.read(self._dynamic[_DT_SYMTAB] + _SYMBOL_SIZE * index, _SYMBOL_SIZE)
            name_at, section, value, size = struct.unpack("<I2xHQQ", entry)
            if section and memory.text(self._dynamic[_DT_STRTAB] + name_at, len(name) + 1) == name:
                return value + self.bias, size
            if memory.integer(chains + 4 * (index - first)) & 1:
                break
        return None

    def name_at(self, memory: Memory, address: int) -> str | None:
        """Return the exported function that starts exactly there. The nearest symbol would often be the wrong one."""
        if self.key not in _symbol_tables:
            count, first, buckets, chains = self._tables(memory)
            last = max(memoryview(memory.read(buckets, 4 * count)).cast("I"))
            for _ in range(_MOST_CHAIN):
                if last < first or memory.integer(chains + 4 * (last - first)) & 1:
                    break
                last += 1
            rows = memoryview(memory.read(self._dynamic[_DT_SYMTAB], _SYMBOL_SIZE * (last + 1))).cast("I")
            _symbol_tables[self.key] = rows[2 :: _SYMBOL_SIZE // 4].tobytes(), rows[:: _SYMBOL_SIZE // 4].tobytes()
        addresses, names = _symbol_tables[self.key]
        for offset in find_all(addresses, struct.pack("<I", address - self.bias & 0xFFFFFFFF)):
            if offset % 4 == 0:
                name_at = int.from_bytes(names[offset : offset + 4], "little")
                name = memory.text(self._dynamic[_DT_STRTAB] + name_at, 1024)
                return _demangle(name) if name.startswith("_Z") else name
        return None


def _demangle(name: str) -> str:
    with contextlib.suppress(OSError):  # there may be no libstdc++
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
        demangle.restype = ctypes.c_void_p
        if result := demangle(name.encode(), None, None, None):
            text = ctypes.string_at(result).decode(errors="backslashreplace")
            LIBC.free(ctypes.c_void_p(result))
            return text.replace("(anonymous namespace)::", "").partition("(")[0][:200]
    return name
