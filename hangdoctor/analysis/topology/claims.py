"""The rank that a process claims by its arguments, its environment or its title."""

import functools
import re
from collections.abc import Iterable

from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.knowledge import ranks
from hangdoctor.knowledge.paths import is_library
from hangdoctor.knowledge.ranks import standard
from hangdoctor.model import Value, count_ranks

HELPER_ROLES = {"loader_worker", "pool_worker", "helper"}

Claim = tuple[int, int | None]
"""A rank, and the size of its world."""
# What a script's own variables for these numbers are usually called.
_RANK_NAMES = ("global_rank", "rank")
_SIZE_NAMES = ("world_size", "world")
_TORCH = ranks.arguments()
# The argument of torch's blocking calls that has the peer's rank in the job (torch 2.13).
_PEER_ARGUMENTS = {"send": "dst", "recv": "src"}
RANK_VARIABLES: dict[str, str | None] = {
    **dict.fromkeys((*_RANK_NAMES, *_SIZE_NAMES, _TORCH.rank, _TORCH.size)),
    _TORCH.spawn_index: _TORCH.spawn_function,
    **{argument: function for function, argument in _PEER_ARGUMENTS.items()},
}
"""The variables that are read here, each with its function or None for any. A postable bundle keeps their numbers."""
_numbers_in_title = functools.lru_cache(maxsize=64)(ranks.numbers_in_title)  # most ranks have one command line


def number(proc: ProcessNode, name: str) -> int | None:
    """Return the value of an environment variable, if it is a plausible rank or size."""
    text = proc.variables.get(name)
    return int(text) if text and re.fullmatch(r"[0-9]{1,7}", text) else None


def meeting_point(proc: ProcessNode) -> tuple[str | None, str] | None:
    """Return the host and port at which a rank looks for the other ranks."""
    if (state := proc.record.rank_state) and state.address:
        host, _, port = state.address.rpartition(":")
        return host, port
    variables = proc.variables
    return (variables.get(standard().address), variables[standard().port]) if standard().port in variables else None


def _first_count(values: Iterable[Value | None]) -> int | None:
    numbers = (value.number for value in values if value)
    return next((count for count in numbers if isinstance(count, int) and count >= 0), None)


def peer_of(thread: ThreadNode) -> int | None:
    """Return the rank that a thread sends to or receives from, if its call's argument was read."""
    operation = thread.wait.operation
    argument = _PEER_ARGUMENTS.get(operation)
    return _first_count(thread.wait.values_in(operation, argument)) if argument else None


def _own_local(proc: ProcessNode, names: tuple[str, ...]) -> int | None:
    """Return the innermost variable with one of these names, outside the libraries' frames."""
    wait = proc.main.wait
    if not wait.sample.values:
        return None
    own = (position for position, frame in enumerate(wait.stack) if not is_library(frame.file or ""))
    return _first_count(wait.value(position, name) for position in own for name in names)


def title_parts(proc: ProcessNode) -> tuple[int, ...] | None:
    return _numbers_in_title(" ".join(proc.record.command) or proc.record.name or "")


def _recorded_claim(proc: ProcessNode) -> Claim | None:
    """Return the claim in torch's Flight Recorder, or in a library's own state."""
    if (record := proc.flight_record) and record.rank is not None:
        size = max((count_ranks(group.members or ()) for group in record.process_groups), default=0)
        if size > max(1, record.rank):
            return record.rank, size
    state = proc.record.rank_state
    return (state.rank, state.size) if state and state.size > 1 else None


def _stated_rank(proc: ProcessNode, is_spawned: bool) -> int | None:
    """Return the rank in a paste's prefix, in torch's arguments or in $RANK, unless a spawned child inherited that."""
    for rank in (proc.record.rank, _first_count(proc.main.wait.values_in(_TORCH.init_function, _TORCH.rank))):
        if rank is not None:
            return rank
    rank = number(proc, standard().rank)
    is_inherited = is_spawned and proc.parent and number(proc.parent, standard().rank) == rank
    return None if is_inherited else rank


def _ranks_on_host(proc: ProcessNode) -> int:
    if size := number(proc, standard().local_size):
        return size
    family = [*proc.parent.children, proc.parent] if proc.parent else [proc]
    return len({number(relative, standard().local_rank) for relative in family + proc.children} - {None})


def _scripts_own_rank(proc: ProcessNode) -> int | None:
    """Return the script's variable for the rank, if the process communicates as a rank does."""
    names = (thread.record.os_name or "" for thread in proc.threads)
    if not proc.uses_cuda and not any(map(ranks.COMMUNICATOR_THREAD.search, names)):
        return None
    # A script that starts its own ranks is left with the variable of that loop.
    if proc.main.mechanism in ("child", "sleep") and any(not child.roles & HELPER_ROLES for child in proc.children):
        return None
    return _own_local(proc, _RANK_NAMES)


def claim_of(proc: ProcessNode, titles: dict[tuple[int, ...], int], in_nccl: Claim | None) -> Claim | None:
    """Return the claim with the most direct evidence, since launchers nest and each leaves its own numbers behind."""
    if claim := _recorded_claim(proc):
        return claim
    size = _first_count(proc.main.wait.values_in(_TORCH.init_function, _TORCH.size)) or number(proc, standard().size)
    spawn_index = _first_count(proc.main.wait.values_in(_TORCH.spawn_function, _TORCH.spawn_index))
    if (rank := _stated_rank(proc, is_spawned=spawn_index is not None)) is not None:
        return rank, size
    if (parts := title_parts(proc)) and parts in titles:
        return titles[parts], None
    size = size or _own_local(proc, _SIZE_NAMES)
    if spawn_index is not None:
        rank = _own_local(proc, _RANK_NAMES)
        return spawn_index if rank is None else rank, size
    if (local_rank := number(proc, standard().local_rank)) is not None:
        return (number(proc, standard().node_rank) or 0) * _ranks_on_host(proc) + local_rank, size
    for row in ranks.by_launcher():
        rank, launched = number(proc, row.rank), number(proc, row.size)
        if rank is not None and (launched or 0) > 1:
            return rank, launched
    rank = _scripts_own_rank(proc)
    # Without a size, no communicator has all the ranks, and NCCL's number only counts the processes off.
    if rank is None or (in_nccl and in_nccl[1]):
        return in_nccl
    return rank, size


def is_wrapper(proc: ProcessNode) -> bool:
    """Return whether the process is a launcher, or a shell between a launcher and the program."""
    if "launcher" in proc.roles:
        return True
    is_program = proc.record.python or proc.main.wait.stack or proc.main.mechanism in ("stopped", "dead", "running")
    return not is_program and any("helper" not in child.roles for child in proc.children)
