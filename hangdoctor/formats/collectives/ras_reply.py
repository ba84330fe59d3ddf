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

    @property
    def has_error(self) -> bool:
        return not {self.status.init_state, self.status.async_error} <= {_READY, _IN_PROGRESS}


class _Communicator(msgspec.Struct):
    hash: str
    secondary_hash: str = ""
    size: int | None = None
    ranks: list[_Rank] = []
    missing_ranks: list[_Rank] = []


class _Reply(msgspec.Struct):
    communicators: list[_Communicator]


def parse_ras(text: str) -> list[RasCommunicator]:
    return _from_json(text) if text.lstrip().startswith("{") else _from_text(text)


def _differing_counts(ranks: list[_Rank]) -> tuple[RasCount, ...]:
    counts = []
    for operation in sorted({name for rank in ranks for name in rank.collective_counts}):
        by_count: dict[int, list[int]] = defaultdict(list)
        for rank in ranks:
            by_count[rank.collective_counts.get(operation, 0)].append(rank.rank)
        if len(by_count) > 1:
            counts += [RasCount(operation, count, len(same), tuple(same)) for count, same in sorted(by_count.items())]
    return tuple(counts)


def _communicator(sent: _Communicator) -> RasCommunicator:
    ranks = [RasRank(rank.rank, rank.host, rank.pid, error=rank.has_error) for rank in sent.ranks]
    ranks += [RasRank(rank.rank, rank.host, rank.pid, missing=True) for rank in sent.missing_ranks]
    name = f"{sent.hash} {sent.secondary_hash}".strip()
    return RasCommunicator(name, sent.size, ranks=tuple(ranks), counts=_differing_counts(sent.ranks))


def _from_json(text: str) -> list[RasCommunicator]:
    # 2.28.7 and 2.28.9 leave out a comma, just where a rank is missing.
    fixed = re.sub(r'("nvml_dev": ?\d{1,4})(\s{0,40}")', r"\1,\2", text)
    try:
        reply = msgspec.json.decode(fixed, type=_Reply)
    except (msgspec.DecodeError, RecursionError):
        return []
    return [_communicator(sent) for sent in reply.communicators]


@dataclass
class _Text:
    """What the text's blocks say about one communicator."""

    ranks: dict[int, RasRank] = field(default_factory=dict)
    counts: dict[tuple[str, int], tuple[int, list[int]]] = field(default_factory=dict)
    """By operation and count: how many ranks have that count, and the ranks that are listed."""

    def add_count(self, operation: str, launched: str | None, size: int) -> list[int]:
        """Note that `size` ranks have a count. Return the list that is to take those ranks."""
        listed: list[int] = []
        self.counts[operation, int(launched or 0)] = size, listed
        return listed

    def add_missing(self, text: str, lost: set[tuple[str | None, int | None]]) -> None:
        """Note missing ranks. The `lost` processes have a section of their own, so only one of each can be paired."""
        numbers = [int(number) for number in re.findall(r"\d{1,7}", text)]
        host, pid = next(iter(lost)) if len(lost) == len(numbers) == 1 else (None, None)
        self.ranks |= {number: RasRank(number, host, pid, missing=True) for number in numbers}

    def communicator(self, name: str) -> RasCommunicator:
        counts = tuple(RasCount(*key, size, tuple(listed)) for key, (size, listed) in self.counts.items())
        answering = sum(count.size for count in counts if count.operation == counts[0].operation)
        size = answering + sum(rank.missing for rank in self.ranks.values()) if answering else None
        return RasCommunicator(name, size, ranks=tuple(self.ranks.values()), counts=counts)


def _from_text(text: str) -> list[RasCommunicator]:
    if not _BLOCK.search(text):
        return []
    by_name: dict[str, _Text] = defaultdict(_Text)
    block, kind, operation, listed = _Text(), "", "", list[int]()
    lost: set[tuple[str | None, int | None]] = set()
    for line in map(str.strip, text.splitlines()):
        process = _PROCESS.search(line)
        pid, host = (int(process[1]), process[2]) if process else (None, None)
        if start := _BLOCK.match(line):
            block, kind, operation, listed = by_name[start[1]], start[2], "", []
        elif line in _SECTION:
            block, kind = _Text(), line
        elif named := _OPERATION.match(line):
            operation, listed = (named[1] or "").replace("collective", ""), []
        elif group := _GROUP.match(line):
            listed = block.add_count(operation, group["launched"], int(group["size"]))
        elif rank := _RANK.match(line):
            number = int(rank["rank"])
            if rank["launched"] or rank["never"]:
                listed = block.add_count(operation, rank["launched"], 1)
            listed.append(number)
            record = RasRank(number, host, pid, missing=kind == "INCOMPLETE", error=kind == "ERROR")
            block.ranks.setdefault(number, record)
        elif missing := _MISSING.match(line):
            block.add_missing(missing[1], lost)
        elif process and kind in ("INCOMPLETE", "DEAD"):
            lost.add((host, pid))
    return [block.communicator(name) for name, block in by_name.items()]
