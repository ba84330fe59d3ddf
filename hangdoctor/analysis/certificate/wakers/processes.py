"""The wakers of a wait for other processes: children, pools, DataLoader workers and a scheduler's workers."""

from hangdoctor.analysis.certificate import activity, stillness
from hangdoctor.analysis.certificate.terms import Objection
from hangdoctor.analysis.certificate.wakers.base import Anyone, Wakers, anyone_in, is_quiet, party_unseen
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, Node, ProcessNode, ThreadNode, scheduler_roles
from hangdoctor.analysis.job.channels import far_ends
from hangdoctor.analysis.parties import absences, family, holders, native
from hangdoctor.analysis.parties.shortages import worst_shortage
from hangdoctor.analysis.parties.workers import Pool, pool_of
from hangdoctor.knowledge.rows import Role
from hangdoctor.model import PoolWork


def relatives(proc: ProcessNode) -> tuple[Node, ...]:
    """Return all that may share a queue or a lock with a process: its parent, and everything below that parent."""
    return anyone_in([proc.parent or proc])


def busy_workers(thread: ThreadNode, role: Role) -> tuple[Node, ...]:
    workers = (child for child in family.live_children(thread.proc) if role in child.roles)
    return tuple(worker.main for worker in workers if not worker.main.is_idle)


def _of_departed_child(thread: ThreadNode) -> Wakers:
    """Return the processes that keep its pipes open, and the waiter's own, in which anything may end the wait."""
    if keepers := absences.pipe_keepers(thread):
        return Wakers(anyone_in(keepers), outside=fact("outside.pipe"))
    return Wakers((Anyone(thread.proc),), outside=fact("outside.other_threads", who=thread.proc))


def of_child(job: Job, thread: ThreadNode) -> Wakers:
    if absences.awaits_departed_child(thread):
        return _of_departed_child(thread)
    named = holders.awaited_children(thread)
    if children := named or family.live_children(thread.proc):
        return Wakers(tuple(child.main for child in children), "maybe all", is_named=bool(named) or len(children) == 1)
    if not thread.proc.record.in_job:
        # The child is the job itself, as where a script serves the job that it has started.
        return Wakers()
    return Wakers(objection=Objection("read", fact("objection.child_unseen", who=thread), about=thread))


def of_pool(job: Job, thread: ThreadNode) -> Wakers:
    proc = thread.proc
    pooled = (worker for worker in proc.python_threads if "pool_worker" in worker.roles and worker is not proc.main)
    if busy := (*busy_workers(thread, "pool_worker"), *(worker for worker in pooled if not worker.is_idle)):
        return Wakers(busy, "maybe all", is_named=True)
    if handler := holders.busy_result_handler(proc):
        return Wakers((handler,), is_named=True)
    return Wakers(anyone_in([proc]))


def of_loader(job: Job, thread: ThreadNode) -> Wakers:
    """Return the workers that have a batch in hand. Batches are returned in order, so each of them is needed."""
    if busy := busy_workers(thread, "loader_worker"):
        return Wakers(busy, "all", is_named=True)
    return Wakers(anyone_in([thread.proc]))


def of_channel(job: Job, thread: ThreadNode) -> Wakers:
    proc, files = thread.proc, thread.wait.files
    # A semaphore has no descriptor, and the eventfd on which ZeroMQ waits has no other end.
    if all(file.kind == "other" for file in files):
        return Wakers(relatives(proc), outside=fact("outside.peer") if files else None)
    peers = [peer for file in files for peer in far_ends(proc, file)]
    # A process that may not be read does not show which pipes it has.
    peers += [member for member in job.members if member.coverage.denied]
    is_remote = any(file.socket and not far_ends(proc, file) for file in files)
    return Wakers((Anyone(proc), *map(Anyone, peers)), outside=fact("outside.peer") if is_remote else None)


def of_pipeline(job: Job, thread: ThreadNode) -> Wakers:
    proc = thread.proc
    threads = [*proc.python_threads, *(child.main for child in family.live_children(proc))]
    if helper := native.working_thread(proc) or native.busy_stage(threads):
        return Wakers(objection=stillness.at_work(helper))
    in_hand = [stage for stage in threads if stage is not thread and native.holds_an_element(stage)]
    if thread.has("polls") and not in_hand and not family.failed_children(proc):
        # Links that poll wake whether or not they are given anything, so a trickle cannot be told from nothing.
        return party_unseen(thread)
    return Wakers((*in_hand, *anyone_in([proc])), outside=fact("outside.native"))


def of_helper(job: Job, thread: ThreadNode) -> Wakers:
    """Return a library's service only if it cannot run. A running service may upload for hours, or keep retrying."""
    if stopped := [service.main for service in family.services(job, thread.proc) if service.main.has("halted")]:
        return Wakers(tuple(stopped), is_named=True)
    return party_unseen(thread)


def _of_queued_task(job: Job, pool: Pool, thread: ThreadNode) -> Wakers:
    """Return who may free a worker for a task that no thread was seen to run."""
    if pool.halted:
        return Wakers(tuple(pool.halted), "maybe all")
    if pool.starting or (pool.status and pool.status.starting_nodes):
        return Wakers(objection=Objection("no way out", fact("objection.workers_start"), about=thread))
    if not pool.is_whole(thread):
        return Wakers(objection=Objection("read", fact("objection.nodes_unread"), pool.how_to_reach, thread))
    busy = [worker for worker in pool.busy if worker is not thread]
    is_short = pool.status is not None and worst_shortage(pool.status) is not None
    may_need_no_task = thread.has("signal") or scheduler_roles.serves(thread)
    if not (busy or is_short or may_need_no_task):
        return party_unseen(thread)
    return Wakers((*busy, *map(Anyone, pool.unread)), outside=fact("outside.scheduler"))


def of_cluster(job: Job, thread: ThreadNode) -> Wakers:
    if (pool := pool_of(job, thread)) is None:
        return party_unseen(thread)
    works = [] if thread.has("whole_pool") else [work for work in scheduler_roles.works_of(thread) if work.awaits]
    return _of_awaited_tasks(job, pool, thread, works[-1]) if works else _of_queued_task(job, pool, thread)


def _of_awaited_tasks(job: Job, pool: Pool, thread: ThreadNode, work: PoolWork) -> Wakers:
    tasks = work.awaits
    runners = {task: runner for task in tasks if (runner := pool.runners.get(task)) and not runner.is_idle}
    actors = {task: pool.actors[task.actor] for task in tasks if task not in runners and task.actor in pool.actors}
    parties = [*runners.values(), *(held for actor in actors.values() for held in pool.threads_of(actor))]
    if not parties:
        return _of_queued_task(job, pool, thread)
    is_every_task = len(runners) + len(actors) == len(tasks) and not work.awaits_more
    if is_every_task and len(parties) == 1:
        return Wakers(tuple(parties), is_named=True)
    if not thread.has("any_result") and runners:
        return Wakers(tuple(runners.values()), "all", is_named=True)
    if is_every_task:
        return Wakers(tuple(parties), outside=fact("outside.scheduler"))
    queued = _of_queued_task(job, pool, thread)
    return queued._replace(parties=(*parties, *queued.parties), needs="any")


def with_workers(job: Job, thread: ThreadNode, wakers: Wakers) -> Wakers:
    """Return these wakers, and a pool's workers too: any of them can feed a queue here by a call that has no stack."""
    if wakers.is_named or wakers.objection or (pool := pool_of(job, thread)) is None:
        return wakers
    if not pool.is_whole(thread) and thread.mechanism != "sleep":
        return Wakers(objection=Objection("read", fact("objection.nodes_unread"), pool.how_to_reach, thread))
    workers = (worker for worker in (*pool.busy, *pool.starting) if worker.proc.record.in_job)
    return wakers._replace(parties=(*wakers.parties, *workers), outside=fact("outside.scheduler"))


def of_idle(job: Job, thread: ThreadNode) -> Wakers:
    """Return nobody for a pool's worker, whose parent is judged by itself. A server waits for the outside."""
    is_a_worker = bool(thread.proc.roles & {"pool_worker", "loader_worker"})
    return Wakers(outside=None if is_a_worker and is_quiet(thread) else fact("outside.client"))


def of_dead(job: Job, thread: ThreadNode) -> Wakers:
    proc = thread.proc
    living = [sibling for sibling in proc.threads if sibling.mechanism != "dead" and sibling.present]
    if worker := next(filter(activity.does_work, living), None):
        return Wakers(objection=stillness.at_work(worker))
    if living:
        return Wakers(outside=fact("outside.kernel"))
    if proc.record.vanished:
        return Wakers(objection=Objection("still", fact("objection.just_ended", who=proc), about=thread))
    return Wakers(is_named=True)
