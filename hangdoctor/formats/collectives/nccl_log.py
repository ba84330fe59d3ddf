"""The lines in which torch's NCCL watchdog says which collective timed out (torch 1.10 to 2.15)."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.formats.collectives.flight_entries import group_name
from hangdoctor.model import Collective, FlightRecord, ProcessGroup

_WORK = re.compile(r"WorkNCCL\(SeqNum=(\d{1,18}), OpType=(\w{1,60})(?:, NumelIn=(\d{1,18}), NumelOut=(\d{1,18}))?")
_COUNTS = re.compile(
    r"ast enqueued (?:NCCL )?work: (-?\d{1,18}),[^\n]{0,120}? last completed (?:NCCL )?work: (-?\d{1,18})"
)
_GLOBAL_RANK = re.compile(r"\[rank(\d{1,7})\]")
_GROUP_RANK = re.compile(r"Rank (\d{1,7})\]")
_GROUP = re.compile(r"\[PG (?:ID \d{1,7} PG )?(?:GUID )?(\w{1,60}) ?(?:\(([^()]{1,100})\))?")
PATTERNS = (_WORK, _COUNTS, _GLOBAL_RANK, _GROUP_RANK, _GROUP)
"""All that is read of a line that has a call or counts."""
UNNAMED = "?"
"""Begins the name of a group that the log does not name. Only calls of one number are taken to share it."""


class _Counts(NamedTuple):
    group: str
    enqueued: int
    completed: int


def _in_their_groups(works: Collection[Collective], counts: list[_Counts]) -> list[Collective]:
    """Return a rank's calls. A call with no group gets the group of the first counts that show it to be pending."""
    nameless = sorted(work.sequence for work in works if not work.group)
    groups: dict[int, str] = {}
    for group, enqueued, completed in counts:
        if group:
            pending = slice(bisect.bisect(nameless, completed), bisect.bisect(nameless, enqueued))
            groups |= dict.fromkeys(nameless[pending], group)
            del nameless[pending]
    return [replace(work, group=work.group or groups.get(work.sequence, f"{UNNAMED}{work.sequence}")) for work in works]


def _at_rest(counts: list[_Counts], pending: dict[int, set[str]]) -> Iterator[Collective]:
    """Yield the last call of a rank that has none pending. `pending` has the groups of other ranks' calls, by number.

    Equal counts are of the line's own group. For a dump signal that is the default group, wherever the work is.
    """
    for group, enqueued, completed in dict.fromkeys(counts):
        if enqueued == completed:
            last = max(completed, 0)
            names = [name for name in pending.get(last + 1, ()) if name[0] == UNNAMED or not group]
            for name in sorted(names) or [group]:
                yield Collective(name, last, "", finished=True, backend="nccl")


def is_read(line: str) -> bool:
    """Return whether a line names a collective call, or counts a group's calls."""
    return has_calls([line]) or ("enqueued" in line and bool(_COUNTS.search(line)))


def has_calls(lines: Iterable[str]) -> bool:
    """Return whether one of the lines names a collective call."""
    return any(_WORK.search(line) for line in lines if "WorkNCCL" in line)


def _rank_of(line: str, writer: int | None) -> int | None:
    """Return the rank that a line is of. `[Rank N]` counts least, since it is only the rank within a group."""
    if named := _GLOBAL_RANK.search(line):
        return int(named[1])
    if writer is None and (named := _GROUP_RANK.search(line)):
        return int(named[1])
    return writer


def _add_work(works: dict[int, Collective], work: re.Match[str], group: str) -> None:
    """Add a call to a rank's calls, by its number. It replaces one of that number whose group is not known."""
    sequence, operation = int(work[1]), work[2]
    if sequence in works and works[sequence].group:
        return
    works[sequence] = Collective(
        group,
        sequence,
        operation,
        point_to_point=operation in ("SEND", "RECV", "COALESCED"),
        backend="nccl",
        order=len(works) - 1 if sequence in works else len(works),
        elements=(int(work[3]), int(work[4])) if work[3] else None,
    )


def _records(
    works: dict[int, dict[int, Collective]], counts: dict[int, list[_Counts]], groups: dict[str, ProcessGroup]
) -> Iterator[FlightRecord]:
    entries = {rank: _in_their_groups(calls.values(), counts[rank]) for rank, calls in works.items()}
    pending: dict[int, set[str]] = defaultdict(set)
    for call in itertools.chain.from_iterable(entries.values()):
        pending[call.sequence].add(call.group)
    for rank in sorted(works.keys() | counts.keys()):
        calls = entries.get(rank, [])
        named = tuple(groups[call.group] for call in calls if call.group in groups)
        yield FlightRecord("log", rank, entries=tuple(calls or _at_rest(counts[rank], pending)), process_groups=named)


def parse_timeouts(lines: Iterable[tuple[int | None, str]]) -> list[FlightRecord]:
    """Return a record for each rank that logs a call or counts. Each line comes with its writer's rank, if known."""
    works: dict[int, dict[int, Collective]] = defaultdict(dict)
    counts: dict[int, list[_Counts]] = defaultdict(list)
    groups: dict[str, ProcessGroup] = {}
    for writer, line in lines:
        work = _WORK.search(line) if "WorkNCCL" in line else None
        numbers = _COUNTS.search(line) if "enqueued" in line else None
        if not (work or numbers) or (rank := _rank_of(line, writer)) is None:
            continue
        group = _GROUP.search(line)
        name = group_name(group[1]) if group else ""
        if group and group[2]:
            groups[name] = ProcessGroup(name, "nccl", group[2])
        if numbers:
            counts[rank].append(_Counts(name, int(numbers[1]), int(numbers[2])))
        if work:
            _add_work(works[rank], work, name)
    return list(_records(works, counts, groups))
