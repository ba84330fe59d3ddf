"""A result that a pool of workers owes: who computes it, what it queues behind, or why it cannot be placed."""

from collections.abc import Iterable

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ThreadNode, scheduler_roles
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties.shortages import Shortage, worst_shortage
from hangdoctor.analysis.parties.workers import Pool, pool_of
from hangdoctor.analysis.resolve.candidates import guesses, starved, unexplained
from hangdoctor.analysis.resolve.registry import resolves
from hangdoctor.model import PoolTask


def _may_go_on(thread: ThreadNode) -> bool:
    """It works, or only pauses for a moment."""
    return thread.may_be_working or thread.has("runs") or (progress.pauses(thread) and progress.wakes_soon(thread))


def _not_here(pool: Pool, thread: ThreadNode) -> End:
    if pool.is_whole(thread):
        return End(Ranking.UNCLEAR, "unknown", fact("end.nobody_runs_it", who=thread), now=pool.how_to_ask)
    nodes = pool.status.nodes if pool.status else None
    reason = fact("end.on_another_node", who=thread, nodes=nodes and fact("word.cluster_nodes", count=nodes))
    return End(Ranking.UNCLEAR, "unknown", reason, now=pool.how_to_reach)


def _doubts(threads: Iterable[ThreadNode]) -> tuple[Edge, ...]:
    """Work that may yet end a stall, and that does not explain one."""
    return guesses((each for each in threads if each.may_be_working), "possible", "inferred.may_owe_result")


def _owed(pool: Pool, thread: ThreadNode, tasks: list[PoolTask], is_cut: bool) -> Need | None:
    """By the ids of the tasks that it awaits. Of several, some may be done already."""
    runners = list(dict.fromkeys(pool.runners[each] for each in tasks if each in pool.runners))
    running = [each for each in runners if not each.is_idle]
    rest = [each for each in tasks if pool.runners.get(each) not in running]
    actors = dict.fromkeys(pool.actors[each.actor] for each in rest if each.actor in pool.actors)
    held_up = [each for actor in actors for each in pool.threads_of(actor)]
    relation, others = fact("relation.task"), [each for each in pool.busy if each is not thread]
    if len(tasks) == 1 and len(held_up) == 1 and not running:
        return Need(unexplained(thread), (Edge(held_up[0], relation=fact("relation.actor")),))
    if not (running or held_up):
        return None
    edges = tuple(Edge(each, relation=relation) for each in running)
    any_of = thread.has("any_result") or not running
    edges += guesses((each for each in held_up if not running or _may_go_on(each)), "firm", "inferred.actor_is_called")
    if is_cut or (rest and thread.has("any_result")):
        queue = (each for each in others if _may_go_on(each) and (is_cut or not scheduler_roles.actor_of(each.proc)))
        edges += guesses(queue, "firm", "inferred.may_owe_result")
    elif rest:
        edges += _doubts(others)
    is_elsewhere = any(each.actor not in pool.actors for each in rest) and not pool.is_whole(thread)
    if any_of and is_elsewhere and not any(each.is_working for each in (*running, *held_up)):
        return Need(_not_here(pool, thread))
    return Need(unexplained(thread), edges, any_of=any_of)


def _unschedulable(thread: ThreadNode, shortage: Shortage) -> Need:
    reason = fact("end.unschedulable", who=thread, resource=shortage.resource)
    thing, why = fact("thing.resource", resource=shortage.resource), fact("inferred.demand_is_awaited")
    return Need(End(Ranking.STUCK, "unschedulable", reason, thing, seen=shortage.said, inferred=why))


def _every_slot_waits(pool: Pool) -> bool:
    """Each worker has as many tasks as it can run, and they all wait for the pool."""
    for proc in dict.fromkeys(each.proc for each in pool.servers):
        own = [each for each in pool.servers if each.proc is proc and each.present]
        slots = max((work.slots or 0 for each in own for work in scheduler_roles.works_of(each)), default=0)
        if not slots or len(own) != slots or any(each.mechanism != "cluster" or each.may_be_working for each in own):
            return False
    return bool(pool.servers)


def _may_come_first(thread: ThreadNode) -> bool:
    """A wait for the pool or for other ranks may be the consequence, and an actor's own threads may wait by design."""
    if thread.mechanism == "cluster" or thread.has("collective"):
        return thread.is_working
    return scheduler_roles.serves(thread) or "task_loop" in thread.roles or _may_go_on(thread)


def _queued(pool: Pool, thread: ThreadNode) -> Need:
    """No thread was seen to run it, so it waits for its turn or for its arguments."""
    if pool.halted:
        return Need(unexplained(thread), guesses(pool.halted, "firm", "inferred.may_owe_result"))
    others = [each for each in pool.busy if each is not thread and _may_come_first(each)]
    # A task gives its resources back when it ends. An actor keeps them, busy or not.
    plain = [each for each in others if not scheduler_roles.actor_of(each.proc)]
    shortage = worst_shortage(pool.status) if pool.status and not pool.starting else None
    names_tasks = any(work.awaits for work in scheduler_roles.works_of(thread)) and not thread.has("whole_pool")
    is_served = not names_tasks and any(each.is_working for each in others)
    if shortage and not is_served and (shortage.is_lasting or not plain):
        return _unschedulable(thread, shortage)
    own = [each for each in (plain if shortage and not is_served else others) if shortage or each.proc.record.in_job]
    if not any(each.is_working for each in own):
        if pool.starting:
            return Need(
                End(Ranking.UNCLEAR, "unknown", fact("end.worker_starts", who=thread, other=pool.starting[0].proc))
            )
        if not pool.is_whole(thread):
            return Need(_not_here(pool, thread))
    if own:
        edges = guesses(own, "firm", "inferred.queues_behind" if names_tasks else "inferred.has_a_task")
        return Need(unexplained(thread), edges, any_of=True)
    waiting = [each for each in pool.busy if each.proc.record.in_job and scheduler_roles.serves(each)]
    if waiting and not scheduler_roles.serves(thread) and not names_tasks:
        return Need(unexplained(thread), guesses(waiting, "firm", "inferred.has_a_task"), any_of=True)
    if thread.has("signal"):
        why = fact("inferred.every_task_waits")
        return Need(End(Ranking.WAITING, "queue_starved", starved(thread), inferred=why))
    if scheduler_roles.serves(thread) and _every_slot_waits(pool):
        why = fact("inferred.every_slot_waits")
        return Need(End(Ranking.STUCK, "lock_cycle", fact("end.no_thread_left", who=thread), inferred=why))
    return Need(_not_here(pool, thread))


@resolves("cluster")
def cluster(job: Job, thread: ThreadNode) -> Need:
    if (pool := pool_of(job, thread)) is None:
        return Need(End(Ranking.UNCLEAR, "unknown", unexplained(thread, "why.runner_unseen").reason))
    works = [] if thread.has("whole_pool") else [work for work in scheduler_roles.works_of(thread) if work.awaits]
    if not works:
        return _queued(pool, thread)
    if scheduler_roles.results_arrive(thread):
        return Need(End(Ranking.MOVING, None, fact("end.results_arrive", who=thread, place=thread.wait.place)))
    return _owed(pool, thread, list(works[-1].awaits), works[-1].awaits_more) or _queued(pool, thread)


def with_workers(job: Job, thread: ThreadNode, need: Need) -> Need:
    """A client or an async actor may wait for its tasks without naming them: in a coroutine, a callback or a poll."""
    is_client = scheduler_roles.part_of(thread.proc) == "client" and thread is thread.proc.main
    if thread.mechanism == "cluster" or not (is_client or "task_loop" in thread.roles):
        return need
    if need.end.ranking not in (Ranking.IDLE, Ranking.WAITING) or (pool := pool_of(job, thread)) is None:
        return need
    others = [each for each in pool.busy if each is not thread and each.proc.record.in_job]
    if need.end.ranking == Ranking.IDLE:
        # As beside any server, a task may wait on the network by design.
        stuck = (each for each in others if not each.may_be_working and each.mechanism != "socket")
        return need._replace(edges=(*need.edges, *guesses(stuck, "possible", "inferred.stuck_task")))
    return need._replace(edges=(*need.edges, *guesses(others, "possible", "inferred.may_owe_result")))
