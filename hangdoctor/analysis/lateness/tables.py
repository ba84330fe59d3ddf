"""The recent calls of each group, lined up by their sequence numbers and put on one clock."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.analysis.job import Group, ProcessNode
from hangdoctor.analysis.lateness.timing import Call
from hangdoctor.model.lateness import Arrivals
from hangdoctor.phrases import grouped


class Table(NamedTuple):
    """One backend of one group."""

    name: str
    backend: str
    members: list[ProcessNode]
    calls: list[Call]
    """The calls that every member has made, oldest first."""
    now: float
    """When the first of the members was read."""

    @property
    def spans_hosts(self) -> bool:
        return len({proc.host for proc in self.members}) > 1


def arrivals_of(proc: ProcessNode) -> tuple[Arrivals, ...]:
    return proc.flight_record.arrivals if proc.flight_record else ()


def _clock_offsets(members: list[ProcessNode], calls: list[Call]) -> list[float]:
    """Return how far each member's clock is ahead, taking each host's first rank to be usually on time.

    A host whose ranks are all late cannot be told from one whose clock is ahead, so that lateness is lost here.
    """
    by_host = grouped((proc.host, position) for position, proc in enumerate(members))
    firsts = {host: [min(map(call.__getitem__, own)) for call in calls] for host, own in by_host.items()}
    base = next(iter(firsts.values()))
    offsets = {
        host: statistics.median(time - base_time for time, base_time in zip(times, base, strict=True))
        for host, times in firsts.items()
    }
    return [offsets[proc.host] for proc in members]


def _table(rows: list[tuple[ProcessNode, Arrivals]]) -> Table:
    members, arrivals = [proc for proc, _ in rows], [own for _, own in rows]
    first = max(own.first for own in arrivals)
    read_at = [own.read_at for own in arrivals]
    ages = zip(*(own.ages_us[first - own.first :] for own in arrivals), strict=False)
    calls: list[Call] = [
        [at - age_us / 1e6 for at, age_us in zip(read_at, call, strict=True)] for call in ages if None not in call
    ]
    table = Table(arrivals[0].group, arrivals[0].backend, members, calls, min(read_at))
    if not (calls and table.spans_hosts):
        return table
    offsets = _clock_offsets(members, calls)

    def corrected(times: Call) -> Call:
        return [time - ahead for time, ahead in zip(times, offsets, strict=True)]

    return table._replace(calls=list(map(corrected, calls)), now=min(corrected(read_at)))


def tables_of(world: Group) -> Iterator[Table]:
    ranks = sorted((proc for proc in world.members if proc.rank is not None), key=lambda proc: proc.rank or 0)
    rows = (((own.group, own.backend), (proc, own)) for proc in ranks for own in arrivals_of(proc) if own.ages_us)
    return map(_table, grouped(rows).values())
