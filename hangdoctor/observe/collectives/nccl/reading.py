"""Reads one communicator by a layout. Each part is checked by itself, and is None unless it passes."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from hangdoctor.model import Communicator, MemberAddress
from hangdoctor.observe.collectives.nccl import identity
from hangdoctor.observe.collectives.nccl.addresses import member_addresses
from hangdoctor.observe.collectives.nccl.identity import Identity
from hangdoctor.observe.collectives.nccl.last_calls import read_last_calls
from hangdoctor.observe.collectives.nccl.layout import MAGIC, OPERATIONS, Layout, ProxyLayout
from hangdoctor.observe.collectives.nccl.searching import MOST_LAUNCHES, STATE_HEAD_WORDS
from hangdoctor.observe.collectives.nccl.transfers import read_transfers
from hangdoctor.observe.memory.reader import Memory, Unreadable

T = TypeVar("T")

# A running job changes its lists as they are read.
_ATTEMPTS = 3
# ncclResult_t.
_IN_PROGRESS, _MOST_RESULT = 7, 15
_MOST_THREADS = 1024


class Reading(NamedTuple):
    communicator: Communicator
    addresses: list[MemberAddress]


def _attempt(memory: Memory, read: Callable[[], T]) -> T | None:
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(Unreadable):
            return read()
        memory.forget()
    return None


def read_communicator(memory: Memory, address: int, layout: Layout) -> Reading | None:
    """Return the communicator at this address, or None if none with this layout is there."""
    who = _attempt(memory, lambda: _read_identity(memory, address, layout))
    if who is None:
        return None
    name = f"{who.hash:016x}" if who.hash else ""
    communicator = Communicator(name, who.rank, who.size, who.device, who.nvml_device, who.is_forming)
    if who.is_forming:
        return Reading(communicator, [])
    communicator = _with_launches(memory, address, layout, communicator)
    if plans := layout.plans:
        calls = _attempt(memory, lambda: read_last_calls(memory, address, plans))
        communicator = replace(communicator, last_calls=calls)
    with contextlib.suppress(Unreadable):
        if layout.proxy:
            return _with_proxy(memory, address, layout, layout.proxy, communicator)
    return Reading(communicator, [])


def _read_identity(memory: Memory, address: int, layout: Layout) -> Identity:
    ends = {memory.read(end, len(MAGIC)) for end in (address, address + layout.size - len(MAGIC))}
    who = Identity(*identity.FORMAT.unpack(memory.read(address + layout.rank - identity.RANK_AT, identity.FORMAT.size)))
    if ends != {MAGIC} or not who.is_plausible():
        raise Unreadable(address)
    return who


def _with_launches(memory: Memory, address: int, layout: Layout, communicator: Communicator) -> Communicator:
    with contextlib.suppress(Unreadable):
        if layout.launches is not None:
            counts = memory.words(address + layout.launches, len(OPERATIONS))
            if max(counts) < MOST_LAUNCHES:
                named = zip(OPERATIONS, counts, strict=True)
                return replace(communicator, launches={name: count for name, count in named if count})
        elif layout.unnamed_launches is not None:
            # The first word is a count, or else a profiler plugin's pointer.
            first, *others = memory.words(address + layout.unnamed_launches, len(OPERATIONS) + 1)
            if max(others) < MOST_LAUNCHES:
                return replace(communicator, unnamed_launches=(first if first < 1 << 32 else 0, *others))
    return communicator


def _with_proxy(
    memory: Memory, address: int, layout: Layout, proxy: ProxyLayout, communicator: Communicator
) -> Reading:
    state, flag = memory.word(address + proxy.state), memory.word(address + proxy.abort_flag)
    if not flag or flag not in memory.words(state, STATE_HEAD_WORDS):
        raise Unreadable(state)
    # An error of the network reaches only the proxy.
    results = [_result(memory.word(pointer - 8)) for pointer in (address + proxy.abort_flag, state + proxy.addresses)]
    error = None if None in results else results[0] or results[1]
    communicator = replace(communicator, error=error, aborted=_attempt(memory, lambda: _is_set(memory, flag)))

    # After a split that shares resources, the total, the transfers and the ranks in them are of several communicators.
    shared = memory.word(address + proxy.shared)
    users, owner = memory.words(shared, 2)
    total, ranks = memory.words(shared + proxy.total, 2)
    if (users, owner, ranks & 0xFFFFFFFF) != (1, address, communicator.size):
        return Reading(communicator, [])
    communicator = replace(communicator, total=total if total < MOST_LAUNCHES else None)
    if operations := layout.transfers:
        transfers = _attempt(memory, lambda: read_transfers(memory, state, operations, communicator.size))
        communicator = replace(communicator, transfers=transfers)
    return Reading(communicator, member_addresses(memory, memory.word(state + proxy.addresses), communicator))


def _is_set(memory: Memory, flag: int) -> bool:
    if (value := memory.integer(flag)) not in (0, 1):
        raise Unreadable(flag)
    return bool(value)


def _result(word: int) -> int | None:
    """Return the ncclResult_t in one half of a word. The other half is padding, a flag or a number of threads."""
    high, low = divmod(word, 1 << 32)
    if high > _MOST_RESULT or low > _MOST_THREADS:
        return None
    result = high or (low if 1 < low <= _MOST_RESULT else 0)
    return 0 if result == _IN_PROGRESS else result
