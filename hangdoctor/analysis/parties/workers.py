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
    """One library's workers, those that serve other jobs included."""

    job: Job
    name: str

    @functools.cached_property
    def members(self) -> list[ProcessNode]:
        living = (proc for proc in self.job.procs if not proc.dead)
        return [proc for proc in living if proc.record.pool and proc.record.pool.pool == self.name]

    @functools.cached_property
    def servers(self) -> list[ThreadNode]:
        threads = (thread for proc in self.job.procs for thread in proc.threads)
        return [
            each for each in threads if any(w.serves and w.pool == self.name for w in scheduler_roles.works_of(each))
        ]

    @functools.cached_property
    def runners(self) -> dict[PoolTask, ThreadNode]:
        return {task: thread for thread in self.servers for task in scheduler_roles.tasks_run(thread)}

    @functools.cached_property
    def actors(self) -> dict[str | None, ProcessNode]:
        return {actor: proc for proc in self.members if (actor := scheduler_roles.actor_of(proc))}

    @functools.cached_property
    def busy(self) -> list[ThreadNode]:
        """The threads that have a task in hand, less those of the library's own actors."""
        found = [each for each in self.servers if not each.proc.dead and (each.is_working or not each.is_idle)]
        found = [each for each in found if not scheduler_roles.actor_of(each.proc) or _works_for_the_user(each)]
        of_actors = (thread for proc in self.actors.values() for thread in proc.python_threads)
        return list(dict.fromkeys([*found, *(each for each in of_actors if _works_for_the_user(each))]))

    @functools.cached_property
    def starting(self) -> list[ThreadNode]:
        """A worker that has yet to take its first task, or a program that installs what it needs."""
        below = (child for proc in self.members if scheduler_roles.is_daemon(proc) for child in proc.children)
        new = (each for each in below if scheduler_roles.part_of(each) in (None, "worker") and not each.dead)
        return [each.main for each in new if not (each.record.samples and _has_always_served(each))]

    @functools.cached_property
    def halted(self) -> list[ThreadNode]:
        needed = (proc for proc in self.members if scheduler_roles.part_of(proc) == "node" or _is_plain_worker(proc))
        return [proc.main for proc in needed if proc.main.mechanism == "stopped"]

    @functools.cached_property
    def status(self) -> PoolStatus | None:
        found = (each for host in self.job.hosts for each in host.snapshot.pools if each.pool == self.name)
        return next((each for each in found if (each.age_s or 0) <= _FRESH_STATUS_S), None)

    @property
    def how_to_ask(self) -> Fact | None:
        return fact("now.ask_scheduler", how=known.ask) if (known := pool_named(self.name)) else None

    @property
    def how_to_reach(self) -> Fact | None:
        return fact("now.reach_nodes", match=known.match) if (known := pool_named(self.name)) else None

    def threads_of(self, actor: ProcessNode) -> list[ThreadNode]:
        """The threads that keep it from a call, or that run the call as a coroutine."""
        if actor.main.mechanism == "stopped":
            return [actor.main]
        loops = [each for each in actor.threads if "task_loop" in each.roles]
        # A library's own actor, such as a queue, has none of the job's code in its tasks.
        if calls := [
            each for each in actor.typical_tasks if each.lasts and each.loop in loops and not _runs_own_tasks(each.loop)
        ]:
            return [*calls]
        return loops or [each for each in actor.threads if each in self.servers and each.present and not each.is_idle]

    @functools.cached_property
    def unread(self) -> list[ProcessNode]:
        """The job's processes of which no stack was read. Any of them may be a worker."""
        return family.unread_processes(self.job)

    def is_whole(self, waiter: ThreadNode) -> bool:
        """Every worker that might have the task was read."""
        if nodes := sum(scheduler_roles.part_of(proc) == "node" for proc in self.members):
            return self.status is not None and self.status.nodes <= nodes
        # Here the scheduler runs in the client, and each worker is connected to it.
        proc = waiter.proc.parent if scheduler_roles.serves(waiter) and waiter.proc.parent else waiter.proc
        accepted = (file for file in proc.record.files if file.socket and file.socket.peer and is_accepted(proc, file))
        return bool(self.servers) and all(socket_peer(self.job, proc, file) for file in accepted)


@functools.lru_cache(maxsize=2)
def _pool(job: Job, name: str) -> Pool:
    return Pool(job, name)


def _is_plain_worker(proc: ProcessNode) -> bool:
    return scheduler_roles.part_of(proc) == "worker" and not scheduler_roles.actor_of(proc)


def _has_always_served(proc: ProcessNode) -> bool:
    firsts = (thread.record.samples[0] for thread in proc.threads)
    return any(each.index == 0 and each.work and each.work.serves for each in firsts)


def _works_for_the_user(thread: ThreadNode) -> bool:
    return "background" not in thread.roles and (
        any(map(scheduler_roles.in_own_code, thread.waits)) or _runs_own_tasks(thread)
    )


def pool_of(job: Job, thread: ThreadNode) -> Pool | None:
    if works := scheduler_roles.works_of(thread):
        return _pool(job, works[-1].pool)
    return _pool(job, thread.proc.record.pool.pool) if thread.proc.record.pool else None


def _runs_own_tasks(thread: ThreadNode) -> bool:
    tasks = thread.proc.typical_tasks if thread.is_between_tasks else ()
    return any(
        task.loop is thread and progress.runs_user_code(task) and not progress.is_chatter(task) for task in tasks
    )
