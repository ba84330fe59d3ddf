"""The ranks that make an advancing job slow by coming late to its collectives.

The times of the calls name them, and their stacks give the line and rule out what only looks like lateness. With NCCL
a call's time is when the CPU queued it, so a slow GPU does not show: finding nothing never means that no rank is slow.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Group, Job, ProcessNode, gpu_load
from hangdoctor.analysis.job.places import on_line
from hangdoctor.analysis.job.results import Wait
from hangdoctor.analysis.lateness import places, timing
from hangdoctor.analysis.lateness.by_design import differ_by_design
from hangdoctor.analysis.lateness.tables import Table, tables_of
from hangdoctor.analysis.needs import Edge, End, Ranking
from hangdoctor.analysis.parties.ranks import unseen_ranks
from hangdoctor.knowledge import thresholds
from hangdoctor.model import Cause, Culprit, Stack
from hangdoctor.phrases import grouped

_CAUSES: dict[str, Cause] = {"sleep": "sleeping", "socket": "socket_wait", "storage": "storage_stall"}
_LEAST_CALLS_IN_WINDOW = 4


@dataclass(frozen=True)
class LateRanks:
    table: Table
    procs: list[ProcessNode]
    """The latest first."""
    share: float
    span_s: float
    calls: int
    waiting: dict[ProcessNode, float]
    """Each member's share of the span in waiting for the others."""
    is_from_stacks: bool
    place: Stack | None
    """Where the latest rank spends that time, as a spot's frames."""
    others_place: Stack | None

    @property
    def wait(self) -> Wait | None:
        """What the samples that caught the latest rank at its place mostly show.

        Its GPU was idle meanwhile, so a sample that has it waiting for the GPU there was torn between two lines.
        """
        at_place = places.waits_at(self.procs[0].main, self.place) if self.place else ()
        whole = (wait for wait in at_place if not wait.may_be_torn and wait.mechanism != "gpu")
        alike = grouped((wait.mechanism, wait) for wait in whole).values()
        return max(alike, key=len)[-1] if alike else None

    @property
    def fact(self) -> Fact:
        return fact("late.summary", ranks=[proc.rank for proc in self.procs])

    @property
    def rest(self) -> list[ProcessNode]:
        return _without(self.table.members, self.procs)


def _without(members: list[ProcessNode], late: list[ProcessNode]) -> list[ProcessNode]:
    left_out = set(late)
    return [proc for proc in members if proc not in left_out]


def _compare(
    members: list[ProcessNode],
    late: list[ProcessNode],
    profile_of: Callable[[list[ProcessNode]], places.Profile | None] = places.profile_of,
) -> places.Comparison | None:
    own, others = profile_of(late[:1]), profile_of(_without(members, late))
    return places.Comparison(own, others) if own and others else None


def _places(members: list[ProcessNode], late: list[ProcessNode]) -> tuple[Stack | None, Stack | None]:
    """Return where the latest rank spends the time, and where the others wait."""
    comparison = _compare(members, late) or _compare(members, late, places.profile_of_samples)
    return (comparison.late_place, comparison.waiting_place) if comparison else (None, None)


def _usual_place(proc: ProcessNode) -> Stack | None:
    """Return where a rank spends most time. Ranks that run ahead wait nowhere, so they cannot be compared with it."""
    profile = places.profile_of([proc]) or places.profile_of_samples([proc])
    return places.Comparison(profile, places.Profile({}, {})).late_place if profile else None


def _cost(table: Table, proc: ProcessNode, times: timing.Timing) -> float | None:
    """Return the share of time that the lateness costs, or None. A late CPU costs nothing while its GPU has work."""
    busy = gpu_load.utilization(proc.gpu) if proc.gpu and table.backend != "gloo" else None
    if busy is None:
        return times.share if times.catches_up else None
    idle_share = 1 - busy / 100
    if times.catches_up:
        return times.share if idle_share >= times.share / 3 else None
    return min(times.share, idle_share)


def _is_explained_otherwise(table: Table, late: list[ProcessNode], times: timing.Timing) -> bool:
    """Return whether the latest rank only waited for a CPU, or does just as the others do, a moment later."""
    proc, comparison = late[0], _compare(table.members, late)
    if comparison is None:
        others_cpu = max(other.main.share("cpu_s") or 0 for other in _without(table.members, late))
        computes_more = (proc.main.share("cpu_s") or 0) > 2 * others_cpu
        return (proc.main.share("queued_s") or 0) >= times.share / 3 and not computes_more
    if comparison.is_scheduling(times.share):
        return True
    was_seen_late = 2 * times.span_s / times.delays <= (proc.watched_s or 0)
    others_should_wait = was_seen_late and not times.falls_behind
    return others_should_wait and comparison.waiting_share < times.share / 3


def _waits_elsewhere(proc: ProcessNode, table: Table, tables: list[Table], times: timing.Timing) -> bool:
    """Return whether the rank may only pass on a delay that it has from another group."""
    for other in (other for other in tables if other is not table and proc in other.members):
        if len(other.members) == 1 and proc.group and unseen_ranks(proc.group):
            return True
        since = other.now - (table.now - times.since)
        waited_s = timing.waiting_s(other.calls, list(map(max, other.calls)), other.members.index(proc), since)
        if waited_s >= times.share * times.span_s / 2:
            return True
    return False


def _is_no_clock_error(table: Table, late: list[ProcessNode], share: float) -> bool:
    """Return whether the latest rank is late beside a rank of its own host, or its stacks show that it waits least."""
    if any(proc.host is late[0].host for proc in _without(table.members, late)):
        return True
    if (shares := places.waiting_shares(table.members)) is None:
        return False
    return min(map(shares.__getitem__, _without(table.members, late))) - shares[late[0]] >= share / 2


def _by_records(job: Job, table: Table, tables: list[Table]) -> LateRanks | None:
    times = timing.find_late(table.calls, table.now) if len(table.members) > 1 else None
    if times is None:
        return None
    late = [table.members[position] for position in times.late]
    share = _cost(table, late[0], times)
    if share is None or _is_explained_otherwise(table, late, times):
        return None
    if not _is_no_clock_error(table, late, share):
        return None
    if _waits_elsewhere(late[0], table, tables, times) or differ_by_design(job, table):
        return None
    lasts, scale = list(map(max, times.calls)), share / times.delayed_s
    waiting = {
        proc: scale * timing.waiting_s(times.calls, lasts, position, times.since)
        for position, proc in enumerate(table.members)
    }
    place, others_place = (_usual_place(late[0]), None) if times.falls_behind else _places(table.members, late)
    return LateRanks(table, late, share, times.span_s, len(times.calls), waiting, False, place, others_place)


def _steady_calls(table: Table, window_s: float) -> int:
    """Return how many calls the window had, or 0 if one pause took much of it."""
    times = [time for time in map(max, table.calls) if time >= table.now - window_s]
    gaps_s = (later - earlier for earlier, later in itertools.pairwise((table.now - window_s, *times, table.now)))
    return len(times) if max(gaps_s) <= window_s / _LEAST_CALLS_IN_WINDOW else 0


def _by_stacks(job: Job, table: Table) -> LateRanks | None:
    """Return the ranks that wait far less than the others. This needs no clock, and so finds a whole late host."""
    window_s = job.window_s or 0
    calls = _steady_calls(table, window_s)
    shares = places.waiting_shares(table.members) if calls and table.spans_hosts else None
    if not (shares and (least := places.least_waiting(shares))):
        return None
    late, share = least
    comparison = _compare(table.members, late)
    if comparison is None or comparison.is_scheduling(share) or differ_by_design(job, table):
        return None
    waiting = {proc: own - shares[late[0]] for proc, own in shares.items()}
    return LateRanks(table, late, share, window_s, calls, waiting, True, *_places(table.members, late))


def _is_worth_saying(late: LateRanks) -> bool:
    is_only_rank_0 = [proc.rank for proc in late.procs] == [0]
    if late.share < (thresholds.LATE_SHARE_OF_RANK_0 if is_only_rank_0 else thresholds.LATE_SHARE):
        return False
    return late.wait is None or not late.wait.has("collective")


def _candidates(job: Job, world: Group) -> Iterator[LateRanks | None]:
    tables = list(tables_of(world))
    by_records = [_by_records(job, table, tables) for table in tables]
    yield from by_records
    if tables and not any(by_records):
        yield _by_stacks(job, max(tables, key=lambda table: (len(table.members), len(table.calls))))


def find_late_ranks(job: Job) -> LateRanks | None:
    """Return the late ranks that cost the job most. Ask this only of a job that advances."""
    found = (late for world in job.groups for late in _candidates(job, world) if late and _is_worth_saying(late))
    return max(found, key=lambda late: late.share, default=None)


def chain_to(late: LateRanks, advancing: End, bottleneck: Chain | None) -> Chain:
    """Return the chain from the group to the latest rank; or the bottleneck's, if that goes on to the rank's worker."""
    proc = late.procs[0]
    if bottleneck and bottleneck.threads[-1].proc in proc.descendants():
        return bottleneck
    place = late.place[-1] if late.place else None
    culprit = on_line(Culprit(proc.host.snapshot.host, proc.rank, proc.record.pid, proc.main.record.tid), place)
    cause = _CAUSES.get(late.wait.mechanism, "unknown") if late.wait else "unknown"
    end = End(Ranking.MOVING, cause, late.fact, blame=culprit, seen=advancing.reason)
    assert proc.group
    return Chain(end, [(proc.group, Edge(proc.main)), (proc.main, None)])
