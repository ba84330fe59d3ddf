"""For each group, its oldest pending collective, and which members have made that call."""

import re
from collections import defaultdict
from itertools import chain, count, islice
from typing import NamedTuple

from hangdoctor.analysis.job import RecordedGroup, RecordedRank
from hangdoctor.analysis.records.signatures import differing_calls, signature
from hangdoctor.model import Collective, ProcessGroup, Runs
from hangdoctor.phrases import grouped

# "send 0->1" and "recv 1<-0", in the group's own numbers (torch 2.3 to 2.14).
_TRANSFER = re.compile(r"send (\d{1,7})->(\d{1,7})|recv (\d{1,7})<-(\d{1,7})")
_OF_TRANSFERS = re.compile("SEND|RECV|^COALESCED")
_MOST_MEMBERS = 1 << 20
_WORLD = "default_pg"


class _Key(NamedTuple):
    backend: str
    name: str
    members: Runs | None
    """The groups that one split makes may share a name."""


_Series = dict[RecordedRank, list[Collective]]
"""Each rank's calls in one group: either its collectives, or its sends and receives."""


def _expanded(runs: Runs) -> list[int]:
    return list(islice(chain.from_iterable(range(*run) for run in runs if run[2] > 0), _MOST_MEMBERS))


def _shows_every_call(rank: RecordedRank, backend: str) -> bool:
    if rank.source == "memory":
        return any(call.backend == backend for call in rank.calls)
    return rank.source in ("dump", "nccl_log")


def _is_ahead(rank: RecordedRank, missing: Collective) -> bool:
    """Return whether the rank may have finished a call that its dump lacks: the dump has only later, active calls."""
    if rank.source != "dump" or missing.order is None or any(call.finished for call in rank.calls):
        return False
    orders = [call.order for call in rank.calls if call.order is not None]
    return bool(orders) and min(orders) > missing.order


def _place(group: RecordedGroup, rank: RecordedRank, calls: list[Collective], oldest: Collective) -> None:
    """Enter a member in the group, by how its calls relate to the oldest pending call."""
    for call in calls:
        if call.sequence == oldest.sequence:
            group.calls[rank] = call
            return
    if calls and calls[-1].sequence < oldest.sequence:
        group.absent.append(rank)
    elif calls:
        group.past.append(rank)
    elif _shows_every_call(rank, group.backend) and not _is_ahead(rank, oldest):
        group.absent.append(rank)
    else:
        group.unread.append(rank)


def _first_that_differs(series: _Series, oldest: Collective) -> Collective | None:
    """Return a later pending call in which the ranks differ, if every rank has made that call.

    After an error on its communicator, torch 2.14.1 leaves a call pending that has ended. The next is the one to blame.
    """
    same = (call for calls in series.values() for call in calls if call.sequence == oldest.sequence)
    if not any(call.finished for call in same) or not all(rank.has_entries for rank in series):
        return None
    # The members of a batch share a number, and the first stands for them.
    firsts = ({call.sequence: call for call in reversed(calls)} for calls in series.values())
    by_sequence = grouped(pair for calls in firsts for pair in calls.items())
    for sequence in count(oldest.sequence):
        calls = by_sequence.get(sequence, [])
        if len(calls) < len(series):
            break
        if len(set(map(signature, calls))) > 1:
            return next((call for call in calls if not call.finished), None)
    return None


def _oldest_pending(series: _Series) -> tuple[Collective | None, RecordedRank | None]:
    """Return the pending call with the lowest number, and the first rank that has it."""
    oldest, caller = None, None
    for rank, calls in series.items():
        for call in calls:
            if not call.finished and (oldest is None or call.sequence < oldest.sequence):
                oldest, caller = call, rank
    return oldest, caller


def _collective(key: _Key, series: _Series, ranks: dict[int, RecordedRank], description: str) -> RecordedGroup | None:
    """Return the group at its oldest pending collective, if there is one."""
    oldest, caller = _oldest_pending(series)
    if oldest is None or caller is None or caller.source is None:
        return None
    oldest = _first_that_differs(series, oldest) or oldest
    group = RecordedGroup(key.name, description, key.backend, caller.source, oldest.sequence, bool(key.members))
    assumed = ranks if description == _WORLD and caller.source != "log" else (rank.rank for rank in series)
    members = _expanded(key.members) if key.members else sorted(assumed)
    for number in members:
        if rank := ranks.get(number):
            _place(group, rank, series.get(rank, []), oldest)
        else:
            group.unseen.append(number)
    # Sends and receives overwrite the counters, which then no longer meet at one call.
    last_made = {series[rank][-1].sequence for rank in group.absent if rank in series}
    is_garbled = group.source == "counters" and bool(group.past or last_made - {oldest.sequence - 1})
    return group if group.waiting and not is_garbled else None


def _pending_transfers(series: _Series, members: list[int]) -> dict[tuple[int, int], _Series]:
    """Return the pending sends and receives, by the global ranks of the sender and the receiver."""
    pairs: dict[tuple[int, int], _Series] = defaultdict(lambda: defaultdict(list))
    for rank, calls in series.items():
        for call in calls:
            if not call.finished and (match := _TRANSFER.fullmatch(call.operation)):
                sender, receiver = int(match[1] or match[4]), int(match[2] or match[3])
                if max(sender, receiver) < len(members) and sender != receiver:
                    pairs[members[sender], members[receiver]][rank].append(call)
    return pairs


def _is_passed(rank: RecordedRank, transfer: Collective) -> bool:
    """Return whether a rank's GPU has got beyond a send or receive that is still on record as pending.

    torch 2.14.1 records those that are captured in a CUDA graph, and never marks them finished.
    """
    if transfer.backend == "gloo" or transfer.order is None:
        return False
    finished = (call for call in rank.calls if call.finished and not call.point_to_point)
    if any((call.order or 0) > transfer.order for call in finished if call.group == transfer.group):
        return True
    # Sends and receives are numbered apart, so after one of those the counters may be equal by chance.
    counters = rank.groups.get(transfer.group)
    if counters is None or counters.backend != transfer.backend or counters.enqueued != counters.completed:
        return False
    return bool(counters.last_operation) and not _OF_TRANSFERS.search(counters.last_operation)


def _transfers(key: _Key, series: _Series, ranks: dict[int, RecordedRank], description: str) -> list[RecordedGroup]:
    """Return a group of two for each sender and receiver between which a transfer is pending."""
    groups = []
    for pair, halves in _pending_transfers(series, _expanded(key.members or ())).items():
        source = next(iter(halves)).source or "dump"
        group = RecordedGroup(key.name, description, key.backend, source, sequence=None, has_members=True)
        for number in pair:
            if (peer := ranks.get(number)) is None:
                group.unseen.append(number)
            elif peer in halves:
                group.calls[peer] = halves[peer][0]
            elif _shows_every_call(peer, key.backend):
                group.absent.append(peer)
            else:
                group.unread.append(peer)
        is_stale = not group.absent and any(_is_passed(rank, call) for rank, call in group.calls.items())
        if group.calls and not is_stale:
            _note_on_ranks(group, halves)
            groups.append(group)
    return groups


def _note_on_ranks(group: RecordedGroup, series: _Series) -> None:
    for rank in group.absent:
        rank.is_late = True
    first = group.sequence or 0
    for rank, calls in series.items():
        for call in calls:
            if not call.finished and call.sequence >= first:
                rank.pending[group] = call
                break


def _without_matched_transfers(groups: list[RecordedGroup]) -> list[RecordedGroup]:
    """Return the groups, less each matching send and receive of a rank that is also in a collective whose calls differ.

    That collective can never end, whereas the transfer may only have been captured in a CUDA graph.
    """
    transfers = [group for group in groups if group.sequence is None and group.on_gpu and not group.absent]
    collectives = (group for group in groups if group.sequence is not None) if transfers else ()
    at_odds = {rank for group in collectives if differing_calls(group) for rank in group.waiting}
    dropped = {group for group in transfers if at_odds.intersection(group.calls) and not differing_calls(group)}
    for group in dropped:
        for rank in group.calls:
            del rank.pending[group]
    return [group for group in groups if group not in dropped]


def _members(groups: dict[str, ProcessGroup], name: str) -> Runs | None:
    return (groups[name].members or None) if name in groups else None


def _all_series(ranks: dict[int, RecordedRank], known: dict[str, ProcessGroup]) -> dict[tuple[_Key, bool], _Series]:
    """Return the ranks' calls, by their group and by whether they are transfers."""
    all_series: dict[tuple[str, str, Runs | None, bool], _Series] = defaultdict(dict)
    for _, rank in sorted(ranks.items()):
        by_group: dict[tuple[str, str, bool], list[Collective]] = defaultdict(list)
        for call in rank.calls:
            by_group[call.backend, call.group, call.point_to_point].append(call)
        for (backend, name, is_transfer), calls in by_group.items():
            members = _members(rank.groups, name) or _members(known, name)
            all_series[backend, name, members, is_transfer][rank] = calls
    return {(_Key(*key[:-1]), key[-1]): series for key, series in all_series.items()}


def line_up(ranks: dict[int, RecordedRank]) -> list[RecordedGroup]:
    """Return the groups that have a call pending, and set each rank's `pending` and `is_late`."""
    known: dict[str, ProcessGroup] = {}
    for rank in ranks.values():
        for name, listed in rank.groups.items():
            if not _members(known, name):
                known[name] = listed
    groups = []
    for (key, is_transfer), series in _all_series(ranks, known).items():
        description = known[key.name].description if key.name in known else ""
        if is_transfer:
            groups += _transfers(key, series, ranks, description)
        elif group := _collective(key, series, ranks, description):
            _note_on_ranks(group, series)
            groups.append(group)
    return _without_matched_transfers(groups)
