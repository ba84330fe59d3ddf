"""A result that a scheduler's workers owe: who computes it, what it queues behind, or why it cannot be placed."""

from itertools import chain

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ThreadNode, scheduler_roles
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties.shortages import worst_shortage
from hangdoctor.analysis.parties.workers import Pool, pool_of
from hangdoctor.analysis.resolve import base
from hangdoctor.analysis.resolve.base import guesses, leads_on, resolves, stuck, unclear
from hangdoctor.knowledge.scheduler_rows import pool_named
from hangdoctor.model import PoolTask, PoolWork


def _may_go_on(thread: ThreadNode) -> bool:
    """Return whether a thread works, or only pauses for a moment."""
    pauses_briefly = progress.pauses(thread) and progress.wakes_soon(thread)
    return thread.may_be_working or thread.has("runs") or pauses_briefly


def _any_works(workers: list[ThreadNode]) -> bool:
    return any(worker.is_working for worker in workers)


def _outside_actors(workers: list[ThreadNode]) -> list[ThreadNode]:
    return [worker for worker in workers if not scheduler_roles.actor_of(worker.proc)]


def _runner_unseen(pool: Pool, thread: ThreadNode) -> Need:
    if pool.is_whole(thread):
        now = fact("now.ask_scheduler", how=known.ask) if (known := pool_named(pool.name)) else None
        return Need(End(Ranking.UNCLEAR, "unknown", fact("end.nobody_runs_it", who=thread), now=now))
    nodes = pool.status.nodes if pool.status else None
    reason = fact("end.on_another_node", who=thread, nodes=nodes and fact("word.cluster_nodes", count=nodes))
    return Need(End(Ranking.UNCLEAR, "unknown", reason, now=pool.how_to_reach))


def _other_workers(pool: Pool, thread: ThreadNode, work: PoolWork, unstarted: list[PoolTask]) -> tuple[Edge, ...]:
    """Return the edges to busy workers that may yet deliver a result which no thread was seen to compute."""
    others = [worker for worker in pool.busy if worker is not thread]
    if work.awaits_more:
        return guesses(filter(_may_go_on, others), "firm", "inferred.may_owe_result")
    if not unstarted:
        return ()
    if thread.has("any_result"):
        return guesses(filter(_may_go_on, _outside_actors(others)), "firm", "inferred.may_owe_result")
    # Their work may yet end a stall, but does not explain one.
    return guesses((worker for worker in others if worker.may_be_working), "possible", "inferred.may_owe_result")


def _by_task_ids(pool: Pool, thread: ThreadNode, work: PoolWork) -> Need | None:
    """Return the wait for whoever has the tasks that a thread awaits. Of several tasks, some may be done already."""
    runners = dict.fromkeys(filter(None, map(pool.runners.get, work.awaits)))
    running = [runner for runner in runners if not runner.is_idle]
    unstarted = [task for task in work.awaits if pool.runners.get(task) not in running]
    actors = dict.fromkeys(pool.actors[task.actor] for task in unstarted if task.actor in pool.actors)
    in_actors = list(chain.from_iterable(map(pool.threads_of, actors)))
    if not (running or in_actors):
        return None
    if len(work.awaits) == len(in_actors) == 1 and not running:
        return base.waits_for("relation.actor", in_actors[0])
    any_of = thread.has("any_result") or not running
    may_run_elsewhere = any(task.actor not in pool.actors for task in unstarted) and not pool.is_whole(thread)
    if any_of and may_run_elsewhere and not _any_works(running + in_actors):
        return _runner_unseen(pool, thread)
    edges = tuple(Edge(runner, relation=fact("relation.task")) for runner in running)
    edges += guesses(filter(_may_go_on, in_actors) if running else in_actors, "firm", "inferred.actor_is_called")
    return leads_on(edges + _other_workers(pool, thread, work, unstarted), any_of)


def _every_slot_waits(pool: Pool) -> bool:
    """Return whether each worker has as many tasks as it can run, and all of those tasks wait for the pool."""
    for proc in dict.fromkeys(server.proc for server in pool.servers):
        threads = [server for server in pool.servers if server.proc is proc and server.present]
        slots = max((work.slots or 0 for thread in threads for work in scheduler_roles.works_of(thread)), default=0)
        all_wait = all(thread.mechanism == "cluster" and not thread.may_be_working for thread in threads)
        if not (slots and len(threads) == slots and all_wait):
            return False
    return bool(pool.servers)


def _may_be_ahead(thread: ThreadNode) -> bool:
    """Return whether a task may be queued behind this busy thread. An actor's own threads may wait by design."""
    # A wait for the pool or for other ranks may be the consequence, and not the cause.
    if thread.mechanism == "cluster" or thread.has("collective"):
        return thread.is_working
    return scheduler_roles.serves(thread) or "task_loop" in thread.roles or _may_go_on(thread)


def _behind(pool: Pool, thread: ThreadNode, ahead: list[ThreadNode], names_tasks: bool) -> Need:
    if not _any_works(ahead):
        if pool.starting:
            return Need(unclear(fact("end.worker_starts", who=thread, other=pool.starting[0].proc)))
        if not pool.is_whole(thread):
            return _runner_unseen(pool, thread)
    if not (ahead or names_tasks or scheduler_roles.serves(thread)):
        ahead = [worker for worker in pool.busy if worker.proc.record.in_job and scheduler_roles.serves(worker)]
    if ahead:
        why = "inferred.queues_behind" if names_tasks else "inferred.has_a_task"
        return leads_on(guesses(ahead, "firm", why), any_of=True)
    if thread.has("signal"):
        return Need(base.starved(thread, "inferred.every_task_waits"))
    if scheduler_roles.serves(thread) and _every_slot_waits(pool):
        return Need(stuck(thread, "lock_cycle", "end.no_thread_left", inferred=fact("inferred.every_slot_waits")))
    return _runner_unseen(pool, thread)


def _queued(pool: Pool, thread: ThreadNode, names_tasks: bool) -> Need:
    """Return the wait for a task that no thread was seen to run, and so awaits its turn or its arguments."""
    if pool.halted:
        return leads_on(guesses(pool.halted, "firm", "inferred.may_owe_result"))
    ahead = [worker for worker in pool.busy if worker is not thread and _may_be_ahead(worker)]
    shortage = worst_shortage(pool.status) if pool.status and not pool.starting else None
    if shortage is None:
        ahead = [worker for worker in ahead if worker.proc.record.in_job]
    elif names_tasks or not _any_works(ahead):
        # A task gives its resources back when it ends. An actor keeps them, busy or not.
        ahead = _outside_actors(ahead)
        if shortage.is_lasting or not ahead:
            reason = fact("end.unschedulable", who=thread, resource=shortage.resource)
            thing, why = fact("thing.resource", resource=shortage.resource), fact("inferred.demand_is_awaited")
            return Need(End(Ranking.STUCK, "unschedulable", reason, thing, seen=shortage.said, inferred=why))
    return _behind(pool, thread, ahead, names_tasks)


@resolves("cluster")
def cluster(job: Job, thread: ThreadNode) -> Need:
    if (pool := pool_of(job, thread)) is None:
        return base.party_unseen(thread, "why.runner_unseen")
    works = [work for work in scheduler_roles.works_of(thread) if work.awaits]
    if not works or thread.has("whole_pool"):
        return _queued(pool, thread, names_tasks=False)
    if scheduler_roles.results_arrive(thread):
        return Need(End(Ranking.MOVING, None, fact("end.results_arrive", who=thread, place=thread.wait.place)))
    return _by_task_ids(pool, thread, works[-1]) or _queued(pool, thread, names_tasks=True)


def with_workers(job: Job, thread: ThreadNode, need: Need) -> Need:
    """Return the need with edges to busy workers, which a client or async actor may await in a callback or poll."""
    is_client = scheduler_roles.part_of(thread.proc) == "client" and thread is thread.proc.main
    if thread.mechanism == "cluster" or not (is_client or "task_loop" in thread.roles):
        return need
    if need.end.ranking not in (Ranking.IDLE, Ranking.WAITING) or (pool := pool_of(job, thread)) is None:
        return need
    workers = [worker for worker in pool.busy if worker is not thread and worker.proc.record.in_job]
    if need.end.ranking == Ranking.IDLE:
        # As beside any server, a task may wait on the network by design.
        stalled = (worker for worker in workers if not worker.may_be_working and worker.mechanism != "socket")
        return need._replace(edges=need.edges + guesses(stalled, "possible", "inferred.stuck_task"))
    return need._replace(edges=need.edges + guesses(workers, "possible", "inferred.may_owe_result"))
