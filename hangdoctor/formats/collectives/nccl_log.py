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
"""All that is read of a line that has one of the first two."""
UNNAMED = "?"
"""Begins the name of a group that the log does not name. Only calls of one number are taken to share it."""


class _Counts(NamedTuple):
    group: str
    enqueued: int
    completed: int


def _in_their_groups(works: Collection[Collective], counts: list[_Counts]) -> list[Collective]:
    """Return a rank's calls. One with no group gets that of the first counts that show it to be pending."""
    nameless = sorted(work.sequence for work in works if not work.group)
    groups: dict[int, str] = {}
    for group, enqueued, completed in counts:
        if group:
            pending = slice(bisect.bisect(nameless, completed), bisect.bisect(nameless, enqueued))
            groups |= dict.fromkeys(nameless[pending], group)
            del nameless[pending]
    return [replace(work, group=work.group or groups.get(work.sequence, f"{UNNAMED}{work.sequence}")) for work in works]


def _at_rest(counts: list[_Counts], pending: dict[int, set[str]]) -> Iterator[Collective]:
    """Equal counts are those of the line's own group: for a dump signal the default one, wherever the work is."""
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


def parse_timeouts(lines: Iterable[tuple[int | None, str]]) -> list[FlightRecord]:
    """Each line comes with its writer's rank, where that is known. `[Rank N]` is only the rank within a group."""
    works: dict[int, dict[int, Collective]] = defaultdict(dict)
    counts: dict[int, list[_Counts]] = defaultdict(list)
    groups: dict[str, ProcessGroup] = {}
    for writer, line in lines:
        work = _WORK.search(line) if "WorkNCCL" in line else None
        numbers = _COUNTS.search(line) if "enqueued" in line else None
        if not (work or numbers):
            continue
        named = _GLOBAL_RANK.search(line) or (_GROUP_RANK.search(line) if writer is None else None)
        if (rank := int(named[1]) if named else writer) is None:
            continue
        group = _GROUP.search(line)
        name = group_name(group[1]) if group else ""
        if group and group[2]:
            groups[name] = ProcessGroup(name, "nccl", group[2])
        if numbers:
            counts[rank].append(_Counts(name, int(numbers[1]), int(numbers[2])))
        if work and not (int(work[1]) in works[rank] and works[rank][int(work[1])].group):
            works[rank][int(work[1])] = Collective(
                name,
                int(work[1]),
                work[2],
                point_to_point=work[2] in ("SEND", "RECV", "COALESCED"),
                backend="nccl",
                order=len(works[rank]) - (int(work[1]) in works[rank]),
                elements=(int(work[3]), int(work[4])) if work[3] else None,
            )
    entries = {rank: _in_their_groups(own.values(), counts[rank]) for rank, own in works.items()}
    pending: dict[int, set[str]] = defaultdict(set)
    for call in itertools.chain.from_iterable(entries.values()):
        pending[call.sequence].add(call.group)
    return [
        FlightRecord(
            "log",
            rank,
            entries=tuple(entries.get(rank) or _at_rest(counts[rank], pending)),
            process_groups=tuple(groups[each.group] for each in entries.get(rank, ()) if each.group in groups),
        )
        for rank in sorted(works.keys() | counts.keys())
    ]
