"""The environment variables and titles by which libraries number their ranks and name their jobs."""

import functools
import re

from msgspec.structs import astuple

from hangdoctor.knowledge import libraries
from hangdoctor.knowledge.libraries import AnyOf, Library, RankArguments, RankRow, StandardRanks

COMMUNICATOR_THREAD = AnyOf(lambda library: library.processes.communicator_threads)
TITLE = AnyOf(lambda library: library.processes.rank_titles, r"{}(?P<numbers>(?:_[A-Z_]{2,7}\d{1,5})+)")


@functools.cache
def standard() -> StandardRanks:
    return libraries.only(lambda library: library.standard_ranks)


def arguments() -> RankArguments:
    return libraries.only(lambda library: library.rank_arguments)


@functools.cache
def by_launcher() -> tuple[RankRow, ...]:
    """Return each launcher's variables, the most trusted first. The standard variables come before all of them."""
    return libraries.rows(lambda library: library.ranks)


@functools.cache
def local_rank_variables() -> tuple[str, ...]:
    """Return the variables that may hold a local rank, the most trusted first."""
    return standard().local_rank, *(row.local_rank for row in by_launcher() if row.local_rank)


@functools.cache
def job_variables() -> tuple[str, ...]:
    """Return the variables on which a job's ranks agree, on every host."""
    return *libraries.texts(lambda library: library.job_ids), standard().port, standard().size


@functools.cache
def launch_variables() -> tuple[str, ...]:
    """Return the variables on which the ranks that one command started agree."""
    return *job_variables(), standard().address, *libraries.texts(lambda library: library.launch_ids)


def numbers_in_title(title: str) -> tuple[int, ...] | None:
    """Return the numbers in a rank's title: (1, 0) for VLLM::Worker_PP1_TP0."""
    match = TITLE.match(title)
    return tuple(map(int, re.findall(r"\d+", match["numbers"]))) if match else None


def _stored_variables(library: Library) -> list[str]:
    names = [*library.job_ids, *library.launch_ids]
    names += [name for row in library.ranks for name in (row.rank, row.size, row.local_rank) if name]
    names += astuple(library.standard_ranks) if library.standard_ranks else ()
    return [*library.variables, *map(re.escape, names)]


STORED_VARIABLE = AnyOf(_stored_variables)
"""The allow-list: no other environment variable enters a capture."""
