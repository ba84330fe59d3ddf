"""The pending collectives in the chain of waits: each rank's call, with similar ranks folded together."""

from collections.abc import Iterator

from hangdoctor.analysis.job import RecordedGroup, RecordedRank
from hangdoctor.analysis.job.places import call_site
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.analysis.verdict import Conclusion
from hangdoctor.knowledge.names import BACKWARD
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Collective, Frame, PendingCollective, RankCall
from hangdoctor.phrases import grouped
from hangdoctor.report.wording.calls import group_name, operation, tensors
from hangdoctor.report.wording.guards import is_in_same_branch, may_part_ranks, quoted

_MOST_GROUPS = 3
_MOST_ROWS_COMPARED = 9


def _guard(group: RecordedGroup, rank: RecordedRank, rivals: list[RecordedRank]) -> str | None:
    """Return the quoted condition that this rank's call is under, and no rival's call is."""
    with_frames = [rival for rival in rivals if group.calls[rival].stack]
    lines = rank.sources(group.calls[rank])
    # Of a finished call only the innermost frame is kept, so a guard further out may be around that call too.
    if any(group.calls[rival].finished for rival in with_frames):
        lines = lines[:1]
    # Nor is it known what a call with no frames is under. A test of the rank is telling all the same.
    if len(with_frames) < len(rivals):
        lines = [line for line in lines if line.on_rank]
    elsewhere = [line for rival in with_frames for line in rival.sources(group.calls[rival])]
    guarded = filter(may_part_ranks, lines)
    own = [line for line in guarded if not any(is_in_same_branch(line, theirs) for theirs in elsewhere)]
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


def _row(ranks: list[RecordedRank], call: Collective, guard: str | None) -> RankCall:
    place = call_site(call) or _backward_line(ranks[0], call)
    line = ranks[0].proc.host.source(place) if ranks[0].proc else None
    return RankCall(
        tuple(rank.rank for rank in ranks),
        "finished" if call.finished else "pending",
        operation(call) or None,
        tensors(call) or None,
        place.file if place else None,
        place.line if place else None,
        line.text if line else None,
        guard,
        observed=bool(call.stack) or place is None,
    )


def _likeness(call: Collective) -> object:
    return call.operation, call.sizes or call.elements, call.dtypes, call.finished, call.stack


def _rows(group: RecordedGroup, verdict: Conclusion) -> Iterator[RankCall]:
    """Yield a row for each different call, the culprit's first and then the commonest; then the ranks without one."""
    alike = grouped((_likeness(call), rank) for rank, call in group.calls.items())
    rows = sorted(alike.values(), key=len, reverse=True)
    rows.sort(key=lambda ranks: all(rank.rank != verdict.culprit.rank for rank in ranks))
    for ranks in rows:
        rivals = [rival[0] for rival in rows[:_MOST_ROWS_COMPARED] if rival is not ranks]
        guard = _guard(group, ranks[0], rivals) if verdict.cause in ("rank_mismatch", "rank_exited") else None
        yield _row(ranks, group.calls[ranks[0]], guard)
    if group.past:
        yield RankCall(tuple(rank.rank for rank in group.past), "finished")
    if group.absent:
        yield RankCall(tuple(sorted(rank.rank for rank in group.absent)), "not_called")
    if missing := sorted([*group.unseen, *(rank.rank for rank in group.unread)]):
        yield RankCall(tuple(missing), "not_seen")


def _pending(group: RecordedGroup, analysis: Analysis) -> PendingCollective:
    calls = [group.calls[rank] for rank in group.waiting]
    left_s = [call.timeout_s - call.age_s for call in calls if call.timeout_s and call.age_s is not None]
    return PendingCollective(
        group_name(group),
        group.backend or None,
        group.sequence,
        group.source,
        max((call.age_s for call in calls if call.age_s is not None), default=None),
        round(min(left_s), 1) if left_s else None,
        tuple(_rows(group, analysis.conclusion)),
    )


def pending_collectives(analysis: Analysis) -> tuple[PendingCollective, ...]:
    """Return the pending collectives that are nearest to the chain's end."""
    return tuple(_pending(group, analysis) for group in analysis.chain.recorded_groups[-_MOST_GROUPS:])
