"""The collective at which a communicator's ranks stand, going by what each has launched.

NCCL counts launches, and not ends. A call is known to be pending only if some rank has not launched it, if the ranks'
calls differ, or if a proxy still has a transfer of it open.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.analysis.job import RecordedRank
from hangdoctor.analysis.job.communicators import MESSAGE, counts_of, own_transfers
from hangdoctor.analysis.records.signatures import signature
from hangdoctor.model import Collective
from hangdoctor.model.communicators import Communicator, Transfer
from hangdoctor.phrases import grouped

# From this release on, `total` leaves out what a rank does without its proxy, and so may rightly differ.
_PARTIAL_TOTAL = (2, 27)


@dataclass(eq=False)
class Member:
    """One rank's part in a communicator."""

    rank: RecordedRank
    communicator: Communicator

    @cached_property
    def counts(self) -> dict[str | int, int] | None:
        """The launches by kind. Before NCCL 2.26 there is one count for all kinds."""
        counts, total = counts_of(self.communicator), self.communicator.total
        if counts is not None or total is None:
            return counts
        release = (self.rank.proc.record.nccl or "") if self.rank.proc else ""
        numbers = tuple(int(part) for part in release.split(".")[:2] if part.isdecimal())
        return {0: total} if numbers and numbers < _PARTIAL_TOTAL else None

    @cached_property
    def launched(self) -> int:
        return sum((self.counts or {}).values())

    @cached_property
    def transfers(self) -> list[Transfer]:
        """The open transfers of its collectives, the oldest first."""
        transfers = (transfer for transfer in own_transfers(self.communicator) if transfer.operation != MESSAGE)
        return sorted(transfers, key=lambda transfer: transfer.number)

    @cached_property
    def last_calls(self) -> dict[int, Collective]:
        """The calls that NCCL still has, by their numbers, which count from 1."""
        kept = self.communicator.last_calls or ()
        if len(kept) > self.launched:
            return {}
        calls = enumerate(kept, self.launched - len(kept) + 1)
        return {number: self.call(number, call.operation, f"[{call.elements}]", call.dtype) for number, call in calls}

    def call(self, number: int, operation: str, sizes: str = "", dtype: str = "") -> Collective:
        return Collective(self.communicator.name, number, operation, sizes, dtype, backend="nccl")

    def known_call(self, number: int) -> Collective:
        """Return as much as the last calls or the open transfers say of a call that the rank has launched."""
        if number in self.last_calls:
            return self.last_calls[number]
        # A transfer's number is its place in the total, which also counts the replays of CUDA graphs.
        transfers = self.transfers if self.communicator.total == self.launched else []
        return self.call(number, next((sent.operation for sent in transfers if sent.number + 1 == number), ""))


class Standing(NamedTuple):
    """The number of the pending collective, and each member's call. A member without one has not launched it."""

    number: int
    calls: dict[Member, Collective]


def _comparable(calls: dict[Member, Collective]) -> dict[Member, Collective]:
    """Return the calls, with their sizes only if all that are named have them."""
    if all(call.sizes for call in calls.values() if call.operation):
        return calls
    return {member: replace(call, sizes="", dtypes="") for member, call in calls.items()}


def _at(number: int, members: list[Member]) -> Standing:
    calls = {member: member.known_call(number) for member in members if member.launched >= number}
    return Standing(number, _comparable(calls))


def _first_difference(members: list[Member]) -> Standing | None:
    """Return the oldest call in which two ranks are seen to differ."""
    numbers = ({*member.last_calls, *(sent.number + 1 for sent in member.transfers)} for member in members)
    knowing = grouped((number, member) for member, known in zip(members, numbers, strict=True) for number in known)
    for number in sorted(knowing):
        named = (call for call in _at(number, knowing[number]).calls.values() if call.operation)
        if len(set(map(signature, named))) > 1:
            return _at(number, members)
    return None


def _surpluses(members: list[Member]) -> dict[Member, dict[str | int, int]]:
    """Return what each rank has launched beyond what all have."""
    counts = {member: member.counts or {} for member in members}
    kinds = sorted({kind for own in counts.values() for kind in own}, key=str)
    common = {kind: min(own.get(kind, 0) for own in counts.values()) for kind in kinds}
    beyond = {member: {kind: own.get(kind, 0) - common[kind] for kind in kinds} for member, own in counts.items()}
    return {member: {kind: count for kind, count in own.items() if count} for member, own in beyond.items()}


def _are_on_one_path(surpluses: list[dict[str | int, int]]) -> bool:
    """Return whether the ranks may all have made the same calls, and some have only got further."""
    ordered = sorted(surpluses, key=lambda surplus: sum(surplus.values()))
    return all(count <= ahead.get(kind, 0) for behind, ahead in pairwise(ordered) for kind, count in behind.items())


def _beyond_the_rest(surpluses: dict[Member, dict[str | int, int]], is_one_path: bool) -> Standing:
    """Return the first call that not all ranks have launched alike."""
    first, surplus = next(iter(surpluses.items()))
    number, calls = first.launched - sum(surplus.values()) + 1, {}
    for member, kinds in surpluses.items():
        if not kinds:
            continue
        if not is_one_path:
            names = (kind if isinstance(kind, str) else f"collective kind {kind}" for kind in kinds)
            calls[member] = member.call(number, " and ".join(names))
            continue
        call, (kind, *others) = member.known_call(number), kinds
        is_plain = not others and isinstance(kind, str)
        calls[member] = member.call(number, str(kind)) if is_plain and call.operation != kind else call
    return Standing(number, _comparable(calls))


def _under_way(members: list[Member]) -> Standing | None:
    """Return the oldest call of which a proxy has a transfer open."""
    transfers = [transfer for member in members for transfer in member.transfers]
    if not transfers:
        return None
    oldest = min(transfer.number for transfer in transfers)
    peers = {transfer.peer for transfer in transfers if transfer.number == oldest}
    calls = {}
    for member in members:
        communicator = member.communicator
        # Only a rank that uses its proxy for the call is sure to count it.
        is_behind = communicator.total is not None and communicator.total <= oldest
        if is_behind and communicator.rank in peers and not member.transfers:
            continue
        named = next((sent.operation for sent in member.transfers if sent.number == oldest), "")
        is_in_step = communicator.total == member.launched
        calls[member] = member.known_call(oldest + 1) if is_in_step else member.call(oldest + 1, named)
    operation = next((call.operation for call in calls.values() if call.operation), "")
    calls = {member: replace(call, operation=call.operation or operation) for member, call in calls.items()}
    return Standing(oldest + 1, _comparable(calls))


def standing_of(members: list[Member]) -> Standing | None:
    """Return the collective that is known to be pending, if one is."""
    if any(member.counts is None for member in members):
        return _under_way(members)
    if different := _first_difference(members):
        return different
    surpluses = _surpluses(members)
    if not _are_on_one_path(list(surpluses.values())):
        return _beyond_the_rest(surpluses, is_one_path=False)
    # The ranks that are furthest behind may be held in an earlier call, which the others were able to finish.
    is_held = any(member.transfers for member, surplus in surpluses.items() if not surplus)
    if is_held or not any(surpluses.values()):
        return _under_way(members)
    return _beyond_the_rest(surpluses, is_one_path=True)
