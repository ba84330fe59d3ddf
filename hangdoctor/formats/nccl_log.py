"""The lines in which torch's NCCL watchdog says which collective timed out (torch 1.10 to 2.15)."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from hangdoctor.model import Collective

_WORK = re.compile(r"WorkNCCL\((?:SeqNum=(\d{1,18}), )?OpType=(\w{1,60})(?:, NumelIn=(\d{1,18}), NumelOut=(\d{1,18}))?")
_COUNTS = re.compile(r"ast enqueued (?:NCCL )?work: (-?\d{1,18}), last completed (?:NCCL )?work: (-?\d{1,18})")
_GLOBAL_RANK = re.compile(r"\[rank(\d{1,7})\]")
_GROUP_RANK = re.compile(r"Rank (\d{1,7})\]")
_GROUP = re.compile(r"\[PG (?:ID \d{1,7} PG GUID )?(\w{1,60})")


class Timeouts(NamedTuple):
    pending: dict[int, Collective]
    """By rank."""
    idle: set[int]
    """Ranks that were told of a timeout while they had nothing pending."""


def parse_timeouts(lines: Iterable[tuple[int | None, str]]) -> Timeouts:
    """Each line comes with its writer's rank, where that is known. `[Rank N]` is only the rank within a group."""
    works: dict[int, re.Match[str]] = {}
    groups: dict[int, str] = {}
    idle = set()
    for writer, line in lines:
        work, counts = (
            _WORK.search(line) if "WorkNCCL" in line else None,
            _COUNTS.search(line) if "enqueued" in line else None,
        )
        if not (work or counts):
            continue
        named = _GLOBAL_RANK.search(line) or (_GROUP_RANK.search(line) if writer is None else None)
        if (rank := int(named[1]) if named else writer) is None:
            continue
        if work and work[1]:
            works.setdefault(rank, work)
        if counts and counts[1] == counts[2]:
            idle.add(rank)
        elif group := _GROUP.search(line):
            groups.setdefault(rank, group[1])
    pending = {
        rank: Collective(
            groups.get(rank, ""),
            int(work[1]),
            work[2],
            f"{work[3]} elements" if work[3] else "",
            point_to_point=work[2] in ("SEND", "RECV", "COALESCED"),
        )
        for rank, work in works.items()
    }
    return Timeouts(pending, idle - pending.keys())
