"""CPython objects in another process. Every length is bounded, since the memory may hold anything."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.observe.memory.reader import Memory, Unreadable

Layout = dict[str, int]

MOST_ITEMS = 1024
POINTER_BITS = ~3
"""From 3.14 a frame's references carry a tag in their lowest two bits."""
C_METHODS = ("builtin_function_or_method", "builtin_method")
_DEQUE_BLOCK = 64
_NUMBERS = ("int", "bool", "float")
_NUMPY_FORMS = {"numpy.int32": "<i", "numpy.int64": "<q", "numpy.float32": "<f", "numpy.float64": "<d"}
_INLINE_VALUES, _MANAGED_DICT, HEAP_TYPE = 1 << 2, 1 << 4, 1 << 9


class TypeInfo(NamedTuple):
    name: str
    flags: int
    dict_offset: int
    size: int


def _decoded(data: bytes, width: int) -> str:
    """Return a str's text. A path's bytes that are not UTF-8 are held as surrogates, and become \\xNN as in /proc."""
    if width == 1 and data.isascii():
        return data.decode()
    encoding = {2: "utf-16-le", 4: "utf-32-le"}.get(width, "latin-1")
    try:
        return data.decode(encoding, "surrogatepass").encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeError:
        return data.decode(encoding, "replace")


class Objects:
    def __init__(self, memory: Memory, layout: Layout) -> None:
        self.memory = memory
        self.layout = layout
        self.header = layout["header"]
        self.minor = layout["minor"]
        self.free_threaded = bool(layout["free_threaded"])
        self._type_at = layout["ob_type"]
        self._text_state_at = layout["text_state"]
        # From 3.14 a free-threaded build gives a str's `interned` a whole byte; the others give it two bits.
        self._interned_bits = 8 if self.free_threaded and self.minor >= 14 else 2
        self._types: dict[int, TypeInfo] = {}
        self._texts: dict[int, str] = {}

    def field(self, address: int, name: str) -> int:
        return self.memory.word(address + self.layout[name])

    def int_field(self, address: int, name: str, size: int = 4) -> int:
        return self.memory.integer(address + self.layout[name], size)

    def text_field(self, address: int, name: str) -> str:
        return self.text(self.field(address, name))

    def reference(self, slot: int) -> int:
        """Return the object in a frame's slot."""
        return self.memory.word(slot) & POINTER_BITS

    def type_of(self, address: int) -> TypeInfo:
        kind = self.memory.word(address + self._type_at)
        return self._types.get(kind) or self.type_at(kind)

    def type_at(self, kind: int) -> TypeInfo:
        if kind not in self._types:
            self._types[kind] = TypeInfo(
                self.memory.text(self.field(kind, "tp_name"), 64),
                self.field(kind, "tp_flags"),
                self.int_field(kind, "tp_dictoffset", 8),
                self.field(kind, "tp_basicsize"),
            )
        return self._types[kind]

    def type_name(self, address: int) -> str:
        """Return the name of an object's type, or "" for anything that is not an object."""
        try:
            kind = self.memory.word(address + self._type_at)
            return (self._types.get(kind) or self.type_at(kind)).name
        except Unreadable:
            return ""

    def type_names(self, addresses: list[int]) -> Iterator[str]:
        """Yield the `type_name` of each object, without reading the pages that the objects lie in."""
        for kind in memoryview(self.memory.gather(addresses, 8, self._type_at)).cast("Q"):
            try:
                yield self.type_at(kind).name
            except Unreadable:
                yield ""

    def length(self, address: int) -> int:
        """Return the length of a list, tuple, deque, bytes, dict or str."""
        return self.memory.integer(address + self.header, 8)

    def characters(self, address: int) -> tuple[int, int]:
        """Return where an exact str's characters begin, and the width of each."""
        state = self.memory.word(address + self._text_state_at) >> self._interned_bits
        return address + self.layout["ascii_header" if state & 16 else "compact_header"], state & 7

    def text(self, address: int) -> str:
        if (text := self._texts.get(address)) is None:
            if self.type_name(address) != "str":
                return ""
            start, width = self.characters(address)
            data = self.memory.read(start, min(self.memory.word(address + self.header), MOST_ITEMS) * width)
            text = self._texts[address] = _decoded(data, width)
        return text

    def number(self, address: int) -> int | float | None:
        kind = self.type_name(address)
        return self._number(kind, self.memory.read_some(address + self.header, 16)) if kind in _NUMBERS else None

    def numpy_number(self, address: int) -> int | float | None:
        if form := _NUMPY_FORMS.get(self.type_name(address)):
            value: int | float = struct.unpack_from(form, self.memory.read(address + self.header, 8))[0]
            return value if abs(value) < float("inf") else None
        return None

    def number_now(self, slot: int) -> int | float | None:
        """Return the number that a variable holds, bypassing the cache and with as few reads as possible."""
        address = int.from_bytes(self.memory.read_fresh(slot, 8), "little") & POINTER_BITS
        data = self.memory.read_fresh(address, self.header + 16)
        kind = self.type_at(int.from_bytes(data[self.layout["ob_type"] :][:8], "little")).name
        return self._number(kind, data[self.header :]) if kind in ("int", "float") else None

    def _number(self, kind: str, body: bytes) -> int | float | None:
        size, *digits = struct.unpack("<q2I", body.ljust(16, b"\0"))
        if kind == "float":
            value: float = struct.unpack("<d", struct.pack("<q", size))[0]
            return value if abs(value) < float("inf") else None
        count, negative = (size >> 3, size & 3 == 2) if self.minor >= 12 else (abs(size), size < 0)
        if not 0 <= count <= 2:
            return None
        return int(sum(digit << 30 * place for place, digit in enumerate(digits[:count]))) * (-1 if negative else 1)

    def items(self, address: int, most: int = MOST_ITEMS) -> tuple[int, ...]:
        """Return the items of a tuple or list."""
        count = min(self.length(address), most)
        is_list = self.type_name(address) == "list"
        start = self.field(address, "list_items") if is_list else address + self.layout["tuple_items"]
        return self.memory.words(start, count)

    def fields(self, address: int) -> tuple[int, ...]:
        """Return the words of an object's C structure, slots included."""
        count = min((self.type_of(address).size - self.header) // 8, MOST_ITEMS)
        return self.memory.words(address + self.header, count)

    def members(self, address: int) -> list[int]:
        """Return the members of a set. A deleted entry has the hash -1."""
        size = 16 * (self.field(address, "set_mask") + 1)
        words = memoryview(self.memory.read(self.field(address, "set_table"), size)).cast("Q")
        return [key for key, code in zip(words[::2], words[1::2], strict=True) if key and code != 2**64 - 1]

    def queued(self, address: int) -> list[int]:
        """Return a deque's items. A block is a link, 64 items and a link (_collectionsmodule.c, 3.8 to 3.15)."""
        length, block, _, index = self.memory.words(address + self.header, 4)
        items: list[int] = []
        while len(items) < min(length, MOST_ITEMS) and index < _DEQUE_BLOCK:
            *slots, block = self.memory.words(block + 8, _DEQUE_BLOCK + 1)
            items, index = items + slots[index:], 0
        return items[:length]

    def table(self, keys: int) -> tuple[int, int, int]:
        """Return where a dict's entries begin, how many there are with the deleted ones, and the words in each."""
        if self.minor >= 11:
            width = 3 if self.int_field(keys, "keys_kind", 1) == 0 else 2
            count = self.field(keys, "keys_count")
            index_bytes = 1 << self.memory.read(keys + self.layout["keys_index_bytes"], 1)[0]
            start = keys + self.layout["keys_indices"] + index_bytes
        else:
            # Objects/dict-common.h, the same from 3.6 to 3.10, is not installed with the headers.
            _, size, _, _, count = self.memory.words(keys, 5)
            bytes_per_index = next((fit for fit in (1, 2) if size < 256**fit), 4)
            width, start = 3, keys + 40 + size * bytes_per_index
        return start, count, width

    def _places(self, keys: int, values: int) -> list[tuple[int, int, int]]:
        """Return each key and value, and where the value is stored. Only a split dict has an array of `values`."""
        start, count, width = self.table(keys)
        count = min(count, MOST_ITEMS)
        words = self.memory.words(start, count * width)
        first, stride, stored = start + 8 * (width - 1), 8 * width, words[width - 1 :: width]
        if values:
            first, stride = values + self.layout.get("values_items", 0), 8
            stored = self.memory.words(first, count)
        pairs = enumerate(zip(words[width - 2 :: width], stored, strict=True))
        return [(key, value, first + stride * index) for index, (key, value) in pairs if key and value]

    def _dictionary(self, address: int) -> list[tuple[int, int, int]]:
        return self._places(self.field(address, "dict_keys"), self.field(address, "dict_values"))

    def slots(self, dictionary: int) -> dict[str, int]:
        return {self.text(key): slot for key, _, slot in self._dictionary(dictionary)}

    def entries(self, dictionary: int) -> list[tuple[int, int]]:
        return [(key, value) for key, value, _ in self._dictionary(dictionary)]

    def named(self, dictionary: int) -> dict[str, int]:
        return {self.text(key): value for key, value in self.entries(dictionary)}

    def attributes(self, address: int) -> dict[str, int]:
        """Return an instance's own attributes, wherever this version keeps them."""
        kind = self.type_of(address)
        if not kind.flags & HEAP_TYPE:
            return {}
        values = 0
        if self.minor >= 11 and kind.flags & _MANAGED_DICT:
            dictionary = self.memory.word(address - (8 if self.free_threaded else 24))
            if self.minor == 11:
                values = self.memory.word(address - 32)
            elif self.minor == 12 and dictionary & 1:
                dictionary, values = 0, dictionary + 1
            elif self.minor >= 13 and kind.flags & _INLINE_VALUES:
                values = address + (kind.size if self.minor >= 14 else self.header)
        else:
            dictionary = self.memory.word(address + kind.dict_offset) if kind.dict_offset > 0 else 0
        if dictionary:
            return self.named(dictionary)
        if not values:
            return {}
        keys = self.field(self.field(address, "ob_type"), "cached_keys")
        return {self.text(key): value for key, value, _ in self._places(keys, values)}

    def follow(self, address: int, path: str) -> int | None:
        """Return the object at a dotted path of attributes, or None."""
        try:
            for name in path.split("."):
                address = self.attributes(address)[name]
        except (KeyError, Unreadable):
            return None
        return address

    def unboxed(self, address: int) -> int:
        """Return the object in a cell, where a closure keeps a variable. Any other object is returned as it is."""
        return self.memory.word(address + self.header) if self.type_name(address) == "cell" else address
