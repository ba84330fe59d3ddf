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


def _has_peers(process: Process) -> bool:
    """Return whether the process is a rank, or belongs to a scheduler such as Ray."""
    if process.pool or process.rank_state is not None:
        return True
    return any(name.endswith(("RANK", "PROCID")) for name in process.environment or {})


def _connections(process: Process) -> set[frozenset[str | None]]:
    sockets = (file.socket for file in process.files if file.socket)
    return {frozenset((socket.local, socket.peer)) for socket in sockets if socket.protocol == "tcp" and socket.peer}


def _members(capture: Capture) -> list[tuple[Snapshot, Process]]:
    live = (host for host in capture.snapshots if host.live)
    return [(host, process) for host in live for process in host.processes if process.in_job]


def _run_of(capture: Capture) -> _Run | None:
    """Return what a bundle shows of its run, or None for pasted text, which shows too little."""
    members = _members(capture)
    if not members:
        return None
    environments = (process.environment or {} for _, process in members)
    ranks = [variables for variables in environments if standard().rank in variables]
    has_records = any(host.flight_records for host in capture.snapshots)
    return _Run(
        starts={(host.host, process.pid): _start(host, process) for host, process in members},
        hosts={host.host for host, _ in members},
        ranks={variables[standard().rank] for variables in ranks},
        ids={_job_id(variables) for variables in ranks},
        connections=set().union(*(_connections(process) for _, process in members)),
        has_peers=has_records or any(_has_peers(process) for _, process in members),
        seen_at=min(host.started_at or math.inf for host, _ in members),
    )


def _job_id(variables: dict[str, str]) -> tuple[str | None, ...]:
    """Return the job's ids that are numbers. A postable bundle has its own stand-in for any other id."""
    values = (variables.get(name, "") for name in job_variables())
    return tuple(value if value.isdecimal() else None for value in values)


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
    may_span_hosts = first.has_peers and second.has_peers
    return may_span_hosts and were_both_running and first.hosts.isdisjoint(second.hosts)


def separate_runs(captures: Sequence[Capture]) -> list[list[Capture]]:
    """Return the captures by run, in the order given. A capture that shows no run goes with the first."""
    if len(captures) < 2:
        return [list(captures)]
    shown = list(map(_run_of, captures))
    left = {index: run for index, run in enumerate(shown) if run}
    groups: list[list[int]] = []
    while left:
        first = next(iter(left))
        group = [(first, left.pop(first))]
        for _, run in group:
            joining = [index for index, other in left.items() if _are_one(run, other)]
            group += [(index, left.pop(index)) for index in joining]
        groups.append([index for index, _ in group])
    groups = groups or [[]]
    groups[0] += [index for index, run in enumerate(shown) if run is None]
    return [[captures[index] for index in sorted(group)] for group in groups]
