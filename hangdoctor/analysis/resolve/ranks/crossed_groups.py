"""Ranks that wait for each other in different groups, or in sends and receives."""

from collections import Counter

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Node, ThreadNode
from hangdoctor.analysis.job.nodes import RecordedGroup, RecordedRank
from hangdoctor.analysis.needs import Edge, End, Ranking
from hangdoctor.analysis.resolve.ranks.odd_call import is_in_rank_test
from hangdoctor.model import Culprit


def _leads_to_a_collective(thread: ThreadNode, target: Node) -> bool:
    """Return whether a thread waits for a collective, directly or through another thread that does the rank's work."""
    delegates = thread.has("delegates") and isinstance(target, ThreadNode) and target.proc is thread.proc
    return thread.has("communicates") or isinstance(target, RecordedGroup) or delegates


def _blamed(rank: RecordedRank, group: RecordedGroup) -> Culprit:
    """Return the line that closes the cycle. For an asynchronous call that is the wait, which only gloo shows."""
    call = rank.pending[group]
    main = rank.proc.main if rank.proc else None
    place = main.wait.place if main and main.has("collective") and not group.on_gpu else None
    awaited_there = place and (place.file, place.name) in {(file, function) for function, file, _ in call.stack}
    return rank.culprit(None if awaited_there and not is_in_rank_test(rank, call) else call)


def _recorded_waits(cycle: list[tuple[Node, Edge]]) -> list[tuple[RecordedRank, RecordedGroup]]:
    """Return each rank of a cycle with the group that it waits in, or nothing if any wait is for something else."""
    waits = []
    for node, edge in cycle:
        if isinstance(node, ThreadNode) and not _leads_to_a_collective(node, edge.target):
            return []
        rank = node.proc.recorded if isinstance(node, ThreadNode) else node
        if isinstance(rank, RecordedRank) and isinstance(edge.target, RecordedGroup):
            waits.append((rank, edge.target))
    return waits


def cycle_end(cycle: list[tuple[Node, Edge]]) -> End | None:
    """Return the end of a cycle of nothing but collectives."""
    if not (waits := _recorded_waits(cycle)):
        return None
    waiters = Counter(group for _, group in waits for rank in group.waiting if group in rank.awaited)
    # Blame the rank with whom the smallest share of its group waits; in a tie, a call inside `if rank == ...`.
    support = [(waiters[group] / group.size, not is_in_rank_test(rank, rank.pending[group])) for rank, group in waits]
    odd = min(range(len(waits)), key=lambda index: (support[index], waits[index][0].rank))
    shown = (waits[odd:] + waits[:odd])[:4]
    words = [
        fact("word.waits_in_group", rank=rank.rank, call=rank.pending[group], group=group) for rank, group in shown
    ]
    is_transfer = all(group.sequence is None for _, group in waits)
    reason = fact("end.transfers_cross" if is_transfer else "end.groups_cross", waits=words)
    why = fact("inferred.no_majority") if support.count(support[odd]) > 1 else None
    return End(Ranking.STUCK, "rank_mismatch", reason, blame=_blamed(*waits[odd]), inferred=why)
