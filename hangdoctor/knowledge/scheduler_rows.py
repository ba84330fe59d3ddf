"""Which processes and frames belong to a scheduler, such as Ray or Dask, by the libraries' `[pool]` tables."""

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
def _schedulers() -> list[Pool]:
    return [library.pool for library in libraries.built_in() if library.pool]


@functools.lru_cache(maxsize=4096)
def work_row(file: str, function: str) -> tuple[str, WorkRow] | None:
    """Return the scheduler's name and its row for this frame, if there is one."""
    frame = Frame(function, file)
    return next(((pool.name, row) for pool in _schedulers() for row in pool.work if row.matches(frame)), None)


def pool_named(name: str) -> Pool | None:
    return next((pool for pool in _schedulers() if pool.name == name), None)


def _search(text: str | None, subjects: Collection[str], group: int | str = 0) -> str | None:
    """Return a group of the pattern's first match among the subjects."""
    if not text:
        return None
    return next((match[group] for match in map(pattern(text).search, subjects) if match), None)


def place_of(command: Sequence[str], open_paths: Collection[str]) -> Place | None:
    """Return a process's part in a cluster. Daemons are tried first, by command: one has every worker's log open."""
    command_start = [" ".join(command[:3])]
    for pool in _schedulers():
        if not (folder := _search(pool.folder, open_paths)):
            continue
        signs: tuple[tuple[PoolPart, str | None, Collection[str]], ...] = (
            ("node", pool.node_command, command_start),
            ("daemon", pool.daemon_command, command_start),
            ("client", pool.client_file, open_paths),
            ("worker", pool.worker_file, open_paths),
        )
        for part, text, subjects in signs:
            if _search(text, subjects):
                job = _search(pool.job_file, open_paths, "job") if part in ("client", "worker") else None
                return Place(PoolMember(pool.name, part, job), folder)
    return None


def may_belong(open_paths: Collection[str]) -> bool:
    return any(_search(pool.folder, open_paths) for pool in _schedulers())
