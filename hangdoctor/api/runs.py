"""Tells which bundles are of one run of a job: those of its several hosts, or those made of it at several times."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hangdoctor.knowledge.ranks import job_variables, standard
from hangdoctor.model import Capture, Process, Snapshot

# An age is read some seconds into a capture, and two hosts' clocks differ a little.
_SAME_START_S = 60.0


class _Run(NamedTuple):
    """What a bundle shows of the run that it is of."""

    starts: dict[tuple[str | None, int | None], float]
    """When each of the job's processes started, by host and PID."""
    hosts: set[str | None]
    ranks: set[str]
    ids: set[tuple[str | None, ...]]
    """The values on which the ranks of one job agree."""
    connections: set[frozenset[str | None]]
    has_peers: bool
    """The job is of a kind that spans hosts: it has ranks, or uses a cluster."""
    seen_at: float


def _start(snapshot: Snapshot, process: Process) -> float:
    sampled_s = process.samples[-1].at_s if process.samples else None
    return (snapshot.started_at or 0) + (sampled_s or 0) - (process.age_s or 0)


def _is_a_rank(process: Process) -> bool:
    names = process.environment or {}
    return process.rank_state is not None or any(name.endswith(("RANK", "PROCID")) for name in names)


def _run_of(capture: Capture) -> _Run | None:
    """Return None for a bundle of pasted text, which shows too little to tell."""
    members = [
        (host, process) for host in capture.snapshots if host.live for process in host.processes if process.in_job
    ]
    if not members:
        return None
    ranks = [
        process.environment for _, process in members if process.environment and standard().rank in process.environment
    ]
    sockets = (file.socket for _, process in members for file in process.files if file.socket)
    has_records = any(host.flight_records for host in capture.snapshots)
    return _Run(
        starts={(host.host, process.pid): _start(host, process) for host, process in members},
        hosts={host.host for host, _ in members},
        ranks={variables[standard().rank] for variables in ranks},
        ids={tuple(map(_number_in, map(variables.get, job_variables()))) for variables in ranks},
        connections={frozenset((link.local, link.peer)) for link in sockets if link.protocol == "tcp" and link.peer},
        has_peers=has_records or any(process.pool or _is_a_rank(process) for _, process in members),
        seen_at=min(host.started_at or math.inf for host, _ in members),
    )


def _number_in(value: str | None) -> str | None:
    """Return an id that is a number. A postable bundle has its own stand-in for any other."""
    return value if value and value.isdecimal() else None


def _are_one(first: _Run, second: _Run) -> bool:
    shared = first.starts.keys() & second.starts.keys()
    if any(abs(first.starts[process] - second.starts[process]) < _SAME_START_S for process in shared):
        return first.ids == second.ids or not (first.ids and second.ids)
    if not first.connections.isdisjoint(second.connections):
        return True
    if first.ranks and second.ranks:
        return first.ranks.isdisjoint(second.ranks) and not first.ids.isdisjoint(second.ids)
    began_at = max(min(run.starts.values()) for run in (first, second))
    were_both_running = began_at < min(first.seen_at, second.seen_at) + _SAME_START_S
    return first.has_peers and second.has_peers and were_both_running and first.hosts.isdisjoint(second.hosts)


def separate_runs(captures: Sequence[Capture]) -> list[list[Capture]]:
    """Return the captures by run, in the order given. One that shows no run goes with the first."""
    if len(captures) < 2:
        return [list(captures)]
    shown = list(map(_run_of, captures))
    left = {at: run for at, run in enumerate(shown) if run}
    groups: list[list[int]] = []
    while left:
        first = next(iter(left))
        group = [(first, left.pop(first))]
        for _, run in group:
            joining = [at for at, other in left.items() if _are_one(run, other)]
            group += [(at, left.pop(at)) for at in joining]
        groups.append([at for at, _ in group])
    groups = groups or [[]]
    groups[0] += [at for at, run in enumerate(shown) if run is None]
    return [[captures[at] for at in sorted(group)] for group in groups]
