"""Where in their source the ranks went different ways: the branches and loops that only some of them are in."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from hangdoctor.analysis.job import Job, ProcessNode
from hangdoctor.analysis.parties.ranks import communicating
from hangdoctor.analysis.verdict import Conclusion
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Culprit, Frame
from hangdoctor.model.variables import Decision
from hangdoctor.phrases import grouped

_Lines = frozenset[tuple[str, int]]


class _Position(NamedTuple):
    stack: _Lines
    call: _Lines
    """Where the rank made its oldest pending call, which on a GPU it has long left; or else its stack."""
    signature: object


class Parting(NamedTuple):
    decision: Decision
    inside: frozenset[int]
    outside: frozenset[int]


class Partings(NamedTuple):
    ranks: dict[ProcessNode, int]
    side_of: dict[int, int]
    """Each rank's side, numbered from 0. A side is the ranks that are at the same place, with the same call."""
    parted: list[Parting]
    has_failed: bool
    """A rank has ended with an error, which may have taken it out of any loop."""

    def of_kind(self, *kinds: str) -> list[Parting]:
        return [parting for parting in self.parted if parting.decision.kind in kinds]

    @property
    def is_by_rank(self) -> bool:
        """Whether a test of the rank explains the parting. One that ends an iteration mostly skips some logging."""
        return any(parting.decision.tests_rank and not parting.decision.ends_an_iteration for parting in self.parted)


def have_parted(conclusion: Conclusion) -> bool:
    return conclusion.cause in ("rank_mismatch", "rank_exited")


def ranks_of(job: Job, culprit: Culprit) -> dict[ProcessNode, int]:
    """Return the ranks of the culprit's job. A capture may hold several jobs, each with a rank 0."""
    who = culprit.host, culprit.pid
    own = (proc.group for proc in job.members if proc.group and (proc.host.snapshot.host, proc.record.pid) == who)
    group = next(own, job.groups[0] if len(job.groups) == 1 else None)
    return {proc: proc.rank for proc in group.members if proc.rank is not None} if group else {}


def _lines(frames: Iterable[Frame]) -> _Lines:
    places = ((frame.file or "", frame.line or 0) for frame in frames)
    return frozenset((os.path.basename(file), line) for file, line in places if owner(file) != "stdlib")


def _own_lines(frames: list[Frame]) -> _Lines:
    """Return the lines outside the frameworks, one of which may have a file of the same name as the job's."""
    return _lines([frame for frame in frames if owner(frame.file or "") != "framework"] or frames)


def _position(job: Job, proc: ProcessNode) -> _Position:
    threads = {proc.main, communicating(proc) or proc.main}
    stack = _own_lines([frame for thread in threads for frame in thread.wait.stack])
    rank = job.recorded.get(proc)
    calls = [rank.pending[group] for group in rank.awaited] if rank else []
    called = _own_lines([Frame(*frame) for call in calls for frame in call.stack])
    signature = tuple((call.group, call.sequence, call.operation, call.sizes) for call in calls)
    return _Position(stack, called or stack, signature)


def _governs(decision: Decision, lines: _Lines) -> bool:
    return any(file == decision.file and decision.first <= line <= decision.last for file, line in lines)


def _parting(decision: Decision, views: Iterable[dict[_Lines, frozenset[int]]]) -> Parting | None:
    for view in views:
        inside, outside = set[int](), set[int]()
        for lines, ranks in view.items():
            (inside if _governs(decision, lines) else outside).update(ranks)
        if inside and outside:
            return Parting(decision, frozenset(inside), frozenset(outside))
    return None


def _view(pairs: Iterable[tuple[_Lines, frozenset[int]]]) -> dict[_Lines, frozenset[int]]:
    return {lines: frozenset[int]().union(*sides) for lines, sides in grouped(pairs).items()}


def _has_failed(proc: ProcessNode) -> bool:
    return proc.record.main_raised or (proc.dead and (proc.record.exit is None or proc.record.exit.status != 0))


def _parted(job: Job, sides: dict[_Position, frozenset[int]]) -> list[Parting]:
    by_call = _view((position.call, side) for position, side in sides.items())
    by_stack = _view((position.stack, side) for position, side in sides.items())
    occupied = frozenset[tuple[str, int]]().union(*by_call, *by_stack)
    inspections = filter(None, (host.snapshot.inspection for host in job.hosts))
    decisions = dict.fromkeys(decision for inspection in inspections for decision in inspection.decisions)
    near = (decision for decision in decisions if decision.kind != "call" and _governs(decision, occupied))
    return list(filter(None, (_parting(decision, (by_call, by_stack)) for decision in near)))


def find_partings(job: Job, culprit: Culprit) -> Partings:
    ranks = ranks_of(job, culprit)
    # A rank that could not be read is nowhere, and one that has ended is past everything.
    placed = ((_position(job, proc), rank) for proc, rank in ranks.items() if proc.dead or proc.main.wait.stack)
    sides = {position: frozenset(side) for position, side in grouped(placed).items()}
    side_of = {rank: number for number, side in enumerate(sides.values()) for rank in side}
    return Partings(ranks, side_of, _parted(job, sides), any(map(_has_failed, ranks)))
