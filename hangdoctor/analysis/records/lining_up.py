"""For each group, its oldest pending collective, and where every member stands to it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from hangdoctor.analysis.job.recorded import RecordedGroup, RecordedRank
from hangdoctor.model import Collective, ProcessGroup, Runs

# "send 0->1" and "recv 1<-0", in the group's own numbers (torch 2.3 to 2.14).
_TRANSFER = re.compile(r"send (\d{1,7})->(\d{1,7})|recv (\d{1,7})<-(\d{1,7})")
_MOST_MEMBERS = 1 << 20
_WORLD = "default_pg"


class _Key(NamedTuple):
    backend: str
    name: str
    members: Runs | None
    """The groups that one split makes may share a name."""


_Series = dict[RecordedRank, list[Collective]]


def _expanded(runs: Runs) -> list[int]:
    return list(islice(chain.from_iterable(range(*run) for run in runs if run[2] > 0), _MOST_MEMBERS))


def _shows_every_call(rank: RecordedRank, backend: str) -> bool:
    return rank.source == "dump" or (rank.source == "memory" and any(each.backend == backend for each in rank.calls))


def _is_ahead(rank: RecordedRank, call: Collective) -> bool:
    """In a dump of active entries only, a call that is not there may have finished. Later ones then are pending."""
    orders = [each.order for each in rank.calls if each.order is not None]
    is_cut = rank.source == "dump" and not any(each.finished for each in rank.calls)
    return is_cut and bool(orders) and call.order is not None and min(orders) > call.order


def _place(group: RecordedGroup, rank: RecordedRank, calls: list[Collective], example: Collective) -> None:
    if call := next((each for each in calls if each.sequence == group.sequence), None):
        group.calls[rank] = call
    elif calls:
        (group.absent if calls[-1].sequence < example.sequence else group.past).append(rank)
    elif _shows_every_call(rank, group.backend) and not _is_ahead(rank, example):
        group.absent.append(rank)
    else:
        group.unread.append(rank)


def _collective(key: _Key, series: _Series, ranks: dict[int, RecordedRank], description: str) -> RecordedGroup | None:
    pending = ((call, rank) for rank, calls in series.items() for call in calls if not call.finished)
    example, first = min(pending, key=lambda found: found[0].sequence, default=(None, None))
    if example is None or first is None or first.source is None:
        return None
    group = RecordedGroup(key.name, description, key.backend, first.source, example.sequence, bool(key.members))
    assumed = ranks if description == _WORLD and first.source != "log" else (rank.rank for rank in series)
    for number in _expanded(key.members) if key.members else sorted(assumed):
        if rank := ranks.get(number):
            _place(group, rank, series.get(rank, []), example)
        else:
            group.unseen.append(number)
    # Sends and receives overwrite the counters, which then no longer meet at one call.
    is_garbled = group.past or any(
        series[rank][-1].sequence != example.sequence - 1 for rank in group.absent if rank in series
    )
    return None if (group.source == "counters" and is_garbled) or not group.waiting else group


def _transfers(
    key: _Key, series: _Series, ranks: dict[int, RecordedRank], description: str
) -> Iterator[tuple[RecordedGroup, _Series]]:
    """A sender and its receiver are a group of two."""
    members = _expanded(key.members or ())
    pairs: dict[tuple[int, int], _Series] = defaultdict(lambda: defaultdict(list))
    for rank, calls in series.items():
        for call in calls:
            if not call.finished and (found := _TRANSFER.fullmatch(call.operation)):
                sender, receiver = int(found[1] or found[4]), int(found[2] or found[3])
                if max(sender, receiver) < len(members) and sender != receiver:
                    pairs[members[sender], members[receiver]][rank].append(call)
    for pair, halves in pairs.items():
        group = RecordedGroup(key.name, description, key.backend, next(iter(halves)).source or "dump", None, True)
        for number in pair:
            if (peer := ranks.get(number)) is None:
                group.unseen.append(number)
            elif peer in halves:
                group.calls[peer] = halves[peer][0]
            else:
                (group.absent if _shows_every_call(peer, key.backend) else group.unread).append(peer)
        if group.calls:
            yield group, halves


def line_up(ranks: dict[int, RecordedRank]) -> list[RecordedGroup]:
    """Also gives each rank its pending calls, each with the group that it waits in."""
    known: dict[str, ProcessGroup] = {}
    for rank in ranks.values():
        known |= {name: each for name, each in rank.groups.items() if not (name in known and known[name].members)}
    all_series: dict[tuple[_Key, bool], _Series] = defaultdict(lambda: defaultdict(list))
    for _, rank in sorted(ranks.items()):
        by_group: dict[tuple[str, str, bool], list[Collective]] = defaultdict(list)
        for call in rank.calls:
            by_group[call.backend, call.group, call.point_to_point].append(call)
        for (backend, name, is_transfer), calls in by_group.items():
            members = next(
                (each[name].members for each in (rank.groups, known) if name in each and each[name].members), None
            )
            all_series[_Key(backend, name, members), is_transfer][rank] = calls
    groups = []
    for (key, is_transfer), series in all_series.items():
        description = known[key.name].description if key.name in known else ""
        if is_transfer:
            found = list(_transfers(key, series, ranks, description))
        else:
            found = [(group, series)] if (group := _collective(key, series, ranks, description)) else []
        for group, calls_by_rank in found:
            groups.append(group)
            for rank in group.absent:
                rank.is_late = True
            for rank, calls in calls_by_rank.items():
                if oldest := next((each for each in calls if not each.finished), None):
                    rank.pending[group] = oldest
    return groups
