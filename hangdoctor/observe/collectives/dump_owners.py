"""Which Flight Recorder dumps are this job's. All of a user's jobs write to one path, and a dump names none of them."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from hangdoctor.knowledge.paths import is_library
from hangdoctor.knowledge.ranks import by_launcher, standard
from hangdoctor.model import Collective, FlightRecord, Process, Snapshot, count_ranks
from hangdoctor.observe.memory.reader import Maps

# A process's age is counted in ticks, and another host's entries are by another clock.
_SLACK_HERE_S, _SLACK_ELSEWHERE_S = 2, 60
_WORLD = "default_pg"


class Member(NamedTuple):
    """A process of the job on this host, with all that a dump can be compared against."""

    pid: int
    rank: int | None
    size: int | None
    began_at: float
    idents: frozenset[int]
    files: frozenset[str]
    """The user's own files in the process's stacks."""
    in_memory: tuple[FlightRecord, ...] = ()


_ByRank = dict[int | None, list[Member]]


def _number(process: Process, name: str | None) -> int | None:
    text = (process.environment or {}).get(name or "", "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 8 else None


def _world_size(record: FlightRecord) -> int | None:
    worlds = (group.members for group in record.process_groups if group.description == _WORLD and group.members)
    return next(map(count_ranks, worlds), None)


def _claim(process: Process) -> tuple[int | None, int | None]:
    """Return the process's rank and its world's size, as its variables give them."""
    rank, size = _number(process, standard().rank), _number(process, standard().size)
    if rank is None and size:
        rank = next((_number(process, row.rank) for row in by_launcher() if _number(process, row.size) == size), None)
    return rank, size


def _numbered_by_node(job: list[Process]) -> set[int | None]:
    """Return the PIDs whose variables may count nodes and not ranks: a launcher, and the ranks that it spawns."""
    claims = {process.pid: _claim(process) for process in job}
    pids: set[int | None] = set()
    for child in job:
        if child.parent in claims and claims[child.pid][0] is not None:
            if claims[child.pid] != claims[child.parent]:
                pids.add(child.parent)
            elif "--multiprocessing-fork" in child.command:
                pids |= {pid for pid, claim in claims.items() if claim == claims[child.pid]}
    return pids


def _member(snapshot: Snapshot, process: Process, trusted: bool) -> Member:
    rank, size = _claim(process) if trusted else (None, None)
    in_memory = tuple(record for record in snapshot.flight_records if record.pid == process.pid)
    stacks = {sample.stack for thread in process.threads for sample in thread.samples if sample.stack is not None}
    files = {frame.file for number in stacks for frame in snapshot.stacks[number] if frame.file}
    return Member(
        process.pid or 0,
        next((record.rank for record in in_memory if record.rank is not None), rank),
        next(filter(None, map(_world_size, in_memory)), size),
        (snapshot.started_at or 0) - (process.age_s or 0),
        frozenset(thread.ident for thread in process.threads if thread.ident),
        frozenset(file for file in files if not is_library(file)),
        in_memory,
    )


def members_of(snapshot: Snapshot, job: list[Process]) -> list[Member]:
    doubted = _numbered_by_node(job)
    return [_member(snapshot, process, process.pid not in doubted) for process in job if process.pid]


def _is_from_main(entry: Collective) -> bool:
    return any(function == "<module>" for function, _, _ in entry.stack)


def _has_our_thread(record: FlightRecord, members: Iterable[Member]) -> bool:
    """Return whether a member's thread made an entry. An ident is an address, so it differs between processes."""
    threads = {entry.thread for entry in record.entries}
    return any(not threads.isdisjoint(member.idents) for member in members)


def _has_other_threads(record: FlightRecord, owners: list[Member], maps: Mapping[int, Maps]) -> bool:
    """Return whether the entries were made by threads that are not the owners'."""
    entries = [entry for entry in record.entries if entry.thread]
    if not entries or _has_our_thread(record, owners):
        return False
    if any(map(_is_from_main, entries)) and any(owner.idents for owner in owners):
        return True
    # Autograd's threads have no ident in Python, but their ids too are addresses in the process.
    threads = {entry.thread or 0 for entry in entries}
    return all(owner.pid in maps and not any(map(maps[owner.pid].at, threads)) for owner in owners)


def _is_same_file(first: str, second: str) -> bool:
    shorter, longer = sorted((os.path.normpath(first), os.path.normpath(second)), key=len)
    return f"/{longer}".endswith(f"/{shorter.lstrip('/')}")


def _has_other_code(record: FlightRecord, members: list[Member]) -> bool:
    """Return whether the stacks from a main script share no file with the members', as one program's would."""
    stacks = (entry.stack for entry in record.entries if _is_from_main(entry))
    theirs = {file for stack in stacks for _, file, _ in stack if not is_library(file)}
    ours = {file for member in members for file in member.files}
    return bool(theirs and ours) and not any(_is_same_file(first, second) for first in theirs for second in ours)


def _calls(entries: Iterable[Collective]) -> dict[tuple[str, str, int], tuple[str, str, bool]]:
    """Return the collectives by backend, group and number. Sends and receives are left out: a batch has one number."""
    return {
        (entry.backend, entry.group, entry.sequence): (entry.operation, entry.sizes, entry.finished)
        for entry in entries
        if not entry.point_to_point
    }


def _differs_from_memory(record: FlightRecord, owners: list[Member]) -> bool:
    """Return whether the dump and the rank's memory disagree on a call, or on which call of a group is the newest."""
    dumped = _calls(record.entries)
    held = _calls(entry for owner in owners for memory in owner.in_memory for entry in memory.entries)
    if any(dumped[key] != held[key] for key in dumped.keys() & held.keys()):
        return True
    last_dumped, last_held = ({key[:2]: key[2] for key in sorted(calls)} for calls in (dumped, held))
    return any(last_dumped[group] != last_held[group] for group in last_dumped.keys() & last_held.keys())


def _is_of_another_world(record: FlightRecord, sizes: set[int]) -> bool:
    last = max((run[1] - 1 for group in record.process_groups for run in group.members or ()), default=0)
    return bool(sizes) and (max(last, record.rank or 0) >= max(sizes) or _world_size(record) not in {None, *sizes})


def _ranks_and_sizes(members: list[Member], proven: list[FlightRecord]) -> tuple[_ByRank, set[int]]:
    """Return the members whose ranks can be trusted, and the sizes of the job's world. `proven` are the job's own."""
    sizes = set(filter(None, map(_world_size, proven)))
    by_rank: _ByRank = {}
    for member in members:
        if member.rank is not None:
            by_rank.setdefault(member.rank, []).append(member)
    # A job may number its ranks otherwise than its variables do.
    if any(record.rank not in by_rank for record in proven):
        return {rank: owners for rank, owners in by_rank.items() if any(owner.in_memory for owner in owners)}, sizes
    return by_rank, sizes or {owner.size for owners in by_rank.values() for owner in owners if owner.size}


def reasons_to_skip(
    records: list[FlightRecord],
    members: list[Member],
    maps: Mapping[int, Maps],
    read_at: float,
    requested: Collection[str] = (),
) -> dict[str, str]:
    """Return a reason for each dump, by source, that is another job's or out of date. Ages are as of `read_at`."""
    proven = [record for record in records if record.source in requested or _has_our_thread(record, members)]
    by_rank, sizes = _ranks_and_sizes(members, proven)
    certain = {record.source for record in proven}

    def objection(record: FlightRecord) -> str | None:
        owners = by_rank.get(record.rank, [])
        began_at = min((member.began_at for member in owners or members), default=0)
        if record.source in requested:
            return None
        if _differs_from_memory(record, owners):
            return "the rank's memory holds other or later calls"
        if record.source in certain:
            return None
        if _is_of_another_world(record, sizes):
            return "they are from a job of another size"
        earliest = began_at - (_SLACK_HERE_S if owners else _SLACK_ELSEWHERE_S)
        if any(entry.age_s is not None and read_at - entry.age_s < earliest for entry in record.entries):
            return "their calls were made before the job began"
        if owners and _has_other_threads(record, owners, maps):
            return "their calls were made by another process"
        return "their calls were made by another program" if _has_other_code(record, members) else None

    reasons = {record.source: why for record in records if (why := objection(record))}
    # Little can be checked of another host's rank, but its dump was written together with this host's dumps.
    prefixes = {record.source: record.source.rstrip("0123456789") for record in records}
    rejected = {prefixes[record.source] for record in records if record.source in reasons and record.rank in by_rank}
    for record in records:
        if record.source not in certain and prefixes[record.source] in rejected:
            reasons.setdefault(record.source, "they are among dumps that are another job's or out of date")
    return reasons


def is_any_confirmed(records: list[FlightRecord], members: list[Member], requested: Collection[str]) -> bool:
    """Return whether one of the dumps that were not skipped is seen to be this job's, and not just to look like it."""
    in_memory = {member.rank for member in members if any(record.entries for record in member.in_memory)}
    ranks = {member.rank for member in members}
    with_threads = (record for record in records if any(entry.thread for entry in record.entries))
    if any(record.rank in ranks or _has_our_thread(record, members) for record in with_threads):
        return True
    return any(record.source in requested or record.rank in in_memory for record in records)
