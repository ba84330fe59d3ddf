"""What a cycle of waits comes to."""

from collections import Counter

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Group, Job, Node, RecordedGroup, RecordedRank, TaskNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Ranking
from hangdoctor.analysis.parties import native, ranks
from hangdoctor.analysis.resolve.ranks.odd_call import is_in_rank_test
from hangdoctor.analysis.resolve.threads import locks, reentry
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


def _recorded_waits(job: Job, cycle: list[tuple[Node, Edge]]) -> list[tuple[RecordedRank, RecordedGroup]]:
    """Return each rank of a cycle with the group that it waits in, or nothing if any wait is for something else."""
    waits = []
    for node, edge in cycle:
        if isinstance(node, ThreadNode) and not _leads_to_a_collective(node, edge.target):
            return []
        rank = job.recorded.get(node.proc) if isinstance(node, ThreadNode) else node
        if isinstance(rank, RecordedRank) and isinstance(edge.target, RecordedGroup):
            waits.append((rank, edge.target))
    return waits


def _crossed_groups(job: Job, cycle: list[tuple[Node, Edge]]) -> End | None:
    """Return the end for ranks that wait for each other in different groups, or in sends and receives."""
    if not (waits := _recorded_waits(job, cycle)):
        return None
    waiters = Counter(group for _, group in waits for rank in group.waiting if group in rank.awaited)
    # Blame the rank with whom the smallest share of its group waits; in a tie, a call inside `if rank == ...`.
    support = [(waiters[group] / group.size, not is_in_rank_test(rank, rank.pending[group])) for rank, group in waits]
    odd = min(range(len(waits)), key=lambda index: (support[index], waits[index][0].rank))
    words = []
    for rank, group in (waits[odd:] + waits[:odd])[:4]:
        words.append(fact("word.waits_in_group", rank=rank.rank, call=rank.pending[group], group=group))
    is_transfer = all(group.sequence is None for _, group in waits)
    reason = fact("end.transfers_cross" if is_transfer else "end.groups_cross", waits=words)
    why = fact("inferred.no_majority") if support.count(support[odd]) > 1 else None
    return End(Ranking.STUCK, "rank_mismatch", reason, blame=_blamed(*waits[odd]), inferred=why)


def _is_permanent(node: Node, edge: Edge) -> bool:
    """Return whether a link of a cycle can never give way. A task's can, since any task can cancel another."""
    if isinstance(node, TaskNode) or not edge.is_observed:
        return False
    if isinstance(node, ThreadNode):
        return locks.is_blocked_for_good(node)
    return not isinstance(node, Group) or ranks.awaits_every_rank(node)


def _is_at_a_lock(thread: ThreadNode) -> bool:
    return (thread.has("has_holder") or thread.has("counted")) and not thread.has("turn")


def _reason(cycle: list[tuple[Node, Edge]], threads: list[ThreadNode]) -> Fact:
    if len(cycle) == 1 and native.library_of_lock(threads[0]):
        return fact("end.own_native_lock", who=threads[0])
    if len(cycle) == 1:
        return fact("end.own_lock" if _is_at_a_lock(threads[0]) else "end.own_work", who=threads[0])
    are_tasks = [isinstance(thread, TaskNode) for thread in threads]
    with_threads = "end.mixed_cycle" if any(are_tasks) else "end.cycle"
    return fact("end.task_cycle" if all(are_tasks) else with_threads, count=len(threads))


def cycle_end(job: Job, cycle: list[tuple[Node, Edge]]) -> End:
    if crossed := _crossed_groups(job, cycle):
        return crossed
    threads = [node for node, _ in cycle if isinstance(node, ThreadNode)]
    if writer := next((thread for thread in threads if thread.mechanism == "pipe_write"), None):
        return End(Ranking.STUCK, "pipe_full", fact("end.pipe_cycle", who=writer), blame=writer)
    at_locks = list(filter(_is_at_a_lock, threads))
    if not at_locks and not any(thread.has("awaits_work") for thread in threads):
        # Blame a main thread, and that of the topmost process if there are several.
        waiter = min(threads, key=lambda thread: (thread is not thread.proc.main, thread.proc.parent is not None))
        starved = End(Ranking.WAITING, "queue_starved", fact("end.both_receive"), blame=waiter)
        return next((edge.end_if_target_idles for _, edge in cycle if edge.end_if_target_idles), starved)
    ranking = Ranking.PERMANENT if all(_is_permanent(*link) for link in cycle) else Ranking.STUCK
    seen = reentry.both_places(threads[0]) if len(cycle) == 1 else None
    return End(ranking, "lock_cycle", _reason(cycle, threads), blame=(at_locks or threads)[0], seen=seen)
