"""The workers of a scheduler such as Ray or Dask, and what each has in hand."""

import functools
from dataclasses import dataclass

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode, scheduler_roles
from hangdoctor.analysis.job.channels import is_accepted, socket_peer
from hangdoctor.analysis.parties import family
from hangdoctor.knowledge.scheduler_rows import pool_named
from hangdoctor.model import PoolStatus, PoolTask

# Ray's autoscaler writes its status every 5 s.
_FRESH_STATUS_S = 30


@dataclass(eq=False)
class Pool:
    """One scheduler's workers, including the workers that serve other jobs."""

    job: Job
    name: str

    @functools.cached_property
    def members(self) -> list[ProcessNode]:
        living = (proc for proc in self.job.procs if not proc.dead)
        return [proc for proc in living if proc.record.pool and proc.record.pool.pool == self.name]

    @functools.cached_property
    def servers(self) -> list[ThreadNode]:
        """The threads that take tasks from the scheduler."""
        works = {thread: scheduler_roles.works_of(thread) for proc in self.job.procs for thread in proc.threads}
        return [thread for thread in works if any(work.serves and work.pool == self.name for work in works[thread])]

    @functools.cached_property
    def runners(self) -> dict[PoolTask, ThreadNode]:
        works = ((thread, work) for thread in self.servers for work in scheduler_roles.works_of(thread))
        return {task: thread for thread, work in works for task in work.runs}

    @functools.cached_property
    def actors(self) -> dict[str | None, ProcessNode]:
        return {actor: proc for proc in self.members if (actor := scheduler_roles.actor_of(proc))}

    @functools.cached_property
    def busy(self) -> list[ThreadNode]:
        """The threads that have a task in hand, except in the scheduler's own actors."""
        living = (thread for thread in self.servers if not thread.proc.dead)
        active = (thread for thread in living if thread.is_working or not thread.is_idle)
        busy = [thread for thread in active if not scheduler_roles.actor_of(thread.proc) or _works_for_the_user(thread)]
        in_actors = (thread for proc in self.actors.values() for thread in proc.python_threads)
        return list(dict.fromkeys([*busy, *filter(_works_for_the_user, in_actors)]))

    @functools.cached_property
    def starting(self) -> list[ThreadNode]:
        """The workers that have yet to take their first task, and the programs that install what a worker needs."""
        children = (child for proc in self.members if scheduler_roles.is_daemon(proc) for child in proc.children)
        workers = (child for child in children if scheduler_roles.part_of(child) in (None, "worker") and not child.dead)
        return [worker.main for worker in workers if not (worker.record.samples and _has_always_served(worker))]

    @functools.cached_property
    def halted(self) -> list[ThreadNode]:
        parts = {proc: scheduler_roles.part_of(proc) for proc in self.members if proc.main.mechanism == "stopped"}
        plain_workers = {proc for proc in parts if parts[proc] == "worker" and not scheduler_roles.actor_of(proc)}
        return [proc.main for proc in parts if parts[proc] == "node" or proc in plain_workers]

    @functools.cached_property
    def status(self) -> PoolStatus | None:
        statuses = (status for host in self.job.hosts for status in host.snapshot.pools if status.pool == self.name)
        return next((status for status in statuses if (status.age_s or 0) <= _FRESH_STATUS_S), None)

    @property
    def how_to_reach(self) -> Fact | None:
        return fact("now.reach_nodes", match=known.match) if (known := pool_named(self.name)) else None

    def threads_of(self, actor: ProcessNode) -> list[ThreadNode]:
        """Return the threads that keep an actor from a call, or the tasks that run the call as a coroutine."""
        if actor.main.mechanism == "stopped":
            return [actor.main]
        loops = [thread for thread in actor.threads if "task_loop" in thread.roles]
        if not loops:
            active = (thread for thread in actor.threads if thread.present and not thread.is_idle)
            return [thread for thread in active if thread in self.servers]
        # A library's own actor, such as a queue, has none of the job's code in its tasks.
        tasks = (task for task in actor.typical_tasks if task.lasts and task.loop in loops)
        return [task for task in tasks if not _runs_own_tasks(task.loop)] or loops

    @functools.cached_property
    def unread(self) -> list[ProcessNode]:
        """The job's processes of which no stack was read. Any of them may be a worker."""
        return family.unread_processes(self.job)

    def is_whole(self, waiter: ThreadNode) -> bool:
        """Return whether every worker that might have the waiter's task was read."""
        if nodes := sum(scheduler_roles.part_of(proc) == "node" for proc in self.members):
            return self.status is not None and self.status.nodes <= nodes
        # Here the scheduler runs in the client, and each worker is connected to it.
        proc = waiter.proc.parent if scheduler_roles.serves(waiter) and waiter.proc.parent else waiter.proc
        accepted = (file for file in proc.record.files if file.socket and file.socket.peer and is_accepted(proc, file))
        return bool(self.servers) and all(socket_peer(self.job, proc, file) for file in accepted)


_cached_pool = functools.lru_cache(maxsize=2)(Pool)


def _has_always_served(proc: ProcessNode) -> bool:
    first_samples = (thread.record.samples[0] for thread in proc.threads)
    return any(sample.index == 0 and sample.work and sample.work.serves for sample in first_samples)


def _works_for_the_user(thread: ThreadNode) -> bool:
    if "background" in thread.roles:
        return False
    return any(map(scheduler_roles.in_own_code, thread.waits)) or _runs_own_tasks(thread)


def pool_of(job: Job, thread: ThreadNode) -> Pool | None:
    if works := scheduler_roles.works_of(thread):
        return _cached_pool(job, works[-1].pool)
    return _cached_pool(job, thread.proc.record.pool.pool) if thread.proc.record.pool else None


def _runs_own_tasks(thread: ThreadNode) -> bool:
    tasks = (task for task in thread.proc.typical_tasks if task.loop is thread and progress.runs_user_code(task))
    return thread.is_between_tasks and not all(map(progress.only_logs, tasks))
