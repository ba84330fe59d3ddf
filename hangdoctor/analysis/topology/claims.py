"""The rank that a process claims by its arguments, its environment or its title."""

import re

from hangdoctor.analysis.job import ProcessNode
from hangdoctor.knowledge import ranks
from hangdoctor.knowledge.paths import is_library
from hangdoctor.knowledge.ranks import standard
from hangdoctor.model import count_ranks

HELPER_ROLES = {"loader_worker", "pool_worker", "helper"}

Claim = tuple[int, int | None]
"""A rank, and the size of its world."""
RANK_VARIABLES: dict[str, str | None] = {
    "rank": None,
    "global_rank": None,
    "world_size": None,
    "world": None,
    "i": "_wrap",
}
"""Those whose numbers are read here, so that a postable bundle keeps them; each with its function, or None for any."""


def number(proc: ProcessNode, name: str) -> int | None:
    text = proc.variables.get(name, "")
    return int(text) if re.fullmatch(r"[0-9]{1,7}", text) else None


def meeting_point(proc: ProcessNode) -> tuple[str | None, str] | None:
    """The host and port at which it looks for the other ranks."""
    if (state := proc.record.rank_state) and state.address:
        host, _, port = state.address.rpartition(":")
        return host, port
    variables = proc.variables
    return (variables.get(standard().address), variables[standard().port]) if standard().port in variables else None


def _argument(proc: ProcessNode, function: str, name: str) -> int | None:
    found = (value.number for value in proc.main.wait.values_in(function, name))
    return next((each for each in found if isinstance(each, int) and each >= 0), None)


def _own_local(proc: ProcessNode, *names: str) -> int | None:
    wait = proc.main.wait
    for position, frame in enumerate(wait.stack if wait.sample.values else ()):
        for name in () if is_library(frame.file or "") else names:
            if (value := wait.value(position, name)) and isinstance(value.number, int) and value.number >= 0:
                return value.number
    return None


def title_parts(proc: ProcessNode) -> tuple[int, ...] | None:
    return ranks.numbers_in_title(" ".join(proc.record.command) or proc.record.name or "")


def claim_of(proc: ProcessNode, titles: dict[tuple[int, ...], int]) -> Claim | None:
    """The most direct evidence first: launchers nest, and each leaves its own numbers behind."""
    if (record := proc.flight_record) and record.rank is not None:
        sizes = (count_ranks(each.members or ()) for each in record.process_groups)
        if (world := max(sizes, default=0)) > max(1, record.rank):
            return record.rank, world
    if (state := proc.record.rank_state) and state.size > 1:
        return state.rank, state.size
    size = _argument(proc, "init_process_group", "world_size") or number(proc, standard().size)
    spawned = _argument(proc, "_wrap", "i")
    inherited = (
        spawned is not None
        and proc.parent is not None
        and number(proc.parent, standard().rank) == number(proc, standard().rank)
    )
    for rank in (
        proc.record.rank,
        _argument(proc, "init_process_group", "rank"),
        None if inherited else number(proc, standard().rank),
    ):
        if rank is not None:
            return rank, size
    if (parts := title_parts(proc)) and parts in titles:
        return titles[parts], None
    size = size or _own_local(proc, "world_size", "world")
    if spawned is not None:
        named = _own_local(proc, "global_rank", "rank")
        return spawned if named is None else named, size
    if (local := number(proc, standard().local_rank)) is not None:
        family = [*proc.parent.children, proc.parent] if proc.parent else [proc]
        here = number(proc, standard().local_size) or len(
            {number(each, standard().local_rank) for each in family + proc.children} - {None}
        )
        return (number(proc, standard().node_rank) or 0) * here + local, size
    for row in ranks.by_launcher():
        rank, count = number(proc, row.rank), number(proc, row.size)
        if rank is not None and (count or 0) > 1:
            return rank, count
    communicates = proc.uses_cuda or any(
        ranks.COMMUNICATOR_THREAD.search(thread.record.os_name or "") for thread in proc.threads
    )
    # A script that starts its own ranks is left with the variable of that loop.
    starts_others = proc.main.mechanism in ("child", "sleep") and any(
        not child.roles & HELPER_ROLES for child in proc.children
    )
    rank = _own_local(proc, "global_rank", "rank") if communicates and not starts_others else None
    return None if rank is None else (rank, size)


def is_wrapper(proc: ProcessNode) -> bool:
    """A launcher, or a shell that stands between one and the program."""
    if "launcher" in proc.roles:
        return True
    is_program = proc.record.python or proc.main.wait.stack or proc.main.mechanism in ("stopped", "dead", "running")
    return not is_program and any("helper" not in child.roles for child in proc.children)
