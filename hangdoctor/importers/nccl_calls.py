"""Turns NCCL's log of its calls into records: for each communicator, the first call at which its ranks part.

The log shows what was queued and never what has ended. So a call is taken to be pending only where it lacks its match.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from hangdoctor.formats.collectives.nccl_calls import Call, Communicator, signature
from hangdoctor.formats.collectives.nccl_log import UNNAMED
from hangdoctor.importers import nccl_gaps
from hangdoctor.model import Collective, FlightRecord, Gap, ProcessGroup
from hangdoctor.model.collectives import as_runs
from hangdoctor.phrases import grouped

_SOURCE = "nccl.log"
_TRANSFERS = ("Send", "Recv")
_ONE_SIDED = ("PutSignal", "Signal", "WaitSignal")
# CUDA queues about a thousand launches. A rank that has made more calls than that since one has got past it.
_MOST_QUEUED = 1024
_MOST_GAPS = 20
_KEPT_BEFORE, _KEPT_AFTER = 3, 2
_GUESSED_RANKS = Gap(
    "skipped",
    "the rank numbers in NCCL's log",
    "the log has no Init lines for a communicator of all ranks, so the processes are numbered by host and GPU",
    remedy="give the whole log, written with NCCL_DEBUG_SUBSYS=INIT,COLL",
)


class _Gpu(NamedTuple):
    """Stands for a rank: a process has one for each GPU that it drives."""

    host: str
    device: int
    pid: int


class _Group(NamedTuple):
    name: str
    size: int
    ends: dict[int, Communicator]
    """By the rank in the job."""

    @property
    def is_from_the_start(self) -> bool:
        return not self.name.startswith(UNNAMED)

    @property
    def members(self) -> list[int] | None:
        """The ranks in the group's own order, if the log has all of them."""
        ordered = sorted(self.ends, key=lambda rank: (self.ends[rank].rank or 0, rank))
        return ordered if len(ordered) == self.size else None


class _Comparison(NamedTuple):
    series: dict[int, list[Call]]
    parting: int
    """The position of the first call that differs, or that a rank lacks."""
    may_lack_calls: bool


def _gpu(end: Communicator) -> _Gpu:
    return _Gpu(end.host, end.device, end.pid)


def _logged_ranks(ends: Sequence[Communicator]) -> dict[_Gpu, int]:
    """Return each rank's number in its first communicator of the largest size, which is taken for the whole job."""
    largest = max(end.size for end in ends)
    return {_gpu(end): end.rank for end in reversed(ends) if end.size == largest and end.rank is not None}


def _guessed_ranks(ends: Sequence[Communicator]) -> dict[_Gpu, int]:
    """Return ranks in the order of the hosts and their GPUs, as launchers give them. That needs every rank's lines."""
    gpus = sorted(set(map(_gpu, ends)), key=lambda gpu: (len(gpu.host), gpu))
    return {gpu: rank for rank, gpu in enumerate(gpus)} if len(gpus) >= max(end.size for end in ends) else {}


def _groups(ends: Sequence[Communicator], ranks: dict[_Gpu, int]) -> Iterator[_Group]:
    """Yield the communicators whose ends can be told apart from those of the others."""
    largest = max(end.size for end in ends)
    unnamed = Counter[tuple[_Gpu, int]]()
    by_name: dict[tuple[str, int], list[Communicator]] = defaultdict(list)
    for end in ends:
        name = UNNAMED if end.rank is None else end.name
        if name is None:
            # Ranks make their communicators in the same order.
            unnamed[_gpu(end), end.size] += 1
            name = f"{unnamed[_gpu(end), end.size]} of {end.size} ranks"
        by_name[name, end.size].append(end)
    for (name, size), alike in by_name.items():
        by_rank = {ranks[_gpu(end)]: end for end in alike if _gpu(end) in ranks}
        own_numbers = [end.rank for end in alike if end.rank is not None]
        is_one = len(by_rank) == len(alike) <= size and len(set(own_numbers)) == len(own_numbers)
        # Without a name, two ranks may be of two communicators, unless these span the job.
        is_certain = alike[0].name is not None or size == max(largest, len(ranks))
        if is_one and is_certain and not all(end.is_destroyed for end in alike):
            yield _Group(name, size, by_rank)


def _from_a_common_launch(series: dict[int, list[Call]]) -> dict[int, list[Call]] | None:
    """Return the end of a log from the first opCount that every rank has, or None if the ranks cannot be lined up."""
    if not all(series.values()):
        return None
    first = max(calls[0].launches for calls in series.values())
    if not any(calls[-1].launches for calls in series.values()):
        # Nothing numbers these calls. They are compared only if no cut of a healthy log could make them differ.
        sides = {tuple(map(signature, calls)) for calls in series.values()}
        is_shifted = any(side[0] in other for side in sides for other in sides if other[0] != side[0])
        has_equal_lengths = len(set(map(len, sides))) == 1
        return series if has_equal_lengths and not is_shifted else None
    if not all(calls[-1].launches for calls in series.values()):
        return None
    # Several calls share an opCount if they are launched together, and the log may begin among those.
    if any(len({call.launches for call in calls}) < len(calls) for calls in series.values()):
        first += 1
    return {rank: [call for call in calls if call.launches >= first] for rank, calls in series.items()}


def _parting(series: Sequence[list[Call]]) -> int | None:
    """Return the position of the first call that differs or that a rank lacks, unless all have long gone past it."""
    shortest = min(map(len, series))
    for position, calls in enumerate(zip_longest(*series)):
        signatures = {call and signature(call) for call in calls}
        if len(signatures) > 1 and shortest - position <= _MOST_QUEUED:
            return position
    return None


def _after_the_gap(series: dict[int, list[Call]], parting: int, is_marked: bool) -> dict[int, list[Call]] | None:
    """Return the ranks' calls after a gap, lined up as the end of a log is."""
    if is_marked:
        later = {
            rank: [call for call in calls if call.omissions == calls[-1].omissions] for rank, calls in series.items()
        }
    else:
        later = {rank: calls[min(parting, len(calls) - 1) :] for rank, calls in series.items()}
    return _from_a_common_launch(later)


def _lined_up(group: _Group) -> _Comparison | None:
    """Return the ranks' collectives, if they part at a call that no gap in the log is seen to explain."""
    logged = {
        rank: [call for call in end.calls if call.operation not in (*_TRANSFERS, *_ONE_SIDED)]
        for rank, end in group.ends.items()
    }
    has_only_collectives = all(len(logged[rank]) == len(end.calls) for rank, end in group.ends.items())
    series = logged if group.is_from_the_start else _from_a_common_launch(logged)
    for gaps in range(_MOST_GAPS):
        if not series or (parting := _parting(calls := list(series.values()))) is None:
            break
        is_marked = nccl_gaps.has_a_mark(calls, parting)
        if is_marked or (has_only_collectives and nccl_gaps.counts_jump(calls, parting)):
            series = _after_the_gap(series, parting, is_marked)
            continue
        is_whole = has_only_collectives and nccl_gaps.counts_show_every_call(calls)
        is_in_doubt = not is_whole and nccl_gaps.may_be_a_gap(calls, parting)
        return _Comparison(series, parting, may_lack_calls=gaps > 0 or is_in_doubt)
    return None


def _record(group: _Group, call: Call, sequence: int, operation: str, finished: bool) -> Collective:
    return Collective(
        group.name,
        sequence,
        operation,
        f"[{call.elements}]",
        call.dtype,
        finished,
        point_to_point=call.operation in _TRANSFERS,
        backend="nccl",
        order=call.order,
        elements=(call.elements, call.elements),
    )


def _collectives(group: _Group, comparison: _Comparison) -> Iterator[tuple[int, Collective]]:
    """Yield each rank's calls around the one at which the ranks part."""
    series, parting, _ = comparison
    parted = [calls[parting] for calls in series.values() if len(calls) > parting]
    only_roots_differ = len({signature(call)[:2] for call in parted}) == 1 < len({call.root for call in parted})
    for rank, calls in series.items():
        if not calls:
            yield rank, Collective(group.name, 0, "", finished=True, backend="nccl")
        for position in range(len(calls))[max(parting - _KEPT_BEFORE, 0) : parting + 1 + _KEPT_AFTER]:
            call = calls[position]
            operation = f"{call.operation} (root {call.root})" if only_roots_differ else call.operation
            yield rank, _record(group, call, position + 1, operation, finished=position < parting)


def _transfers(group: _Group) -> Iterator[tuple[int, Collective, bool]]:
    """Yield the first send and receive of each pair that do not match, and whether lost lines would explain that."""
    members = group.members
    if members is None or not group.is_from_the_start:
        return
    halves: dict[tuple[int, int], tuple[list[Call], list[Call]]] = defaultdict(lambda: ([], []))
    for own, rank in enumerate(members):
        for call in group.ends[rank].calls:
            if call.operation == "Send" and call.root < group.size:
                halves[own, call.root][0].append(call)
            elif call.operation == "Recv" and call.root < group.size:
                halves[call.root, own][1].append(call)
    for (sender, receiver), (sends, receives) in halves.items():
        pair = [[call._replace(operation="Send", root=0) for call in calls] for calls in (sends, receives)]
        if (parting := _parting(pair)) is None or nccl_gaps.has_a_mark(pair, parting):
            continue
        sides = (sender, sends, f"send {sender}->{receiver}"), (receiver, receives, f"recv {receiver}<-{sender}")
        for own, calls, operation in sides:
            if parting < len(calls):
                record = _record(group, calls[parting], parting + 1, operation, finished=False)
                yield members[own], record, nccl_gaps.may_be_a_gap(pair, parting)


def _last_run(ends: Sequence[Communicator]) -> list[Communicator]:
    """Return the communicators of each rank's latest process. A log may hold a run that was restarted."""
    ranks = _logged_ranks(ends)
    places = {gpu: (gpu.host, gpu.device, ranks[gpu]) for gpu in map(_gpu, ends) if gpu in ranks}
    replaced = places.keys() - {place: gpu for gpu, place in places.items()}.values()
    return [end for end in ends if _gpu(end) not in replaced]


def records_of(communicators: Sequence[Communicator]) -> tuple[list[FlightRecord], list[Gap]]:
    """Return a record for each rank of the communicators whose ranks part, and what had to be guessed for that."""
    if not any(end.calls for end in communicators):
        return [], []
    ends = _last_run(communicators)
    logged_ranks = _logged_ranks(ends)
    if len(set(logged_ranks.values())) < len(logged_ranks):
        logged_ranks = {}  # no communicator spans the job
    ranks = logged_ranks or _guessed_ranks(ends)
    calls: list[tuple[int, Collective]] = []
    listings: dict[int, list[ProcessGroup]] = defaultdict(list)
    may_lack_calls = False
    for group in _groups(ends, ranks):
        transfers = list(_transfers(group))
        parted = [(rank, call) for rank, call, _ in transfers]
        may_lack_calls |= any(may_be_lost for _, _, may_be_lost in transfers)
        if comparison := _lined_up(group):
            parted[:0] = _collectives(group, comparison)
            may_lack_calls |= comparison.may_lack_calls
        if parted:
            calls += parted
            listing = ProcessGroup(group.name, "nccl", members=as_runs(group.members or ()) or None)
            for rank in group.ends:
                listings[rank].append(listing)
    by_rank = grouped(calls)
    records = [
        FlightRecord(
            _SOURCE,
            rank,
            tuple(by_rank.get(rank, ())),
            process_groups=tuple(groups),
            form="nccl_log",
            may_lack_calls=may_lack_calls,
        )
        for rank, groups in sorted(listings.items())
    ]
    return records, [_GUESSED_RANKS] if records and not logged_ranks else []
