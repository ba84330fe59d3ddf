"""What a cycle of waits comes to."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Group, Node, TaskNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Ranking
from hangdoctor.analysis.parties import ranks
from hangdoctor.analysis.resolve.ranks import crossed_groups
from hangdoctor.analysis.resolve.threads import locks


def cycle_end(cycle: list[tuple[Node, Edge]]) -> End:
    if crossed := crossed_groups.cycle_end(cycle):
        return crossed
    threads = [node for node, _ in cycle if isinstance(node, ThreadNode)]
    if writer := next((thread for thread in threads if thread.mechanism == "pipe_write"), None):
        return End(Ranking.STUCK, "pipe_full", fact("end.pipe_cycle", who=writer), blame=writer)
    holding = [thread for thread in threads if thread.has("has_holder")]
    if not holding and not any(thread.has("awaits_work") for thread in threads):
        waiter = min(threads, key=lambda thread: (thread is not thread.proc.main, thread.proc.parent is not None))
        starved = End(Ranking.WAITING, "queue_starved", fact("end.both_receive"), blame=waiter)
        return next((edge.end_if_target_idles for _, edge in cycle if edge.end_if_target_idles), starved)
    # Any task can cancel another.
    tasks = sum(isinstance(thread, TaskNode) for thread in threads)
    certain = (
        not tasks
        and all(edge.is_observed for _, edge in cycle)
        and all(map(locks.is_fixed, threads))
        and all(ranks.awaits_every_rank(node) for node, _ in cycle if isinstance(node, Group))
    )
    if len(cycle) == 1:
        reason = fact("end.own_lock" if holding else "end.own_work", who=threads[0])
    else:
        key = "end.task_cycle" if tasks == len(threads) else "end.mixed_cycle" if tasks else "end.cycle"
        reason = fact(key, count=len(threads))
    return End(Ranking.PERMANENT if certain else Ranking.STUCK, "lock_cycle", reason, blame=(holding or threads)[0])
