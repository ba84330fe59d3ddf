"""Which thread does a healthy job's work, what its step can be read from, and what a later look finds there."""

from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.analysis import progress
from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.job import Job, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import is_accepted
from hangdoctor.analysis.needs import Ranking
from hangdoctor.analysis.parties import serving
from hangdoctor.analysis.progress.changes import value_histories
from hangdoctor.analysis.resolve.threads import tasks
from hangdoctor.knowledge.names import GLOBAL_STEP, WAITING, is_step_counter
from hangdoctor.model import StepSource, Work

_MOST_THREADS = 16


class Found(NamedTuple):
    work: Work
    moving: tuple[StepSource, ...]
    named: tuple[StepSource, ...]
    """Called a step, and too slow to have been seen moving."""


class StepReading(NamedTuple):
    value: int | None = None
    """None once its thread has left the loop."""
    is_no_work: bool = False
    """It changed, and its thread was judged not to work: it counts attempts, or the like."""


def is_called_a_step(source: StepSource) -> bool:
    return is_step_counter(source.name) and "epoch" not in source.name


def step_order(source: StepSource) -> int:
    """Of several that are there, the lowest is the step."""
    if source.kind != "counter":
        return 0 if source.kind == "requests" else 4
    if is_called_a_step(source):
        return 1 if GLOBAL_STEP.search(source.name) else 2
    return 5 if "epoch" in source.name else 3


def _counter(thread: ThreadNode, depth: int, name: str) -> StepSource | None:
    wait, record = thread.wait, thread.record
    if not 0 <= (position := wait.depth(0) - depth) < len(wait.stack):
        return None
    line, task = thread.proc.host.source(wait.stack[position]), thread.task if isinstance(thread, TaskNode) else None
    return StepSource(
        "counter",
        thread.proc.host.snapshot.host,
        thread.proc.record.pid or 0,
        record.tid,
        record.ident,
        task.address if task else None,
        depth,
        wait.stack[position].name,
        name,
        (line.loop.first, line.loop.last) if line and line.loop else None,
    )


def _rising(thread: ThreadNode) -> Iterator[StepSource]:
    """Outermost first, and a local before what is only reached through one. It must be there in most samples."""
    histories = sorted(value_histories(thread).items(), key=lambda each: (each[0][0], not each[0][2].isidentifier()))
    for (depth, _, name), values in histories:
        numbers = [each.number for each in values if isinstance(each.number, int) and each.type != "bool"]
        moves = len(set(numbers)) > 1 and (numbers == sorted(numbers) or is_step_counter(name))
        if moves and 2 * len(numbers) > len(thread.waits) and not WAITING.search(name):
            yield from filter(None, [_counter(thread, depth, name)])


def _named(thread: ThreadNode) -> StepSource | None:
    return _counter(thread, step.depth, step.name) if (step := progress.step_of(thread.wait)) else None


def _of_requests(job: Job, moving: ThreadNode) -> Iterator[StepSource]:
    """The process that has most clients."""
    serves = job.requests or serving.listens(moving) or serving.answers(moving.proc)
    if serves and all(serving.is_parked(each) or serving.listens(each) for each in job.entries):
        listening = [each.proc for each in (*job.requests, *serving.listeners(moving.proc))]
        if listening:
            proc = max(listening, key=lambda each: sum(is_accepted(each, file) for file in each.record.files))
            yield StepSource("requests", proc.host.snapshot.host, proc.record.pid or 0)


def _of_collectives(proc: ProcessNode) -> Iterator[StepSource]:
    if proc.record.samples and proc.record.samples[-1].completed_collectives:
        yield StepSource("collectives", proc.host.snapshot.host, proc.record.pid or 0)


def _workers(job: Job, chain: Chain) -> list[ThreadNode]:
    """Only the entries and those that they wait for, so that no bystander is taken for one."""
    threads = [*(each for each in job.entries if each.is_working), *chain.threads[::-1]][:_MOST_THREADS]
    threads = [each for thread in threads for each in (*tasks.run_by(thread), thread)]
    return [each for each in dict.fromkeys(threads) if each.is_working and each.proc.record.in_job]


def find_work(job: Job, chain: Chain) -> Found | None:
    if chain.end.ranking != Ranking.MOVING or not job.watched:
        return None
    workers = _workers(job, chain)
    counters = {source: thread for thread in workers for source in _rising(thread)}
    best = min(counters, key=step_order, default=None)
    worker, first = counters[best] if best else next(iter(workers), chain.threads[-1]), chain.threads[0]
    others = (each for each in worker.proc.python_threads if each.record.tid != worker.record.tid)
    active = (each.record.tid or 0 for each in others if each.may_be_working or progress.pauses(each))
    work = Work(worker.proc.host.snapshot.host, worker.proc.record.pid or 0, worker.record.tid, tuple(active))
    named = (*filter(None, [_named(first) or _named(worker)]), *_of_collectives(first.proc))
    return Found(work, (*_of_requests(job, first), *filter(None, [best])), named)


def process_of(job: Job, host: str | None, pid: int) -> ProcessNode | None:
    return next((each.by_pid.get(pid) for each in job.hosts if each.snapshot.host == host), None)


def read_step(job: Job, source: StepSource) -> StepReading | None:
    """None where the capture says nothing of it."""
    if (proc := process_of(job, source.host, source.pid)) is None or source.kind == "requests":
        return None
    if source.kind == "collectives":
        return StepReading(proc.record.samples[-1].completed_collectives if proc.record.samples else None)
    threads = (each for each in proc.threads if each.record.tid == source.tid)
    if (thread := proc.task_at.get(source.task) if source.task else next(threads, None)) is None:
        return StepReading()
    numbers: list[int | None] = []
    for wait in (each for each in thread.waits if each.stack):
        position = wait.depth(0) - source.depth
        frame = wait.stack[position] if 0 <= position < len(wait.stack) else None
        first, last = source.lines or (0, float("inf"))
        is_there = frame and frame.name == source.function and first <= (frame.line or first) <= last
        value = wait.value(position, source.name) if is_there else None
        numbers.append(value.number if value and isinstance(value.number, int) else None)
    is_no_work = len(set(numbers) - {None}) > 2 and not thread.is_working
    return StepReading(numbers[-1], is_no_work) if numbers else None


def idles_by_design(job: Job, source: StepSource | None) -> bool:
    """Of an idle job. A server's counter stands between requests; a training loop's stands beside its metrics page."""
    if source is None or source.kind != "counter" or not is_called_a_step(source):
        return True
    own = (each for each in job.entries if (each.proc.record.pid, each.record.tid) == (source.pid, source.tid))
    return not any(each.mechanism not in ("idle", "message", "socket", "event_loop") for each in own)
