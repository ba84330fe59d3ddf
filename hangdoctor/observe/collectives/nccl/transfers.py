"""The network transfers that a communicator's proxy thread has open. Field names are those of NCCL's proxy.h."""

import struct
from typing import NamedTuple

from hangdoctor.model import Transfer
from hangdoctor.model.communicators import TransferWait
from hangdoctor.observe.collectives.nccl.layout import OPERATIONS, TransferLayout
from hangdoctor.observe.memory.reader import Memory, Unreadable

_MOST_PARTS = 512
_MOST_CHANNELS, _MOST_KINDS = 64, 32
_MOST_STEP, _MOST_STEPS_OF_A_CALL = 1 << 48, 1 << 26
_READY, _IN_PROGRESS = 1, 2
_NETWORK, _PROFILER = 2, 4
# From `opCount`: that, `coll` and `state`.
_OPERATION = struct.Struct("<Q51xB4xi")
# `send`, `transport` and `sameProcess` of struct ncclProxyConnection.
_CONNECTION = struct.Struct("<II8xI")


class _Call(NamedTuple):
    operation: str
    number: int
    has_peer: bool


class _Steps(NamedTuple):
    base: int
    posted: int
    received: int
    flushed: int
    transmitted: int
    done: int

    def fit(self, sends: bool) -> bool:
        # A send leaves `received` as the operation's last user had it.
        received = self.transmitted if sends else self.received
        return (
            self.done <= self.transmitted <= received <= self.posted < _MOST_STEPS_OF_A_CALL and self.base < _MOST_STEP
        )

    def waits_for(self, sends: bool) -> TransferWait:
        is_handed_on = self.done < self.transmitted
        if sends:
            return "network" if is_handed_on else "gpu"
        if is_handed_on:
            return "gpu"
        return "flush" if self.transmitted < self.received else "network"


def read_transfers(memory: Memory, state: int, layout: TransferLayout, ranks: int) -> tuple[Transfer, ...]:
    """Return all the open transfers, or raise Unreadable. Some would not do: that a send is absent is evidence."""
    transfers: list[Transfer | None] = []
    seen: set[int] = set()
    operation = memory.word(state + layout.active)
    while operation:
        if operation in seen or len(seen) + len(transfers) > 2 * _MOST_PARTS:
            raise Unreadable(operation)
        seen.add(operation)
        transfers += _read_operation(memory, operation, layout, ranks)
        operation = memory.word(operation + layout.next)
    return tuple(filter(None, transfers))


def _read_operation(memory: Memory, operation: int, layout: TransferLayout, ranks: int) -> list[Transfer | None]:
    parts = memory.integer(operation + layout.progress + 8)
    count, kind, state = _OPERATION.unpack(memory.read(operation + layout.number, _OPERATION.size))
    checks = (
        0 < parts * layout.part_size <= layout.progress,
        state in (_READY, _IN_PROGRESS),
        count < _MOST_STEP,
        kind < _MOST_KINDS,
    )
    if not all(checks):
        raise Unreadable(operation)
    if state == _READY:
        return []
    # The lowest bit marks a send or a receive.
    number, is_message = divmod(count, 2)
    name = OPERATIONS[kind] if kind < len(OPERATIONS) else ""
    call = _Call("SendRecv" if is_message else name, number, bool(is_message) or layout.collectives_have_peer)
    return [_read_part(memory, operation + index * layout.part_size, layout, call, ranks) for index in range(parts)]


def _read_part(memory: Memory, part: int, layout: TransferLayout, call: _Call, ranks: int) -> Transfer | None:
    """Return one part's transfer, or None if it has ended or only serves a profiler."""
    sends, transport, is_own = _CONNECTION.unpack(memory.read(memory.word(part), _CONNECTION.size))
    if transport == _PROFILER:
        return None
    channel, steps = struct.unpack("<2I", memory.read(part + layout.channel, 8))
    peer = memory.integer(part + layout.peer) if call.has_peer else None
    at = _Steps(*memory.words(part + layout.first_step, len(_Steps._fields)))
    checks = (
        transport == _NETWORK,  # the others count their steps in other ways
        max(sends, is_own) <= 1,
        channel < _MOST_CHANNELS,
        peer is None or 0 <= peer < ranks,
        steps < _MOST_STEPS_OF_A_CALL,
        at.fit(bool(sends)),
    )
    if not all(checks):
        raise Unreadable(part)
    if at.done >= steps:
        return None
    return Transfer(
        direction="send" if sends else "recv",
        peer=peer,
        channel=channel,
        operation=call.operation,
        number=call.number,
        steps=steps,
        first_step=at.base,
        # The receives of one peer advance together, so a short one counts on past its end.
        moved=min(steps, at.transmitted if sends else at.received),
        done=at.done,
        waits_for=at.waits_for(bool(sends)),
        relayed=not is_own,
    )
