"""Lines up the ranks' records of their collectives, from the best source of each: torch's, or NCCL's own."""

from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.analysis.job import Group, Job, ProcessNode, RecordedGroup, RecordedRank
from hangdoctor.analysis.records import communicators, ras_counts
from hangdoctor.analysis.records.lining_up import line_up
from hangdoctor.formats.collectives.nccl_log import parse_timeouts
from hangdoctor.model import IN_MEMORY, Collective, FlightRecord, ProcessGroup, RecordSource


def _from_counters(group: ProcessGroup) -> Iterator[Collective]:
    """Yield the call that the counters are at, if any. Its operation is known only if it is the last one queued."""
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
    """Make the record the source of the rank's calls and groups."""
    rank.source, rank.calls = source, record.entries
    if source == "counters":
        rank.calls = tuple(call for group in record.process_groups for call in _from_counters(group))
    elif source == "memory":
        # A backend with no entries was either never used, which its counters show, or could not be read.
        with_entries = {entry.backend for entry in record.entries}
        without_entries = [group for group in record.process_groups if group.backend not in with_entries]
        never_used = [call for group in without_entries for call in _from_counters(group) if not call.sequence]
        rank.calls = (*never_used, *record.entries) if never_used else record.entries
    # A dump of gloo lists no members, but the process's own tables do.
    for group in record.process_groups:
        if group.name not in rank.groups or not rank.groups[group.name].members:
            rank.groups[group.name] = group


def _read_from_memory(world: Group | None) -> dict[int, RecordedRank]:
    """Return the world's numbered ranks, with the calls that were read from their processes."""
    # Of two processes with one rank, the living process comes last and is kept.
    procs = sorted(world.members if world else (), key=lambda proc: not proc.dead)
    ranks = {proc.rank: RecordedRank(proc.rank, world, proc) for proc in procs if proc.rank is not None}
    for rank in ranks.values():
        if rank.proc and (record := rank.proc.flight_record):
            _take(rank, "memory" if record.entries else "counters", record)
    return ranks


def _add_dumps_and_logs(job: Job, world: Group | None, ranks: dict[int, RecordedRank]) -> None:
    """Add the ranks of which only a dump or a log tells, and fill in the ranks whose processes told less."""
    dumps = [record for host in job.hosts for record in host.snapshot.flight_records if record.source != IN_MEMORY]
    dumps.sort(key=lambda dump: (dump.form, dump.source))
    records: list[tuple[RecordSource, FlightRecord]] = [(dump.form, dump) for dump in dumps]
    # A log may hold an earlier run's timeouts, so it is not set against what a process says now.
    if not any(rank.source for rank in ranks.values()):
        lines = ((log.rank, line) for host in job.hosts for log in host.snapshot.logs for line in log.lines)
        records += [("log", record) for record in parse_timeouts(lines)]
    for source, record in records:
        if record.rank is not None:
            rank = ranks.setdefault(record.rank, RecordedRank(record.rank, world))
            lacks_entries = rank.source == "counters" or not rank.calls
            if rank.source is None or (record.entries and lacks_entries):
                _take(rank, source, record)


def arrange(job: Job) -> tuple[list[RecordedGroup], dict[ProcessNode, RecordedRank]]:
    """Return the groups that have a collective pending, and the records of each process that is a rank."""
    groups: list[RecordedGroup] = []
    by_process: dict[ProcessNode, RecordedRank] = {}
    is_only_world = len(job.groups) <= 1
    for world in (*job.groups,) or (None,):
        ranks = _read_from_memory(world)
        # Dumps, logs and RAS replies name no process, so with several worlds it is not known whose they are.
        if is_only_world:
            _add_dumps_and_logs(job, world, ranks)
        pending = line_up(ranks)
        pending += communicators.line_up(ranks, pending)
        if is_only_world and not any(group.source in ("memory", "dump", "communicators") for group in pending):
            pending = ras_counts.line_up(job, ranks) or pending
        groups += pending
        by_process |= {rank.proc: rank for rank in ranks.values() if rank.proc}
    return groups, by_process
