"""The pending collectives in the chain of waits: each rank's call, with similar ranks folded together."""

from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.analysis.job.nodes import RecordedGroup, RecordedRank, call_site
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge.names import BACKWARD
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Collective, Frame, PendingCollective, RankCall, SourceLine
from hangdoctor.report.wording.calls import group_name, operation, tensors
from hangdoctor.report.wording.guards import is_in_same_branch, quoted

_MOST_GROUPS = 3
_MOST_ROWS_COMPARED = 9


class _Alike(NamedTuple):
    """Ranks that made the same call, and the first one's record of it."""

    ranks: list[RecordedRank]
    call: Collective

    @property
    def lines(self) -> list[SourceLine]:
        return self.ranks[0].sources(self.call)


def _guard(alike: _Alike, rivals: list[_Alike]) -> str | None:
    """Return the quoted condition that this call is under, and no other ranks' call is."""
    with_frames = [rival for rival in rivals if rival.call.stack]
    lines = alike.lines
    # Of a finished call only the innermost frame is kept, so a guard further out may be around that call too.
    if any(rival.call.finished for rival in with_frames):
        lines = lines[:1]
    # Nor is it known what a call with no frames is under. A test of the rank is telling all the same.
    if len(with_frames) < len(rivals):
        lines = [line for line in lines if line.on_rank]
    elsewhere = [line for rival in with_frames for line in rival.lines]
    own = [line for line in lines if line.guard and not any(is_in_same_branch(line, theirs) for theirs in elsewhere)]
    return quoted(min(own, key=lambda line: not line.on_rank)) if own else None


def _backward_line(rank: RecordedRank, call: Collective) -> Frame | None:
    """Return the line that calls backward(). DDP and FSDP make their calls on autograd's thread, without frames."""
    if call.stack or call.finished:
        return None
    if rank.proc is None or rank.source != "memory":
        return None
    main = rank.proc.main
    if main.mechanism == "backward":
        return main.wait.place
    files = {frame.file for frame in main.wait.stack if not is_library(frame.file or "")}
    lines = [line for line in rank.proc.host.snapshot.sources if line.file in files and BACKWARD.match(line.text or "")]
    return Frame("", lines[0].file, lines[0].line) if len(lines) == 1 else None


def _row(alike: _Alike, guard: str | None) -> RankCall:
    first, call = alike.ranks[0], alike.call
    place = call_site(call) or _backward_line(first, call)
    line = first.proc.host.source(place) if first.proc else None
    return RankCall(
        tuple(rank.rank for rank in alike.ranks),
        "finished" if call.finished else "pending",
        operation(call) or None,
        tensors(call) or None,
        place.file if place else None,
        place.line if place else None,
        line.text if line else None,
        guard,
        observed=bool(call.stack) or place is None,
    )


def _rows(group: RecordedGroup, culprit: int | None, quotes_guards: bool) -> Iterator[RankCall]:
    """Yield a row for each different call, the culprit's first and then the commonest; then the ranks without one."""
    by_call: dict[object, _Alike] = {}
    for rank, call in group.calls.items():
        key = call.operation, call.sizes or call.elements, call.dtypes, call.finished, call.stack
        by_call.setdefault(key, _Alike([], call)).ranks.append(rank)
    rows = sorted(by_call.values(), key=lambda alike: len(alike.ranks), reverse=True)
    rows.sort(key=lambda alike: all(rank.rank != culprit for rank in alike.ranks))
    for alike in rows:
        rivals = [rival for rival in rows[:_MOST_ROWS_COMPARED] if rival is not alike]
        yield _row(alike, _guard(alike, rivals) if quotes_guards else None)
    if group.past:
        yield RankCall(tuple(rank.rank for rank in group.past), "finished")
    if group.absent:
        yield RankCall(tuple(sorted(rank.rank for rank in group.absent)), "not_called")
    if missing := sorted([*group.unseen, *(rank.rank for rank in group.unread)]):
        yield RankCall(tuple(missing), "not_seen")


def _pending(group: RecordedGroup, analysis: Analysis) -> PendingCollective:
    calls = [group.calls[rank] for rank in group.waiting]
    left_s = [call.timeout_s - call.age_s for call in calls if call.timeout_s and call.age_s is not None]
    quotes_guards = analysis.conclusion.cause in ("rank_mismatch", "rank_exited")
    return PendingCollective(
        group_name(group),
        group.backend or None,
        group.sequence,
        group.source,
        max((call.age_s for call in calls if call.age_s is not None), default=None),
        round(min(left_s), 1) if left_s else None,
        tuple(_rows(group, analysis.conclusion.culprit.rank, quotes_guards)),
    )


def pending_collectives(analysis: Analysis) -> tuple[PendingCollective, ...]:
    """Return the pending collectives that are nearest to the chain's end."""
    return tuple(_pending(group, analysis) for group in analysis.chain.recorded_groups[-_MOST_GROUPS:])
