"""Which processes and frames belong to a pool of workers, by the libraries' `[pool]` tables."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hangdoctor.knowledge import libraries
from hangdoctor.knowledge.libraries import Pool, WorkRow
from hangdoctor.knowledge.rows import pattern
from hangdoctor.model import Frame, PoolMember, PoolPart


class Place(NamedTuple):
    member: PoolMember
    folder: str
    """All the processes of one cluster on a host keep their logs there."""


@functools.cache
def _pools() -> list[Pool]:
    return [library.pool for library in libraries.built_in() if library.pool]


@functools.lru_cache(maxsize=4096)
def work_row(file: str, function: str) -> tuple[str, WorkRow] | None:
    """With the name of its pool."""
    frame = Frame(function, file)
    return next(((pool.name, row) for pool in _pools() for row in pool.work if row.matches(frame)), None)


def pool_named(name: str) -> Pool | None:
    return next((pool for pool in _pools() if pool.name == name), None)


def _search(text: str | None, among: Collection[str], group: int | str = 0) -> str | None:
    found = (pattern(text).search(each) for each in among) if text else ()
    return next((each[group] for each in found if each), None)


def place_of(command: Sequence[str], open_paths: Collection[str]) -> Place | None:
    """Daemons are told first, and by their commands, since one of them has every worker's log open."""
    start = [" ".join(command[:3])]
    for pool in _pools():
        if folder := _search(pool.folder, open_paths):
            signs: tuple[tuple[PoolPart, str | None, Collection[str]], ...] = (
                ("node", pool.node_command, start),
                ("daemon", pool.daemon_command, start),
                ("client", pool.client_file, open_paths),
                ("worker", pool.worker_file, open_paths),
            )
            if part := next((part for part, text, among in signs if _search(text, among)), None):
                job = _search(pool.job_file, open_paths, "job") if part in ("client", "worker") else None
                return Place(PoolMember(pool.name, part, job), folder)
    return None


def may_belong(open_paths: Collection[str]) -> bool:
    return any(_search(pool.folder, open_paths) for pool in _pools())
