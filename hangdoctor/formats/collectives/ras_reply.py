"""The status reply of NCCL's RAS service: JSON from 2.28.7, text before."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from hangdoctor.model import RasCommunicator, RasCount, RasRank

_READY, _IN_PROGRESS = 0, 7
# As src/ras/client_support.cc prints them in 2.24 to 2.30, and as the user guide's samples do.
_BLOCK = re.compile(r"#\d{1,7}-\d{1,7} \(([0-9a-f]{16})\) (\w+)")
_OPERATION = re.compile(r"Communicator ranks have different (?:(\w{1,40}) operation counts|status)")
_LAUNCHED = r"(?:launched up to operation (?P<launched>\d{1,18})|(?P<never>not launched any))"
_GROUP = re.compile(rf"(?P<size>\d{{1,7}}) ranks have {_LAUNCHED}")
_RANK = re.compile(rf"Rank (?P<rank>\d{{1,7}}) (?:has {_LAUNCHED})?[^\n]{{0,120}}?-- ")
_PROCESS = re.compile(r"[Pp]rocess (\d{1,8}) on node (\S+)")
_MISSING = re.compile(r"The missing ranks?: ([\d, ]{1,400})")
_SECTION = ("Errors", "Warnings", "TIMEOUT", "INCOMPLETE", "DEAD")


class _Status(msgspec.Struct):
    init_state: int = _READY
    async_error: int = _READY


class _Rank(msgspec.Struct):
    rank: int
    host: str | None = None
    pid: int | None = None
    status: _Status = msgspec.field(default_factory=_Status)
    collective_counts: dict[str, int] = {}


class _Communicator(msgspec.Struct):
    hash: str
    secondary_hash: str = ""
    size: int | None = None
    ranks: list[_Rank] = []
    missing_ranks: list[_Rank] = []


class _Reply(msgspec.Struct):
    communicators: list[_Communicator]


def parse_ras(text: str, query: int = 0) -> list[RasCommunicator]:
    return _from_json(text, query) if text.lstrip().startswith("{") else _from_text(text, query)


def _differing_counts(ranks: list[_Rank]) -> tuple[RasCount, ...]:
    found = []
    for operation in sorted({name for rank in ranks for name in rank.collective_counts}):
        by_count: dict[int, list[int]] = defaultdict(list)
        for rank in ranks:
            by_count[rank.collective_counts.get(operation, 0)].append(rank.rank)
        if len(by_count) > 1:
            found += [RasCount(operation, count, len(each), tuple(each)) for count, each in sorted(by_count.items())]
    return tuple(found)


def _from_json(text: str, query: int) -> list[RasCommunicator]:
    # 2.28.7 and 2.28.9 leave out a comma, just where a rank is missing.
    mended = re.sub(r'("nvml_dev": ?\d{1,4})(\s{0,40}")', r"\1,\2", text)
    try:
        reply = msgspec.json.decode(mended, type=_Reply)
    except (msgspec.DecodeError, RecursionError):
        return []
    found = []
    for each in reply.communicators:
        ranks = [
            RasRank(
                rank.rank, rank.host, rank.pid,
                error=not {rank.status.init_state, rank.status.async_error} <= {_READY, _IN_PROGRESS},
            )
            for rank in each.ranks
        ]  # fmt: skip
        missing = [RasRank(rank.rank, rank.host, rank.pid, missing=True) for rank in each.missing_ranks]
        name, counts = f"{each.hash} {each.secondary_hash}".strip(), _differing_counts(each.ranks)
        found.append(RasCommunicator(name, query, each.size, ranks=(*ranks, *missing), counts=counts))
    return found


@dataclass
class _Text:
    """What the blocks about one communicator say."""

    ranks: dict[int, RasRank] = field(default_factory=dict)
    counts: dict[tuple[str, int], tuple[int, list[int]]] = field(default_factory=dict)
    """By operation and count: how many ranks have it, and those that are listed."""

    def communicator(self, name: str, query: int) -> RasCommunicator:
        counts = tuple(RasCount(*key, size, tuple(listed)) for key, (size, listed) in self.counts.items())
        answering = sum(each.size for each in counts if each.operation == counts[0].operation)
        size = answering and answering + sum(each.missing for each in self.ranks.values())
        return RasCommunicator(name, query, size or None, ranks=tuple(self.ranks.values()), counts=counts)


def _from_text(text: str, query: int) -> list[RasCommunicator]:
    if not _BLOCK.search(text):
        return []
    found: dict[str, _Text] = defaultdict(_Text)
    block, kind, operation, listed = _Text(), "", "", list[int]()
    lost: list[tuple[str | None, int | None]] = []
    for line in map(str.strip, text.splitlines()):
        process = _PROCESS.search(line)
        pid, host = (int(process[1]), process[2]) if process else (None, None)
        if start := _BLOCK.match(line):
            block, kind, operation, listed = found[start[1]], start[2], "", []
        elif line in _SECTION:
            block, kind = _Text(), line
        elif named := _OPERATION.match(line):
            operation, listed = (named[1] or "").replace("collective", ""), []
        elif group := _GROUP.match(line):
            block.counts[operation, int(group["launched"] or 0)] = int(group["size"]), (listed := [])
        elif rank := _RANK.match(line):
            number = int(rank["rank"])
            if rank["launched"] or rank["never"]:
                block.counts[operation, int(rank["launched"] or 0)] = 1, (listed := [])
            listed.append(number)
            block.ranks.setdefault(
                number, RasRank(number, host, pid, missing=kind == "INCOMPLETE", error=kind == "ERROR")
            )
        elif missing := _MISSING.match(line):
            numbers = [int(each) for each in re.findall(r"\d{1,7}", missing[1])]
            # Its process is named in a section of its own, and only one of each can be paired.
            host, pid = lost[0] if len(set(lost)) == len(numbers) == 1 else (None, None)
            block.ranks |= {number: RasRank(number, host, pid, missing=True) for number in numbers}
        elif process and kind in ("INCOMPLETE", "DEAD"):
            lost.append((host, pid))
    return [each.communicator(name, query) for name, each in found.items()]
