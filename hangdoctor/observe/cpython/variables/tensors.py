"""The shapes of tensors and arrays. They lie in the host's memory, wherever the elements are."""

import math
import struct

from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory import cxx

_PLAIN_TENSOR = "N3c1010TensorImplE"
# SizesAndStrides has room for five sizes and five strides. The storage's offset and the number of elements follow.
_INLINE_DIMENSIONS = 5
_WORDS_AFTER_OWNER = 13
_MOST_WORDS_BEFORE_OWNER = 10
_MOST_DIMENSIONS = 8


def array_shape(objects: Objects, address: int) -> tuple[int, ...] | None:
    """Return a numpy array's shape. PyArrayObject begins with data, nd and dimensions, in numpy 1 and 2."""
    _, count, table = struct.unpack("<Qi4xQ", objects.memory.read(address + objects.header, 24))
    return objects.memory.words(table, count) if 0 <= count <= _MOST_DIMENSIONS else None


def tensor_shape(objects: Objects, classes: cxx.Classes, address: int) -> tuple[int, ...] | None:
    """Return a torch tensor's shape, or None unless what is read bears itself out (torch 2.13 to 2.16).

    A TensorImpl points back to its Python object just before its sizes, and their product is its number of elements.
    """
    # Earlier versions keep a flag before the pointer.
    for implementation in objects.memory.words(address + objects.header, 2):
        if cxx.is_pointer(implementation) and classes.of(objects.memory, implementation)[:1] == [_PLAIN_TENSOR]:
            words = objects.memory.words(implementation, _MOST_WORDS_BEFORE_OWNER + _WORDS_AFTER_OWNER + 1)
            owners = [index for index in range(_MOST_WORDS_BEFORE_OWNER) if words[index] & ~1 == address]
            return _sizes(words[owners[0] + 1 :][:_WORDS_AFTER_OWNER]) if owners else None
    return None


def _sizes(words: tuple[int, ...]) -> tuple[int, ...] | None:
    count, *inline, _, elements = words
    sizes = tuple(inline[:count])
    return sizes if count <= _INLINE_DIMENSIONS and math.prod(sizes) == elements else None
