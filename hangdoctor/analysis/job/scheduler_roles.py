"""What each process and thread is to a pool of workers, such as Ray's or Dask's."""

from hangdoctor.analysis.job import ProcessNode, ProcessWaits, ThreadNode
from hangdoctor.analysis.job.results import ThreadWaits, Wait
from hangdoctor.knowledge.paths import is_library
from hangdoctor.knowledge.ranks import standard
from hangdoctor.model import PoolPart, PoolTask, PoolWork


def part_of(proc: ProcessNode) -> PoolPart | None:
    return proc.record.pool.part if proc.record.pool else None


def is_daemon(proc: ProcessNode) -> bool:
    return proc.record.pool is not None and proc.record.pool.is_daemon


def actor_of(proc: ProcessNode) -> str | None:
    return proc.record.pool.actor if proc.record.pool else None


def works_of(thread: ThreadNode) -> list[PoolWork]:
    return [sample.work for sample in thread.record.samples if sample.work]


def serves(thread: ThreadNode) -> bool:
    return any(work.serves for work in works_of(thread))


def tasks_run(thread: ThreadNode) -> set[PoolTask]:
    return {task for work in works_of(thread) for task in work.runs}


def in_own_code(wait: Wait) -> bool:
    return any(not is_library(frame.file or "") for frame in wait.stack)


def takes_new_tasks(thread: ThreadNode) -> bool:
    """An actor is also polled, by its library or with a trivial method, so it must be caught at work more than once."""
    waits = [(wait, work) for wait in thread.waits if (work := wait.sample.work) and work.serves]
    if len({work.taken for _, work in waits} - {None}) > 1:
        return True
    if actor_of(thread.proc):
        return len({work.runs[0] for wait, work in waits if work.runs and in_own_code(wait)}) > 1
    return len({work.runs[0] for _, work in waits if work.runs}) > 1


def _as_daemon(found: ThreadWaits) -> ThreadWaits:
    def serving(wait: Wait) -> Wait:
        return (
            wait if wait.has("halted") else wait._replace(mechanism="idle", label="the cluster's requests", traits=())
        )

    return ThreadWaits(list(map(serving, found.by_sample)), serving(found.usual), frozenset({"service", "background"}))


def _does_the_work(thread: ThreadNode, found: ThreadWaits) -> bool:
    if "work" in found.roles:
        return True
    is_rank = standard().rank in thread.proc.variables or found.usual.has("collective")
    return is_rank and in_own_code(found.usual) and (serves(thread) or found.usual.has("collective"))


def with_work_first(proc: ProcessNode, described: ProcessWaits) -> ProcessWaits:
    """Where the main thread is only a library's loop, the thread that does the rank's work stands for the process."""
    threads = described.threads
    if is_daemon(proc):
        return described._replace(threads={thread: _as_daemon(found) for thread, found in threads.items()})
    main, first = next(iter(threads.items()))
    if in_own_code(first.usual) and not (serves(main) and any("work" in each.roles for each in threads.values())):
        return described
    able = [thread for thread, found in threads.items() if thread.present and _does_the_work(thread, found)]
    if able and (first.usual.mechanism == "idle" or "work" in threads[able[0]].roles):
        worker = min(able, key=lambda thread: not threads[thread].usual.has("communicates"))
        return described._replace(threads={worker: threads[worker]} | threads)
    if "work_host" in described.roles and first.usual.mechanism == "idle" and proc.coverage.threads:
        return described._replace(threads=threads | {main: first._replace(roles=first.roles | {"exiting"})})
    return described


def results_arrive(thread: ThreadNode) -> bool:
    """Return whether it waits for the pool, and for other results than it did in an earlier sample."""
    if thread.mechanism != "cluster" or thread.has("whole_pool"):
        return False
    return len({frozenset(work.awaits) for work in works_of(thread) if work.awaits}) > 1
