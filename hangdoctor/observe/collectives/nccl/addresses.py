"""Every rank's address, from the table in which a proxy keeps those of the other proxies."""

import socket
import struct
from collections.abc import Iterable

from hangdoctor.model import Communicator, MemberAddress, as_runs
from hangdoctor.observe.memory.reader import Memory, Unreadable

# union ncclSocketAddress: a sockaddr_in or a sockaddr_in6.
_ENTRY = struct.Struct("<HH4s16s4x")
# Each host would otherwise list every other, and a bundle would grow with the square of their number.
_MOST_LISTED_RANKS = 256


def read_addresses(memory: Memory, table: int, ranks: Iterable[int]) -> dict[int, str] | None:
    """Return the IP address of each of these ranks, or None if any entry is not an address with a port."""
    addresses = {}
    for rank in ranks:
        try:
            family, port, short, long = _ENTRY.unpack(memory.read(table + _ENTRY.size * rank, _ENTRY.size))
        except Unreadable:
            return None
        if family not in (socket.AF_INET, socket.AF_INET6) or not port:
            return None
        addresses[rank] = socket.inet_ntop(family, short if family == socket.AF_INET else long)
    return addresses


def member_addresses(memory: Memory, table: int, communicator: Communicator) -> list[MemberAddress]:
    """Return where the members are. Of a large communicator, only this rank and those that it has a transfer with."""
    wanted = list(range(min(communicator.size, _MOST_LISTED_RANKS)))
    if communicator.size > _MOST_LISTED_RANKS:
        peers = (transfer.peer for transfer in communicator.transfers or () if transfer.peer is not None)
        wanted = sorted({communicator.rank, *peers})
    ranks_at: dict[str, list[int]] = {}
    for rank, address in (read_addresses(memory, table, wanted) or {}).items():
        ranks_at.setdefault(address, []).append(rank)
    return [MemberAddress(communicator.name, address, as_runs(ranks)) for address, ranks in ranks_at.items()]
