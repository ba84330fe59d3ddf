"""NCCL's communicators as groups, for the calls that torch has no record of: pynccl's, JAX's, or a CUDA graph's."""

from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.analysis.job import ProcessNode, RecordedGroup, RecordedRank
from hangdoctor.analysis.job.communicators import MESSAGE, advancing, awaits_its_gpu, communicators_of, own_transfers
from hangdoctor.analysis.records.launches import Member, standing_of
from hangdoctor.analysis.records.signatures import differing_calls
from hangdoctor.model import Collective
from hangdoctor.phrases import grouped

# NCCL does not note the order of a rank's calls. One that its GPU has not begun comes after any other.
_QUEUED = 1 << 62


def _communicators(ranks: dict[int, RecordedRank]) -> Iterator[list[Member]]:
    """Yield the members of each communicator that has formed, and in which nothing moved."""
    living = [(rank, rank.proc) for _, rank in sorted(ranks.items()) if rank.proc and rank.proc.communicator_readings]
    parts = [Member(rank, part) for rank, proc in living for part in communicators_of(proc) if not part.forming]
    # One reading of a job at work nearly always finds some rank ahead.
    moving = {name for _, proc in living for name in advancing(proc)}
    for name, members in sorted(grouped((member.communicator.name, member) for member in parts).items()):
        if name not in moving:
            yield members


def _new_group(member: Member, sequence: int | None) -> RecordedGroup:
    return RecordedGroup(member.communicator.name, "", "nccl", "communicators", sequence, has_members=True)


def _add_others(group: RecordedGroup, members: list[Member], ranks: dict[int, RecordedRank]) -> None:
    """Enter the members that were not read. Their numbers are known only in a communicator of the whole world."""
    size, world = members[0].communicator.size, members[0].rank.world
    if len(members) >= size:
        return
    is_the_world = size >= len(ranks) and size == ((world and world.size) or size)
    if not is_the_world or any(member.rank.rank != member.communicator.rank for member in members):
        group.has_members = False
        return
    for number in sorted(set(range(size)) - {member.rank.rank for member in members}):
        if number in ranks:
            group.unread.append(ranks[number])
        else:
            group.unseen.append(number)


def _collective(members: list[Member], ranks: dict[int, RecordedRank]) -> RecordedGroup | None:
    if (standing := standing_of(members)) is None:
        return None
    group = _new_group(members[0], standing.number)
    # A process that drives several GPUs is late if one of them is.
    late = dict.fromkeys(member.rank for member in members if member not in standing.calls)
    for member, call in standing.calls.items():
        if member.rank not in late:
            group.calls[member.rank] = replace(call, order=_QUEUED if awaits_its_gpu(member.transfers) else None)
    group.absent += late
    _add_others(group, members, ranks)
    # A stall that the members which were read do not explain may lie with any rank of the world.
    is_telling = group.has_members or group.absent or differing_calls(group)
    return group if group.calls and is_telling else None


def _halves(member: Member) -> Iterator[tuple[tuple[int, int], Collective]]:
    """Yield each open send and receive of a rank, after the numbers of its sender and its receiver."""
    own, transfers = member.communicator.rank, own_transfers(member.communicator)
    messages = (transfer for transfer in transfers if transfer.operation == MESSAGE)
    for (direction, peer), parts in grouped(((part.direction, part.peer), part) for part in messages).items():
        if peer is not None and peer != own:
            is_queued = all(part.waits_for == "gpu" for part in parts)
            call = replace(member.call(0, direction), point_to_point=True, order=_QUEUED if is_queued else None)
            yield (own, peer) if direction == "send" else (peer, own), call


def _transfers(members: list[Member]) -> Iterator[RecordedGroup]:
    """Yield a group of two for each sender and receiver that were both read, and that have a transfer open."""
    # Where proxies carry each other's transfers, a rank may have a send open that its own proxy does not show.
    if any(transfer.relayed for member in members for transfer in member.communicator.transfers or ()):
        return
    by_number = {member.communicator.rank: member for member in members}
    pairs = grouped((pair, (member.rank, call)) for member in members for pair, call in _halves(member))
    for pair, halves in sorted(pairs.items()):
        ends = [by_number[number] for number in pair if number in by_number]
        if len(ends) == 2 and all(end.communicator.transfers is not None for end in ends):
            group = _new_group(ends[0], sequence=None)
            group.calls = dict(halves)
            group.absent = [end.rank for end in ends if end.rank not in group.calls]
            yield group


def within_one_process(proc: ProcessNode) -> Iterator[RecordedGroup]:
    """Yield the pending collectives among the GPUs that one process drives, each GPU as a rank of its own."""
    formed = (part for part in communicators_of(proc) if not part.forming)
    moving = advancing(proc)
    for name, parts in sorted(grouped((part.name, part) for part in formed).items()):
        if name not in moving and len(parts) == parts[0].size:
            members = [Member(RecordedRank(part.rank, None, proc), part) for part in parts]
            yield from filter(None, [_collective(members, ranks={})])


def _members(group: RecordedGroup) -> tuple[bool, frozenset[RecordedRank]]:
    return group.sequence is None, frozenset((*group.calls, *group.absent, *group.past, *group.unread))


def _names_a_rank(group: RecordedGroup) -> bool:
    return bool(group.absent or differing_calls(group))


def line_up(ranks: dict[int, RecordedRank], recorded: list[RecordedGroup]) -> list[RecordedGroup]:
    """Return the communicators that have a call pending, and add those calls to the ranks'.

    torch's own records say more, so a communicator is left out where a `recorded` group may be the same call.
    """
    groups: list[RecordedGroup] = []
    for members in _communicators(ranks):
        groups += filter(None, (_collective(members, ranks), *_transfers(members)))
    twins = {_members(group): group for group in recorded if group.on_gpu} if groups else {}
    kept = []
    for group in groups:
        twin = twins.get(_members(group))
        if twin is None or (_names_a_rank(group) and not _names_a_rank(twin)):
            kept.append(group)
            for rank, call in group.calls.items():
                rank.add_pending(group, call)
            for rank in group.absent:
                rank.is_late = True
    return kept
