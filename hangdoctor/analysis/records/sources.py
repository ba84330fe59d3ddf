"""Each rank's calls, from the best source that it has: its memory, a dump, the watchdog's log, or its counters."""

from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.analysis.job import Group, Job
from hangdoctor.analysis.job.recorded import RecordedRank
from hangdoctor.formats.collectives.nccl_log import parse_timeouts
from hangdoctor.model import IN_MEMORY, Collective, FlightRecord, ProcessGroup, RecordSource


def _from_counters(group: ProcessGroup) -> Iterator[Collective]:
    """The call that the numbers stand at. Its operation is known only where it is also the last that was queued."""
    if group.enqueued is None or group.completed is None:
        return
    # Both begin at -1, and the first call is number 1 (torch 2.6 to 2.14).
    enqueued, completed = max(group.enqueued, 0), max(group.completed, 0)
    call = Collective(group.name, completed, "", finished=True, backend=group.backend)
    if enqueued < completed or any(word in group.last_operation.lower() for word in ("send", "recv")):
        return
    if enqueued > completed:
        call = replace(call, sequence=completed + 1, finished=False)
    if enqueued == completed + 1:
        count = group.last_elements
        call = replace(call, operation=group.last_operation, elements=(count, 0) if count else None)
    yield call


def _take(rank: RecordedRank, source: RecordSource, record: FlightRecord) -> None:
    rank.source, rank.calls = source, record.entries
    if source == "counters":
        rank.calls = tuple(call for group in record.process_groups for call in _from_counters(group))
    elif source == "memory":
        # A backend with no entries was either never used, which its counters show, or could not be read.
        unused = (call for group in record.process_groups for call in _from_counters(group) if not call.sequence)
        rank.calls = (
            *(call for call in unused if not any(e.backend == call.backend for e in record.entries)),
            *rank.calls,
        )
    # A dump of gloo lists no members, but the process's own tables do.
    for group in record.process_groups:
        if group.name not in rank.groups or not rank.groups[group.name].members:
            rank.groups[group.name] = group


def recorded_ranks(job: Job, world: Group | None, takes_files: bool) -> dict[int, RecordedRank]:
    """`takes_files`: it is the capture's only world, so dumps and logs, which name no process, are its own."""
    procs = sorted(world.members if world else (), key=lambda proc: not proc.dead)
    ranks = {proc.rank: RecordedRank(proc.rank, world, proc) for proc in procs if proc.rank is not None}
    read = [(rank, record) for rank in ranks.values() if rank.proc and (record := rank.proc.flight_record)]
    for rank, record in read:
        _take(rank, "memory" if record.entries else "counters", record)
    if not takes_files:
        return ranks
    dumps = (each for host in job.hosts for each in host.snapshot.flight_records if each.source != IN_MEMORY)
    found: list[tuple[RecordSource, FlightRecord]] = [
        ("dump", each) for each in sorted(dumps, key=lambda each: each.source)
    ]
    # A log may hold an earlier run's timeouts, so it is not set against what a process says now.
    if not read:
        lines = ((log.rank, line) for host in job.hosts for log in host.snapshot.logs for line in log.lines)
        found += [("log", each) for each in parse_timeouts(lines)]
    for source, record in found:
        if record.rank is not None:
            rank = ranks.setdefault(record.rank, RecordedRank(record.rank, world))
            if rank.source is None or (record.entries and (rank.source == "counters" or not rank.calls)):
                _take(rank, source, record)
    return ranks
