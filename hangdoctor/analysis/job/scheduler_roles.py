"""What each process and thread is to a scheduler such as Ray or Dask."""

from hangdoctor.analysis.job.nodes import ProcessNode, ProcessWaits, ThreadNode
from hangdoctor.analysis.job.results import ThreadWaits, Wait
from hangdoctor.knowledge.catalog import basic_waits
from hangdoctor.knowledge.paths import is_library
from hangdoctor.knowledge.ranks import standard
from hangdoctor.model import PoolPart, PoolWork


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


def in_own_code(wait: Wait) -> bool:
    return any(not is_library(frame.file or "") for frame in wait.stack)


def takes_new_tasks(thread: ThreadNode) -> bool:
    """Return whether the thread went from one of the scheduler's tasks to another.

    An actor is also polled, by its library or with a trivial method, so only calls in the job's own code count.
    """
    waits = [(wait, wait.sample.work) for wait in thread.waits if wait.sample.work and wait.sample.work.serves]
    if len({work.taken for _, work in waits} - {None}) > 1:
        return True
    if actor_of(thread.proc):
        return len({work.runs[0] for wait, work in waits if work.runs and in_own_code(wait)}) > 1
    return len({work.runs[0] for _, work in waits if work.runs}) > 1


def _as_idle(wait: Wait) -> Wait:
    idle = basic_waits().waits["daemon"]
    return wait if wait.has("halted") else wait._replace(mechanism=idle.mechanism, label=idle.label, traits=())


def _as_daemon(waits: ThreadWaits) -> ThreadWaits:
    by_sample = list(map(_as_idle, waits.by_sample))
    return ThreadWaits(by_sample, _as_idle(waits.usual), frozenset({"service", "background"}))


def _does_the_work(thread: ThreadNode, waits: ThreadWaits) -> bool:
    if "work" in waits.roles:
        return True
    serves_as_a_rank = standard().rank in thread.proc.variables and serves(thread)
    return (serves_as_a_rank or waits.usual.has("collective")) and in_own_code(waits.usual)


def _output_thread(threads: dict[ThreadNode, ThreadWaits]) -> ThreadNode | None:
    """Return the thread that waits for a step's result, in a server's worker whose main thread only queues steps."""
    waiting = (thread for thread, waits in threads.items() if "output" in waits.roles and waits.usual.has("cuda"))
    return next(waiting, None)


def with_work_first(proc: ProcessNode, described: ProcessWaits) -> ProcessWaits:
    """Put the thread that does the rank's work first, where the main thread only runs a library's loop."""
    threads = described.threads
    if is_daemon(proc):
        return described._replace(threads={thread: _as_daemon(waits) for thread, waits in threads.items()})
    main, main_waits = next(iter(threads.items()))
    hands_work_on = serves(main) and any("work" in waits.roles for waits in threads.values())
    if in_own_code(main_waits.usual) and not hands_work_on:
        return described
    main_idles = main_waits.usual.mechanism == "idle"
    workers = [thread for thread, waits in threads.items() if thread.present and _does_the_work(thread, waits)]
    if workers and (main_idles or "work" in threads[workers[0]].roles):
        worker = min(workers, key=lambda thread: not threads[thread].usual.has("communicates"))
        return described._replace(threads={worker: threads[worker]} | threads)
    if main_idles and (output := _output_thread(threads)):
        return described._replace(threads={output: threads[output]} | threads)
    if "work_host" in described.roles and main_idles and proc.coverage.threads:
        return described._replace(threads=threads | {main: main_waits._replace(roles=main_waits.roles | {"exiting"})})
    return described


def results_arrive(thread: ThreadNode) -> bool:
    """Return whether the thread waits for a scheduler, and for other results than it did in an earlier sample."""
    if thread.mechanism != "cluster" or thread.has("whole_pool"):
        return False
    return len({frozenset(work.awaits) for work in works_of(thread) if work.awaits}) > 1
