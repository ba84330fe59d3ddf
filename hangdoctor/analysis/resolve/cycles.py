"""What a cycle of waits comes to."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Group, Node, TaskNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Ranking
from hangdoctor.analysis.parties import ranks
from hangdoctor.analysis.resolve.ranks import crossed_groups
from hangdoctor.analysis.resolve.threads import locks


def _is_permanent(node: Node, edge: Edge) -> bool:
    """Return whether a link of a cycle can never give way. A task's can, since any task can cancel another."""
    if isinstance(node, TaskNode) or not edge.is_observed:
        return False
    if isinstance(node, ThreadNode):
        return locks.is_blocked_for_good(node)
    return not isinstance(node, Group) or ranks.awaits_every_rank(node)


def _sentence_key(threads: list[ThreadNode]) -> str:
    tasks = sum(isinstance(thread, TaskNode) for thread in threads)
    if tasks == len(threads):
        return "end.task_cycle"
    return "end.mixed_cycle" if tasks else "end.cycle"


def cycle_end(cycle: list[tuple[Node, Edge]]) -> End:
    if crossed := crossed_groups.cycle_end(cycle):
        return crossed
    threads = [node for node, _ in cycle if isinstance(node, ThreadNode)]
    if writer := next((thread for thread in threads if thread.mechanism == "pipe_write"), None):
        return End(Ranking.STUCK, "pipe_full", fact("end.pipe_cycle", who=writer), blame=writer)
    at_locks = [thread for thread in threads if thread.has("has_holder")]
    if not at_locks and not any(thread.has("awaits_work") for thread in threads):
        # Blame a main thread, and that of the topmost process if there are several.
        waiter = min(threads, key=lambda thread: (thread is not thread.proc.main, thread.proc.parent is not None))
        starved = End(Ranking.WAITING, "queue_starved", fact("end.both_receive"), blame=waiter)
        return next((edge.end_if_target_idles for _, edge in cycle if edge.end_if_target_idles), starved)
    if len(cycle) == 1:
        reason = fact("end.own_lock" if at_locks else "end.own_work", who=threads[0])
    else:
        reason = fact(_sentence_key(threads), count=len(threads))
    ranking = Ranking.PERMANENT if all(_is_permanent(*link) for link in cycle) else Ranking.STUCK
    return End(ranking, "lock_cycle", reason, blame=(at_locks or threads)[0])
