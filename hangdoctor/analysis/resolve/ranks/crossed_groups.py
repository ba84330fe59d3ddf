"""Ranks that wait for each other in different groups, or in sends and receives."""

from collections import Counter

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Node, ThreadNode
from hangdoctor.analysis.job.recorded import RecordedGroup, RecordedRank
from hangdoctor.analysis.needs import Edge, End, Ranking
from hangdoctor.model import Culprit


def _leads_to_a_collective(thread: ThreadNode, target: Node) -> bool:
    """Itself, or through another thread that does the rank's work."""
    delegates = thread.has("delegates") and isinstance(target, ThreadNode) and target.proc is thread.proc
    return thread.has("communicates") or isinstance(target, RecordedGroup) or delegates


def _blamed(rank: RecordedRank, group: RecordedGroup) -> Culprit:
    """An asynchronous call blocks nobody. What closes the cycle is the wait for it, which only gloo shows."""
    call = rank.pending[group]
    main = rank.proc.main if rank.proc else None
    place = main.wait.place if main and main.has("collective") and not group.on_gpu else None
    awaited_there = place and (place.file, place.name) in {(file, function) for function, file, _ in call.stack}
    is_guarded = any(each.on_rank for each in rank.sources(call))
    return rank.culprit(None if awaited_there and not is_guarded else call)


def cycle_end(cycle: list[tuple[Node, Edge]]) -> End | None:
    """For a cycle of nothing but collectives. The odd rank is the one with the least company where it waits."""
    steps = []
    for node, edge in cycle:
        if isinstance(node, ThreadNode) and not _leads_to_a_collective(node, edge.target):
            return None
        rank = node.proc.recorded if isinstance(node, ThreadNode) else node
        if isinstance(rank, RecordedRank) and isinstance(edge.target, RecordedGroup):
            steps.append((rank, edge.target))
    if not steps:
        return None
    company = Counter(group for _, group in steps for each in group.waiting if group in each.awaited)

    def usualness(step: tuple[RecordedRank, RecordedGroup]) -> tuple[object, ...]:
        rank, group = step
        return company[group] / group.size, not any(each.on_rank for each in rank.sources(rank.pending[group]))

    rank, group = min(steps, key=lambda step: (usualness(step), step[0].rank))
    first = steps.index((rank, group))
    waits = [
        fact("word.waits_in_group", rank=r.rank, call=r.pending[g], group=g) for r, g in steps[first:] + steps[:first]
    ]
    is_tie = sum(usualness(step) == usualness((rank, group)) for step in steps) > 1
    is_transfer = all(each.sequence is None for _, each in steps)
    reason = fact("end.transfers_cross" if is_transfer else "end.groups_cross", waits=waits[:4])
    why = fact("inferred.no_majority") if is_tie else None
    return End(Ranking.STUCK, "rank_mismatch", reason, blame=_blamed(rank, group), inferred=why)
