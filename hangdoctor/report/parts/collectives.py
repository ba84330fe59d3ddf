"""The pending collectives in the chain of waits: each rank's call, with like ranks folded together."""

from collections import defaultdict
from collections.abc import Iterator

from hangdoctor.analysis.job.recorded import RecordedGroup, RecordedRank, call_site
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge.names import BACKWARD
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Collective, Frame, PendingCollective, RankCall, SourceLine
from hangdoctor.report.wording.calls import group_name, operation, tensors
from hangdoctor.report.wording.guards import quoted

_MOST_GROUPS = 3

_Alike = list[tuple[RecordedRank, Collective]]


def _is_under(line: SourceLine, stack: list[SourceLine]) -> bool:
    """Whether some frame of that stack is in the same branch as this line."""
    guard = line.guard
    return guard is not None and any(
        each.file == line.file and guard.first <= each.line <= guard.last for each in stack
    )


def _guard(lines: list[SourceLine], elsewhere: list[list[SourceLine]]) -> str | None:
    """The condition that these ranks' call stands under, and no other ranks' does."""
    guarded = [each for each in lines if each.guard and not any(_is_under(each, other) for other in elsewhere)]
    return quoted(min(guarded, key=lambda each: not each.on_rank)) if guarded else None


def _backward_line(rank: RecordedRank, call: Collective) -> Frame | None:
    """DDP and FSDP make calls on autograd's thread, which has no Python frames."""
    if call.stack or rank.proc is None or rank.source != "memory" or call.finished:
        return None
    main = rank.proc.main
    if main.mechanism == "backward":
        return main.wait.place
    files = {frame.file for frame in main.wait.stack if not is_library(frame.file or "")}
    lines = [each for each in rank.proc.host.snapshot.sources if each.file in files and BACKWARD.match(each.text or "")]
    return Frame("", lines[0].file, lines[0].line) if len(lines) == 1 else None


def _row(alike: _Alike, others: list[_Alike], quotes_guard: bool) -> RankCall:
    rank, call = alike[0]
    place = call_site(call) or _backward_line(rank, call)
    line = rank.proc.host.source(place) if rank.proc else None
    elsewhere = [each[0] for each in others if each[0][1].stack]
    # Of a finished call only the innermost frame is kept, so a guard further out may be around it too.
    lines = rank.sources(call)[: 1 if any(other.finished for _, other in elsewhere) else None]
    # Nor is it known what a call with no frames stands under. A test of the rank is telling all the same.
    if len(elsewhere) < len(others):
        lines = [each for each in lines if each.on_rank]
    return RankCall(
        tuple(each.rank for each, _ in alike),
        "finished" if call.finished else "pending",
        operation(call) or None,
        tensors(call) or None,
        place.file if place else None,
        place.line if place else None,
        line.text if line else None,
        _guard(lines, [each.sources(other) for each, other in elsewhere]) if quotes_guard else None,
        observed=bool(call.stack) or place is None,
    )


def _rows(group: RecordedGroup, culprit: int | None, is_mismatch: bool) -> Iterator[RankCall]:
    """The culprit's row first, and then the largest."""
    alike: dict[object, _Alike] = defaultdict(list)
    for rank, call in group.calls.items():
        key = call.operation, call.sizes or call.elements, call.dtypes, call.finished, call.stack
        alike[key].append((rank, call))
    rows = sorted(alike.values(), key=lambda each: (all(rank.rank != culprit for rank, _ in each), -len(each)))
    for each in rows:
        yield _row(each, [other for other in rows[:9] if other is not each], is_mismatch)
    if group.past:
        yield RankCall(tuple(each.rank for each in group.past), "finished")
    if group.absent:
        yield RankCall(tuple(sorted(each.rank for each in group.absent)), "not_called")
    if missing := sorted([*group.unseen, *(each.rank for each in group.unread)]):
        yield RankCall(tuple(missing), "not_seen")


def _pending(group: RecordedGroup, analysis: Analysis) -> PendingCollective:
    calls = [group.calls[each] for each in group.waiting]
    left = [each.timeout_s - each.age_s for each in calls if each.timeout_s and each.age_s is not None]
    found = analysis.conclusion
    return PendingCollective(
        group_name(group),
        group.backend or None,
        group.sequence,
        group.source,
        max((each.age_s for each in calls if each.age_s is not None), default=None),
        round(min(left), 1) if left else None,
        tuple(_rows(group, found.culprit.rank, found.cause in ("rank_mismatch", "rank_exited"))),
    )


def pending_collectives(analysis: Analysis) -> tuple[PendingCollective, ...]:
    """Those nearest to the chain's end."""
    return tuple(_pending(group, analysis) for group in analysis.chain.recorded_groups[-_MOST_GROUPS:])
