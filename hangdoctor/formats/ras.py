"""The status reply of NCCL's RAS service: JSON from 2.28.7, text before."""

import re

import msgspec

from hangdoctor.model import RasCommunicator, RasRank

_READY, _IN_PROGRESS = 0, 7
_BLOCK = re.compile(r"#\d+-\d+ \(([0-9a-f]{16})\) (\w+)")
_GROUP = re.compile(r"\d+ ranks have launched up to operation (\d{1,18})")
_RANK = re.compile(
    r"Rank (\d{1,7}) (?:has launched up to operation (\d{1,18}) )?[^\n]{0,80}?-- GPU \S+ managed by process "
    r"(\d{1,8}) on node (\S+)"
)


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
                rank.rank, rank.host, rank.pid, sum(rank.collective_counts.values()),
                error=not {rank.status.init_state, rank.status.async_error} <= {_READY, _IN_PROGRESS},
            )
            for rank in each.ranks
        ]  # fmt: skip
        missing = [RasRank(rank.rank, rank.host, rank.pid, missing=True) for rank in each.missing_ranks]
        most = max((rank.launched or 0 for rank in ranks), default=None)
        found.append(
            RasCommunicator(f"{each.hash} {each.secondary_hash}".strip(), query, each.size, most, (*ranks, *missing))
        )
    return found


def _from_text(text: str, query: int) -> list[RasCommunicator]:
    ranks: dict[str, list[RasRank]] = {}
    most: dict[str, int] = {}
    name = kind = ""
    launched = None
    for line in text.splitlines():
        if block := _BLOCK.match(line.strip()):
            name, kind, launched = block[1], block[2], None
        elif name and (group := _GROUP.search(line)):
            launched = int(group[1])
            most[name] = max(most.get(name, 0), launched)
        elif name and (rank := _RANK.search(line)):
            count = int(rank[2]) if rank[2] else launched
            most[name] = max(most.get(name, 0), count or 0)
            ranks.setdefault(name, []).append(
                RasRank(int(rank[1]), rank[4], int(rank[3]), count, missing=kind == "INCOMPLETE", error=kind == "ERROR")
            )
    return [RasCommunicator(key, query, None, most[key] or None, tuple(ranks.get(key, ()))) for key in most]
