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
    """A process of the job on this host, in as much detail as a dump can be held against."""

    pid: int
    rank: int | None
    size: int | None
    began_at: float
    idents: frozenset[int]
    files: frozenset[str]
    """Those of the user's own that its stacks stand in."""
    in_memory: tuple[FlightRecord, ...] = ()


def _number(process: Process, name: str | None) -> int | None:
    text = (process.environment or {}).get(name or "", "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 8 else None


def _world_size(record: FlightRecord) -> int | None:
    worlds = (each.members for each in record.process_groups if each.description == _WORLD and each.members)
    return next(map(count_ranks, worlds), None)


def _claim(process: Process) -> tuple[int | None, int | None]:
    """Its rank and its world's size, by its variables."""
    rank, size = _number(process, standard().rank), _number(process, standard().size)
    rows = (row for row in by_launcher() if size and _number(process, row.size) == size)
    return next((_number(process, row.rank) for row in rows), None) if rank is None else rank, size


def _numbered_by_node(job: list[Process]) -> set[int | None]:
    """The variables of a launcher, and those that its spawned ranks inherit, may count nodes and not ranks."""
    claims = {process.pid: _claim(process) for process in job}
    found: set[int | None] = set()
    for child in job:
        if child.parent in claims and claims[child.pid][0] is not None:
            if claims[child.pid] != claims[child.parent]:
                found.add(child.parent)
            elif "--multiprocessing-fork" in child.command:
                found |= {pid for pid, claim in claims.items() if claim == claims[child.pid]}
    return found


def _member(snapshot: Snapshot, process: Process, trusted: bool) -> Member:
    rank, size = _claim(process) if trusted else (None, None)
    in_memory = tuple(each for each in snapshot.flight_records if each.pid == process.pid)
    stacks = {sample.stack for thread in process.threads for sample in thread.samples if sample.stack is not None}
    files = {frame.file for number in stacks for frame in snapshot.stacks[number] if frame.file}
    return Member(
        process.pid or 0,
        next((each.rank for each in in_memory if each.rank is not None), rank),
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
    """An ident is an address, and so differs from process to process."""
    threads = {entry.thread for entry in record.entries}
    return any(not threads.isdisjoint(each.idents) for each in members)


def _has_other_threads(record: FlightRecord, owners: list[Member], maps: Mapping[int, Maps]) -> bool:
    """Autograd's threads have no ident in Python, but theirs too is an address in the process."""
    entries = [entry for entry in record.entries if entry.thread]
    if not entries or _has_our_thread(record, owners):
        return False
    if any(map(_is_from_main, entries)) and any(each.idents for each in owners):
        return True
    threads = {entry.thread or 0 for entry in entries}
    return all(each.pid in maps and not any(map(maps[each.pid].at, threads)) for each in owners)


def _is_same_file(first: str, second: str) -> bool:
    shorter, longer = sorted((os.path.normpath(first), os.path.normpath(second)), key=len)
    return f"/{longer}".endswith(f"/{shorter.lstrip('/')}")


def _has_other_code(record: FlightRecord, members: list[Member]) -> bool:
    """A stack that reaches the main script shares at least that file with any later stack of the program."""
    stacks = (entry.stack for entry in record.entries if _is_from_main(entry))
    theirs = {file for stack in stacks for _, file, _ in stack if not is_library(file)}
    ours = {file for each in members for file in each.files}
    return bool(theirs and ours) and not any(_is_same_file(first, second) for first in theirs for second in ours)


def _calls(entries: Iterable[Collective]) -> dict[tuple[str, str, int], tuple[str, str, bool]]:
    """Sends and receives are left out, since a batch of them shares one number."""
    return {
        (each.backend, each.group, each.sequence): (each.operation, each.sizes, each.finished)
        for each in entries
        if not each.point_to_point
    }


def _differs_from_memory(record: FlightRecord, owners: list[Member]) -> bool:
    dumped = _calls(record.entries)
    held = _calls(entry for each in owners for memory in each.in_memory for entry in memory.entries)
    newest = [{key[:2]: key[2] for key in sorted(calls)} for calls in (dumped, held)]
    return any(dumped[key] != held[key] for key in dumped.keys() & held.keys()) or any(
        newest[0][group] != newest[1][group] for group in newest[0].keys() & newest[1].keys()
    )


def _is_of_another_world(record: FlightRecord, sizes: set[int]) -> bool:
    last = max((run[1] - 1 for group in record.process_groups for run in group.members or ()), default=0)
    return bool(sizes) and (max(last, record.rank or 0) >= max(sizes) or _world_size(record) not in {None, *sizes})


def _is_older(record: FlightRecord, began_at: float, read_at: float) -> bool:
    return any(entry.age_s is not None and read_at - entry.age_s < began_at for entry in record.entries)


def passed_over(
    records: list[FlightRecord],
    members: list[Member],
    maps: Mapping[int, Maps],
    read_at: float,
    requested: Collection[str] = (),
) -> dict[str, str]:
    """Why, for the source of each that is another job's or out of date. The entries' ages are as of `read_at`."""
    proven = [each for each in records if each.source in requested or _has_our_thread(each, members)]
    sizes = set(filter(None, map(_world_size, proven)))
    by_rank: dict[int | None, list[Member]] = {}
    for member in members:
        if member.rank is not None:
            by_rank.setdefault(member.rank, []).append(member)
    # A job may number its ranks otherwise than its variables do.
    if any(each.rank not in by_rank for each in proven):
        by_rank = {rank: same for rank, same in by_rank.items() if any(each.in_memory for each in same)}
    else:
        sizes = sizes or {each.size for same in by_rank.values() for each in same if each.size}
    certain = {each.source for each in proven}

    def objection(record: FlightRecord) -> str | None:
        owners = by_rank.get(record.rank, [])
        began_at = min((each.began_at for each in owners or members), default=0)
        if record.source in requested:
            return None
        if _differs_from_memory(record, owners):
            return "the rank's memory holds other or later calls"
        if record.source in certain:
            return None
        if _is_of_another_world(record, sizes):
            return "they are of a job of another size"
        if _is_older(record, began_at - (_SLACK_HERE_S if owners else _SLACK_ELSEWHERE_S), read_at):
            return "their calls were made before the job began"
        if owners and _has_other_threads(record, owners, maps):
            return "their calls were made by another process"
        return "their calls were made by another program" if _has_other_code(record, members) else None

    found = {record.source: why for record in records if (why := objection(record))}
    # Little can be checked of another host's rank, but its dump was written together with those of this host's.
    condemned = {each.source.rstrip("0123456789") for each in records if each.source in found and each.rank in by_rank}
    for record in records:
        if record.source not in certain and record.source.rstrip("0123456789") in condemned:
            found.setdefault(record.source, "they lie among dumps that are another job's or out of date")
    return found
