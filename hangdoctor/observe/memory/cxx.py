"""C++ objects in another process: libstdc++'s containers, and the Itanium ABI's class names. Every read is bounded."""

import contextlib
import struct
from collections.abc import Iterator

from hangdoctor.observe.memory.reader import Memory, Unreadable

NEW_STRING = 32
STRING_SIZES = NEW_STRING, 8
"""The size of a std::string in the C++11 ABI, and in the one before it, which torch's wheels used up to 2.6."""
MAP_SIZE = 48
ADDRESS_LIMIT = 1 << 48
"""aarch64 uses all 48 bits, and x86-64 the lower half."""

_MOST_CHARACTERS = 4096
_MOST_NODES = 1 << 14
_MOST_HASHED = 32
_MOST_BASES = 6
_LOAD_FACTOR = struct.pack("<f", 1.0)


def is_pointer(word: int) -> bool:
    return 1 << 16 < word < ADDRESS_LIMIT and word % 8 == 0


def string(memory: Memory, address: int, size: int) -> str:
    """Return a UTF-8 std::string. The new ABI keeps the length after the pointer; the old, 24 bytes before the text."""
    start = memory.word(address)
    length = memory.word(address + 8 if size == NEW_STRING else start - 24)
    if length > _MOST_CHARACTERS:
        raise Unreadable(address)
    data = memory.read(start, length + 1)
    if data.find(0) != length:
        raise Unreadable(address)
    try:
        return data[:-1].decode()
    except UnicodeError:
        raise Unreadable(address) from None


def vector(memory: Memory, address: int, width: int, most: int) -> bytes:
    begin, end = memory.words(address, 2)
    if not 0 <= end - begin <= most * width or (end - begin) % width:
        raise Unreadable(address)
    return memory.read(begin, end - begin) if end > begin else b""


def is_map(memory: Memory, address: int) -> bool:
    """Return whether a std::map is there: its root points back to its header, or an empty map's header to itself."""
    header = address + 8
    try:
        root, first, last, count = memory.words(header + 8, 4)
        return memory.word(root + 8) == header if count else (root, first, last) == (0, header, header)
    except Unreadable:
        return False


def map_items(memory: Memory, address: int) -> Iterator[int]:
    """Yield the address of each key of a std::map. The key's value follows it."""
    pending = [memory.word(address + 16)]
    for _ in range(2 * _MOST_NODES):
        if not pending:
            return
        if node := pending.pop():
            yield node + 32
            pending += memory.words(node + 16, 2)
    raise Unreadable(address)


def hash_maps(data: bytes) -> Iterator[int]:
    """Yield the offsets in `data` of what may be small std::unordered_maps, known by their default load factor."""
    # A search for one byte is many times as fast as a search for four.
    last_byte = data.find(_LOAD_FACTOR[-1], 35)
    while last_byte >= 0:
        if last_byte % 8 == 3 and data[last_byte - 3 : last_byte + 1] == _LOAD_FACTOR:
            node, count = struct.unpack_from("<2Q", data, last_byte - 19)
            if is_pointer(node) and 0 < count <= _MOST_HASHED:
                yield last_byte - 35
        last_byte = data.find(_LOAD_FACTOR[-1], last_byte + 1)


def hash_map_items(memory: Memory, address: int) -> list[int]:
    """Return the address of each key of a small std::unordered_map. The key's value follows it."""
    node, count = memory.words(address + 16, 2)
    keys = []
    for _ in range(min(count, _MOST_HASHED)):
        keys.append(node + 8)
        node = memory.word(node)
    if node:
        raise Unreadable(address)
    return keys


class Classes:
    """The run-time types of one process's objects."""

    def __init__(self) -> None:
        self._by_vtable: dict[int, list[str]] = {}

    def of(self, memory: Memory, address: int) -> list[str]:
        """Return the mangled names of an object's class, its base, and so on, or none if it has no vtable."""
        try:
            vtable = memory.word(address)
        except Unreadable:
            return []
        if vtable not in self._by_vtable:
            self._by_vtable[vtable] = _lineage(memory, vtable)
        return self._by_vtable[vtable]


def _lineage(memory: Memory, vtable: int) -> list[str]:
    names: list[str] = []
    with contextlib.suppress(Unreadable):
        kind = memory.word(vtable - 8)
        while is_pointer(kind) and len(names) < _MOST_BASES:
            _, name, base, first_of_several = memory.words(kind, 4)
            names.append(memory.text(name, 128))
            # With several bases, flags and their number come first.
            kind = first_of_several if 0 < base >> 32 < 8 else base
    return names
