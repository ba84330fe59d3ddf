"""One entry of a flight recorder. It must agree with itself, which proves the layout and rejects a torn read."""

import functools
import itertools
import re
import struct
from collections.abc import Callable

from hangdoctor.formats.collectives.flight_entries import Entry, EntryFrame, call_site
from hangdoctor.observe.collectives.recorder_layout import EntryLayout
from hangdoctor.observe.cpython.line_numbers import line_at
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory import cxx
from hangdoctor.observe.memory.reader import Memory, Unreadable

# c10::ScalarType, to which torch only appends (2.14).
_DTYPES = (
    "Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double", "ComplexHalf", "ComplexFloat", "ComplexDouble",
    "Bool", "QInt8", "QUInt8", "QInt32", "BFloat16", "QUInt4x2", "QUInt2x4", "Bits1x8", "Bits2x4", "Bits4x2", "Bits8",
    "Bits16", "Float8_e5m2", "Float8_e4m3fn", "Float8_e5m2fnuz", "Float8_e4m3fnuz", "UInt16", "UInt32", "UInt64",
    *(f"{kind}{bits}" for kind in ("UInt", "Int") for bits in range(1, 8)),
    "Float8_e8m0fnu", "Float4_e2m1fn_x2", "BComplex32",
)  # fmt: skip
_MOST_DTYPES = 64
_OPERATION = re.compile(r"[\w-]+:[ -~]+", re.ASCII)
# An all_to_all has a tensor for each rank.
_MOST_TENSORS = 1 << 16
_MOST_SIZES = 1 << 18
_MOST_FRAMES = 4096
_FRAME = struct.Struct("<Qi4x")


def _numbers(memory: Memory, address: int, most: int) -> tuple[int, ...]:
    """Return the contents of a c10::SmallVector of int64."""
    start, count, capacity = struct.unpack("<QII", memory.read(address, 16))
    if count > min(most, capacity):
        raise Unreadable(address)
    numbers = memory.words(start, count)
    if max(numbers, default=0) >> 48:
        raise Unreadable(address)
    return numbers


def read_entry(memory: Memory, address: int, layout: EntryLayout) -> Entry:
    """Return the entry at this address, without its frames."""
    data = memory.read(address, layout["size"])
    words = memoryview(data).cast("q")
    strings = (address + layout[name] for name in ("operation", "group", "description"))
    operation, group, description = (cxx.string(memory, string, layout["string"]) for string in strings)
    sizes, used = _numbers(memory, address + layout["sizes"], _MOST_SIZES), 0
    shapes, dtypes = {}, {}
    for side in ("input", "output"):
        dims = _numbers(memory, address + layout[f"{side}_dims"], _MOST_TENSORS)
        dtypes[side] = cxx.vector(memory, address + layout[f"{side}_dtypes"], 1, _MOST_TENSORS)
        if len(dims) != len(dtypes[side]) or max(dtypes[side], default=0) >= _MOST_DTYPES:
            raise Unreadable(address)
        ends = list(itertools.accumulate(dims, initial=used))
        shapes[side], used = [list(sizes[start:end]) for start, end in itertools.pairwise(ends)], ends[-1]
    if used != len(sizes) or not _OPERATION.fullmatch(operation):
        raise Unreadable(address)
    state = next((flag for flag in ("completed", "started") if data[layout[flag]]), "scheduled")
    return Entry(
        profiling_name=operation,
        record_id=words[layout["id"] // 8],
        process_group=(group, description),
        pg_id=words[layout["group_id"] // 8],
        collective_seq_id=words[layout["collectives"] // 8],
        p2p_seq_id=words[layout["transfers"] // 8],
        is_p2p=bool(data[layout["is_transfer"]]),
        input_sizes=shapes["input"],
        input_dtypes=[_DTYPES[code] if code < len(_DTYPES) else f"dtype {code}" for code in dtypes["input"]],
        output_sizes=shapes["output"],
        state=state,
        retired=bool(data[layout["retired"]]),
        time_created_ns=words[layout["created"] // 8],
        timeout_ms=max(0, words[layout["timeout"] // 8]),
        thread_id=words[layout["thread"] // 8] if "thread" in layout else None,
    )


def traceback_reader(objects: Objects) -> Callable[[int], list[EntryFrame]]:
    """Return a decoder of tracebacks. Each owns its code objects, so they live even if the call has long returned."""

    @functools.cache
    def file(code: int) -> str:
        if objects.type_name(code) != "code":
            raise Unreadable(code)
        return objects.text(objects.field(code, "code_file"))

    @functools.cache
    def frame(code: int, byte_offset: int) -> EntryFrame:
        name = objects.text(objects.field(code, "code_name"))
        return EntryFrame(name, file(code), line_at(objects, code, byte_offset // 2) or 0)

    @functools.cache
    def site(*places: tuple[int, int]) -> list[EntryFrame]:
        return [frame(*places[index]) for index in call_site([file(code) for code, _ in places])]

    def frames(traceback: int) -> list[EntryFrame]:
        """Return the frames, innermost first, or none if any is in doubt. The entry can be compared without them."""
        try:
            return site(*_FRAME.iter_unpack(cxx.vector(objects.memory, traceback + 8, _FRAME.size, _MOST_FRAMES)))
        except Unreadable:
            return []

    return frames
