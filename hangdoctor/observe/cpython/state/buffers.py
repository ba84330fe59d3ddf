"""Where the bytes of a text, number, buffer or array lie."""

import struct
from collections.abc import Callable

from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import PAGE, Unreadable

MOST_BYTES = 1 << 20
_SPOT_CHECKS = 64
_MOST_DIMENSIONS = 64

Span = tuple[int, int]
"""A start and a size."""


def _ndarray(objects: Objects, address: int) -> Span:
    """Return an array's span. PyArrayObject begins with data, nd, dimensions and strides, in numpy 1 and 2."""
    memory = objects.memory
    data, count, *tables = struct.unpack("<Qi4xQQ", memory.read(address + objects.header, 32))
    if not 0 <= count <= _MOST_DIMENSIONS:
        raise Unreadable(address)
    if not count:
        return data, 8
    lengths, strides = (struct.unpack(f"<{count}q", memory.read(table, 8 * count)) for table in tables)
    reaches = [(length - 1) * stride for length, stride in zip(lengths, strides, strict=True)]
    start = data + sum(min(0, reach) for reach in reaches)
    last_item = min(min(map(abs, strides)), 16)
    return start, sum(map(abs, reaches)) + last_item if all(lengths) else 0


def holds_objects(objects: Objects, array: int) -> bool:
    # After its strides an array has its base and its dtype, and a dtype begins with a class and the kind's letter.
    dtype = objects.memory.word(array + objects.header + 40)
    return objects.memory.read(dtype + objects.header + 8, 1) not in b"biufcmMSU"


def span_of(objects: Objects, address: int, base: str) -> Span | None:
    """Return where an object's bytes lie. Structures that are in no header follow CPython's source, 3.8 to 3.15."""
    memory, body = objects.memory, address + objects.header
    match base:
        case "float":
            return body, 8
        case "complex":
            return body, 16
        case "int" | "bool":
            size = objects.length(address)
            return body, 8 + 4 * (size >> 3 if objects.minor >= 12 else abs(size))
        case "str" if objects.type_name(address) == "str":
            start, width = objects.characters(address)
            return start, width * objects.length(address)
        case "bytes":
            return address + objects.layout["bytes_data"], objects.length(address)
        case "bytearray":
            return objects.field(address, "bytearray_data"), objects.length(address)
        case "memoryview":
            return objects.field(address, "view_data"), objects.field(address, "view_size")
        case "array.array":
            length, items, _, description = memory.words(body, 4)
            item_size = memory.integer(description + 4)
            return items, length * (item_size if item_size in (1, 2, 4, 8, 16) else 1)
        case "mmap.mmap":
            start, size = memory.words(body, 2)
            return start, size
        case "_ctypes._SimpleCData" | "_ctypes.Array" | "_ctypes.Structure":
            start, _, _, size = memory.words(body, 4)
            return start, size
        case "numpy.ndarray":
            return _ndarray(objects, address)
    return None


def read_span(read: Callable[[int, int], bytes], start: int, size: int) -> bytes:
    """Return a span's bytes or, for a large span, pages spread from its first to its last."""
    if size <= MOST_BYTES:
        return read(start, size) if size else b""
    offsets = ((size - PAGE) * index // (_SPOT_CHECKS - 1) for index in range(_SPOT_CHECKS))
    return b"".join(read(start + offset, PAGE) for offset in offsets)
