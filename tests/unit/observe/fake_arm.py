"""A process on aarch64 with one small library, laid out in byte arrays."""

import itertools
import struct

from hangdoctor.observe.arch import aarch64
from hangdoctor.observe.memory.reader import Maps, Memory, Unreadable
from hangdoctor.observe.native.unwind import Registers, Unwinder

CPU = aarch64.PROCESSOR.unwinding
BASE, STACK, SIZE = 0xFFFF_8000_0000, 0xFFFF_F000_0000, 0x10000
SIGNATURE = 0x5A << 48
NOP, BLR_X1 = 0xD503201F, 0xD63F0020
# Where each part is in the library. Its code is in a segment of its own, one page of 64 KiB further on.
_DYNAMIC, _HASH, _SYMBOLS, _NAMES, _TABLE, _RECORDS, _SLOTS, _CODE = (0x400 * part for part in range(1, 9))
_FUNCTION_BYTES = 64
_PREPARES = 3
"""So many instructions come before a function's body."""
_inodes = itertools.count(1 << 20)


def header(machine=183, word_bytes=8, order="<", segments=0):
    start = b"\x7fELF" + bytes([word_bytes // 4, 1 + (order == ">")]) + bytes(10)
    return start + struct.pack(f"{order}2H12xQ16xH6x", 3, machine, 64, segments)


def frame(size, pair_at=0, signs=False, grows=False):
    """Return the rules of a frame with x29 and x30 at `pair_at`, which hold from the third instruction on."""
    below = (size - pair_at) // 8
    rules = (b"\x41\x2d" if signs else b"\x41") + bytes([0x41, 0x0E, size, 0x80 | 29, below, 0x80 | 30, below - 1])
    # d8, whose number needs the long form.
    return rules + b"\x05\x48\x01" + (bytes([0x41, 0x0C, 29, size - pair_at]) if grows else b"")


class Bytes(Memory):
    def __init__(self, regions):
        super().__init__(0)
        self._regions = regions

    def read_fresh(self, address, size):
        for start, data in self._regions.items():
            if start <= address <= start + len(data) - size:
                return bytes(data[address - start : address - start + size])
        raise Unreadable(address)


class Process:
    def __init__(self, linked_for=0, **functions):
        """Each function is its frame's rules, and then lines of `bl NAME`, `b NAME`, `blr` or `stub NAME`."""
        self._file, self.stack = bytearray(SIZE), bytearray(SIZE)
        self.starts = {name: BASE + SIZE + _CODE + _FUNCTION_BYTES * index for index, name in enumerate(functions)}
        linked = {name: start - BASE + linked_for for name, start in self.starts.items()}
        segments = [
            (1, 4, 0, linked_for, _CODE),
            (1, 5, _CODE, linked_for + SIZE + _CODE, 0x1000),
            (2, 4, _DYNAMIC, linked_for + _DYNAMIC, 64),
            (0x6474E550, 4, _TABLE, linked_for + _TABLE, 0x400),
        ]
        rows = (struct.pack("<IIQQ8xQQ8x", *segment, segment[-1]) for segment in segments)
        self._put(0, header(segments=len(segments)), *rows)
        self._put(_DYNAMIC, struct.pack("<6Q", 5, BASE + _NAMES, 6, BASE + _SYMBOLS, 0x6FFFFEF5, BASE + _HASH))
        self._put(_HASH, struct.pack("<5I", 1, 1, 0, 0, 1), bytes(4 * len(functions) - 4), b"\1")
        self._put(_TABLE, b"\x01\x1b\x03\x3b", struct.pack("<4xI", len(functions)))
        # An instruction counts 4 bytes and a slot -8; the return address is in x30, and the base is sp.
        self._put(_RECORDS, struct.pack("<2I", 16, 0), b"\x01zR\0\x04\x78\x1e\x01\x1b\x0c\x1f\0")
        for index, (name, (rules, *body)) in enumerate(functions.items()):
            self._put(_NAMES + 32 * index, name.encode())
            self._put(_SYMBOLS + 24 * (index + 1), struct.pack("<I2xHQ", 32 * index, 1, linked[name]))
            record = _RECORDS + 64 * (index + 1)
            self._put(_TABLE + 12 + 8 * index, struct.pack("<2i", self.starts[name] - BASE - _TABLE, record - _TABLE))
            self._put(record, struct.pack("<2I4xIx", 60, record + 4 - _RECORDS, _FUNCTION_BYTES), rules)
            self._assemble(self.starts[name], body, _SLOTS + 8 * index)
        inode = next(_inodes)
        # With such pages both segments map the start of the file.
        self._maps = Maps(
            f"{BASE:x}-{BASE + SIZE:x} r--p 00000000 00:01 {inode} /lib/libsmall.so\n"
            f"{BASE + SIZE:x}-{BASE + 2 * SIZE:x} r-xp 00000000 00:01 {inode} /lib/libsmall.so\n"
        )

    def _put(self, offset, *parts):
        data = b"".join(parts)
        self._file[offset : offset + len(data)] = data

    def _assemble(self, start, body, slot):
        words = [NOP] * _PREPARES
        for kind, _, name in (line.partition(" ") for line in body):
            if kind == "stub":
                self._put(slot, struct.pack("<Q", self.starts[name]))
                pages = (BASE + slot >> 12) - (start >> 12) & 0x1FFFFF
                words = [0x90000010 | pages % 4 << 29 | pages >> 2 << 5, 0xF9400211 | slot % 4096 // 8 << 10]
            elif kind == "blr":
                words.append(BLR_X1)
            else:
                distance = (self.starts[name] - start) // 4 - len(words)
                words.append({"b": 0x14000000, "bl": 0x94000000}[kind] | distance & 0x3FFFFFF)
        self._put(start - BASE - SIZE, struct.pack(f"<{len(words)}I", *words))

    def after(self, name, line=0):
        """Return the address that follows that line of the function's body."""
        return self.starts[name] + 4 * (_PREPARES + line + 1)

    def push(self, offset, pointer, return_address):
        """Store a pair of x29 and x30. `pointer` is the offset of the caller's pair."""
        struct.pack_into("<2Q", self.stack, offset, STACK + pointer, return_address)

    def unwind(self, name, sp=0, **registers):
        memory = Bytes({BASE: self._file, BASE + SIZE: self._file, STACK: self.stack})
        start = Registers(STACK + sp, self.after(name), **registers)
        return [unwound.function for unwound in Unwinder(self._maps, CPU).unwind(memory, start)]
