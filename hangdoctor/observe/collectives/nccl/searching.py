"""Works out the layout of a release that is not in the table, from the order of neighbours and from what points where.

Only what two structures confirm of each other is taken. Transfers and calls have no such check, and are left out.
"""

import contextlib
import re
import struct

from hangdoctor.observe.collectives.nccl import identity
from hangdoctor.observe.collectives.nccl.addresses import read_addresses
from hangdoctor.observe.collectives.nccl.finding import is_in_heap, starts_with_magic
from hangdoctor.observe.collectives.nccl.identity import Identity
from hangdoctor.observe.collectives.nccl.layout import MAGIC, Layout, ProxyLayout
from hangdoctor.observe.memory.reader import PAGE, Maps, Memory, Unreadable

MOST_LAUNCHES = 1 << 40
STATE_HEAD_WORDS = 16
"""The proxy's state has the abort flag's pointer among its first words."""

# The structure grew from 11 KB in 2.21 to 1.2 MB in 2.29. All that is read of it lies in its last 25 KB.
_SMALLEST, _LARGEST, _TAIL_BYTES = 1 << 10, 8 << 20, 128 << 10
_CHUNK = 120 << 10
_HEAD_WORDS, _SHARED_WORDS, _STATE_WORDS = 24, 256, 40
_CAPABILITY = re.compile(rb"[\x23-\xc8]\0\0\0")
_UNSET_OPTION = 1 << 31


def size_of(memory: Memory, maps: Maps, address: int) -> int | None:
    """Return the size of the communicator at this address, which is up to its second magic number."""
    heap = maps.at(address)
    end = min(heap.end, address + _LARGEST) if heap else address
    with contextlib.suppress(Unreadable):
        for start in range(address + _SMALLEST, end, _CHUNK):
            if (offset := memory.read_fresh(start, min(_CHUNK, end - start)).find(MAGIC)) >= 0:
                return start + offset + len(MAGIC) - address if offset % 8 == 0 else None
    return None


def search_layout(memory: Memory, maps: Maps, address: int, size: int) -> Layout | None:
    """Return what can be made out of this communicator's layout, or None if not even its identity is beyond doubt."""
    start = max(0, size - _TAIL_BYTES)
    try:
        tail = memory.read_fresh(address + start, size - start)
    except Unreadable:
        return None
    found = _identities(tail)
    if len(found) != 1:
        return None
    ((offset, who),) = found.items()
    rank_at = start + offset + identity.RANK_AT
    if who.is_forming:
        return Layout(size, rank_at)
    words = memoryview(tail)[rank_at - start :].cast("Q").tolist()
    profiler = _profiler_index(maps, words)
    counts_at = None if profiler is None else rank_at + 8 * (profiler - 6)
    return Layout(size, rank_at, _search_proxy(memory, maps, address, who.size, rank_at, words), None, counts_at)


def _identities(data: bytes) -> dict[int, Identity]:
    offsets = (found.start() - identity.CAPABILITY_AT for found in _CAPABILITY.finditer(data))
    aligned = (offset for offset in offsets if offset % 8 == 0 and 0 <= offset <= len(data) - identity.FORMAT.size)
    candidates = {offset: Identity(*identity.FORMAT.unpack_from(data, offset)) for offset in aligned}
    return {offset: who for offset, who in candidates.items() if who.is_plausible()}


def _profiler_index(maps: Maps, words: list[int]) -> int | None:
    """Return which word begins the profiler's pinned arrays, from 2.26. The counts end there, or a word earlier.

    The arrays' pointers come after the options, of which some are unset, and before a long run of small numbers.
    """
    is_pointer = [word >> 32 > 0 and maps.at(word) is not None for word in words]
    for index in range(48, len(words) - 40):
        if not (is_pointer[index] and is_pointer[index + 1]) or any(is_pointer[index + 3 : index + 35]):
            continue
        follows_options = any(_UNSET_OPTION in divmod(word, 1 << 32) for word in words[index - 48 : index - 12])
        if follows_options and max(words[index - 5 : index]) < MOST_LAUNCHES:
            return index
    return None


def words_at(memory: Memory, maps: Maps, address: int, count: int) -> tuple[int, ...]:
    """Return so many words at a pointer that may be a stray one. What is not in the heap reads as zeros."""
    data = memory.read_some(address, 8 * count) if is_in_heap(maps, address) else b""
    return struct.unpack(f"<{count}Q", data.ljust(8 * count, b"\0"))


def _search_proxy(
    memory: Memory, maps: Maps, address: int, ranks: int, rank_at: int, words: list[int]
) -> ProxyLayout | None:
    """The shared resources point back to the communicator, and both point to the proxy's state."""
    head = words_at(memory, maps, address, _HEAD_WORDS)
    for shared_index, pointer in enumerate(head):
        resources = words_at(memory, maps, pointer, _SHARED_WORDS)
        total_index = _total_index(resources, ranks) if resources[1] == address else None
        if total_index is None:
            continue
        # Reading past a structure's end finds the heap's next block, so each word that both hold is tried.
        held = set(resources[total_index:])
        for index in (index for index, word in enumerate(words) if word in held and word > PAGE):
            state = (
                () if starts_with_magic(memory, words[index]) else words_at(memory, maps, words[index], _STATE_WORDS)
            )
            flag, table = _flag_index(maps, address, words, state), _table_index(memory, maps, state, ranks)
            if flag is not None and table is not None:
                return ProxyLayout(
                    8 * shared_index, 8 * total_index, rank_at + 8 * index, rank_at + 8 * flag, 8 * table
                )
    return None


def _total_index(resources: tuple[int, ...], ranks: int) -> int | None:
    """The total follows three arrays with a word for each channel, and the number of ranks follows it."""
    indexes = [2 + 3 * channels for channels in (32, 64) if resources[3 + 3 * channels] & 0xFFFFFFFF == ranks]
    return indexes[0] if len(indexes) == 1 else None


def _flag_index(maps: Maps, address: int, words: list[int], state: tuple[int, ...]) -> int | None:
    """The abort flag is the first thing that both the communicator and the proxy's state point to."""
    pointers = {word for word in state[2:STATE_HEAD_WORDS] if word != address and maps.at(word)}
    return next((index for index, word in enumerate(words) if word in pointers), None)


def _table_index(memory: Memory, maps: Maps, state: tuple[int, ...], ranks: int) -> int | None:
    for index in range(STATE_HEAD_WORDS, len(state)):
        if is_in_heap(maps, state[index]) and read_addresses(memory, state[index], {0, ranks - 1}):
            return index
    return None
