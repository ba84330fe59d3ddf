"""What the Flight Recorder, NCCL's RAS service and the watchdog's timeout lines say of each rank's collectives."""

from collections import defaultdict
from collections.abc import Iterator

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.job import Job
from hangdoctor.formats.nccl_log import parse_timeouts
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Cause, Collective, Culprit, FlightRecord, RasCommunicator

# Sizes may differ between ranks for the rest, as for all_to_all and scatter.
_EQUAL_SIZES = ("allreduce", "broadcast", "reducescatter", "reduce")
_BETTER_THAN_STACKS: frozenset[Cause] = GPU_SYMPTOMS | {"rank_mismatch"}


def _shape(entry: Collective) -> tuple[str, ...]:
    """What must be equal on every rank."""
    sized = entry.operation.lower().replace("_", "").startswith(_EQUAL_SIZES) and entry.sizes
    return (entry.operation, entry.sizes, entry.dtypes) if sized else (entry.operation,)


def _call(shape: tuple[str, ...]) -> Fact:
    return fact("word.operation", operation=shape[0], shape=" ".join(shape[1:]).strip() or None)


def _mismatch(source: Fact, entries: dict[int, Collective]) -> Finding | None:
    """`entries` has one group's one sequence number, by rank."""
    shapes: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, entry in sorted(entries.items()):
        shapes[_shape(entry)].append(rank)
    if len(shapes) < 2:
        return None
    ordered = sorted(shapes.items(), key=lambda item: (len(item[1]), item[0]))
    rank = ordered[0][1][0]
    odd = entries[rank]
    function, file, line = next((frame for frame in odd.stack if not is_library(frame[1])), (None, None, None))
    calls = [fact("word.ranks_call", ranks=ranks, call=_call(shape)) for shape, ranks in ordered[:4]]
    return Finding(
        fact("finding.calls_differ", source=source, sequence=odd.sequence, group=odd.group or "?", calls=calls),
        "rank_mismatch",
        "collective",
        Culprit(rank=rank, file=file, line=line, function=function),
        True,
        replaces=_BETTER_THAN_STACKS,
    )


def _first_pending(name: str, records: dict[int, FlightRecord]) -> Finding | None:
    calls = {
        rank: {e.sequence: e for e in record.entries if e.group == name and not e.point_to_point}
        for rank, record in records.items()
    }
    pending = [sequence for own in calls.values() for sequence, entry in own.items() if not entry.finished]
    if not pending:
        return None
    sequence = min(pending)
    entries = {rank: own[sequence] for rank, own in calls.items() if sequence in own}
    if mismatch := _mismatch(fact("word.flight_recorder"), entries):
        return mismatch
    listed_members = next((record.groups[name] for record in records.values() if record.groups.get(name)), ())
    members = set(listed_members) or {rank for rank, own in calls.items() if own}
    call = fact("word.collective", sequence=sequence, group=name, call=_call(_shape(next(iter(entries.values())))))
    if behind := sorted(rank for rank in members & records.keys() if max(calls[rank], default=-1) < sequence):
        other = next((e for e in records[behind[0]].entries if not e.finished and e.group != name), None)
        elsewhere = other and fact("word.waits_elsewhere", operation=other.operation, group=other.group)
        found = fact("finding.never_started", ranks=behind, call=call, elsewhere=elsewhere)
        return Finding(found, "unknown", "collective", Culprit(rank=behind[0]), replaces=GPU_SYMPTOMS)
    if absent := members - records.keys():
        return Finding(fact("finding.no_dump", call=call, ranks=absent), "unknown", "collective")
    found = fact("finding.did_not_end", ranks=list(entries), call=call)
    return Finding(found, "transport" if listed_members else "unknown", "collective")


def _of_flight_records(job: Job) -> Iterator[Finding]:
    records = {each.rank: each for host in job.hosts for each in host.snapshot.flight_records if each.rank is not None}
    names = sorted({entry.group for record in records.values() for entry in record.entries if not entry.finished})
    found = [finding for name in names[:256] if (finding := _first_pending(name, records))]
    # A rank that is behind in one group because it waits in another is a victim, unless all who are behind wait.
    outside = [
        each for each in found if each.blame and not any(not e.finished for e in records[each.blame.rank or 0].entries)
    ]
    crossed = [each for each in found if each.blame and each.cause == "unknown"]
    if not outside and len(crossed) > 1:
        found.insert(0, crossed[0]._replace(cause="rank_mismatch", replaces=_BETTER_THAN_STACKS))
    yield from sorted(found, key=lambda each: (each.cause != "rank_mismatch", each not in outside, each.blame is None))[
        :3
    ]


def _of_timeouts(job: Job) -> Iterator[Finding]:
    pending, idle = parse_timeouts(
        (log.rank, line) for host in job.hosts for log in host.snapshot.logs for line in log.lines
    )
    by_number: dict[tuple[str, int], dict[int, Collective]] = defaultdict(dict)
    for rank, entry in pending.items():
        if not entry.point_to_point:
            by_number[entry.group, entry.sequence][rank] = entry
    yield from filter(None, (_mismatch(fact("word.watchdog_log"), entries) for _, entries in sorted(by_number.items())))
    if idle and pending:
        found = fact("finding.none_pending", idle=idle, pending=list(pending))
        yield Finding(found, "unknown", "collective", Culprit(rank=min(idle)), True, observed=False)


def _of_ras(replies: list[RasCommunicator]) -> Iterator[Finding]:
    """Counts are launches, and differ for a moment in any healthy job, so only those that stay the same count."""
    last = replies[-1]
    for rank in last.ranks:
        blame = Culprit(rank.host, rank.rank, rank.pid)
        if rank.missing:
            yield Finding(
                fact("finding.ras_silent", rank=rank.rank, pid=rank.pid, host=str(rank.host)),
                "rank_exited",
                "collective",
                blame,
                replaces=GPU_SYMPTOMS,
                observed=False,
            )
        elif rank.error:
            yield Finding(
                fact("finding.ras_error", rank=rank.rank, host=str(rank.host)),
                "transport",
                "collective",
                blame,
                replaces=GPU_SYMPTOMS,
            )
    behind = [rank for rank in last.ranks if rank.launched is not None and rank.launched < (last.most_launched or 0)]
    if behind and (len(replies) == 1 or replies[0].ranks == last.ranks):
        first = min(behind, key=lambda rank: rank.launched or 0)
        ranks = [each.rank for each in behind]
        found = fact("finding.ras_behind", ranks=ranks, launched=first.launched, most=last.most_launched)
        yield Finding(found, "unknown", "collective", Culprit(first.host, first.rank, first.pid), replaces=GPU_SYMPTOMS)


def find(job: Job) -> Iterator[Finding]:
    yield from _of_flight_records(job)
    yield from _of_timeouts(job)
    replies: dict[str, list[RasCommunicator]] = defaultdict(list)
    for reply in next((host.snapshot.ras for host in job.hosts if host.snapshot.ras), ()):
        replies[reply.name].append(reply)
    # Ranks are numbered within a communicator, and only in the largest is that the job's own numbering.
    if largest := max(replies.values(), key=lambda each: each[-1].size or 0, default=None):
        yield from list(_of_ras(largest))[:3]
