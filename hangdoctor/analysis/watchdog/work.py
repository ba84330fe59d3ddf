"""Which thread does a healthy job's work, what its step can be read from, and what a later check finds there."""

from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.analysis import progress
from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.job import Job, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import is_accepted
from hangdoctor.analysis.job.results import Wait
from hangdoctor.analysis.needs import Ranking
from hangdoctor.analysis.parties import serving
from hangdoctor.analysis.progress.changes import value_histories
from hangdoctor.analysis.resolve.threads import tasks
from hangdoctor.knowledge.names import GLOBAL_STEP, WAITING, is_step_counter
from hangdoctor.model import StepSource, Work

_MOST_THREADS = 16


class WorkSources(NamedTuple):
    """What a check of a healthy job shows: the working thread, and the sources from which its step may be read."""

    work: Work
    moving: tuple[StepSource, ...]
    named: tuple[StepSource, ...]
    """The sources that only their name or kind recommends. They may be too slow to have been seen moving."""


class StepReading(NamedTuple):
    value: int | None = None
    """None once the counter's thread has left the loop."""
    is_no_work: bool = False
    """The counter changed, but its thread was judged not to work: it counts attempts, or the like."""


def is_called_a_step(source: StepSource) -> bool:
    return is_step_counter(source.name) and "epoch" not in source.name


def step_order(source: StepSource) -> int:
    """Return a sort key. Of several sources, the lowest is taken for the step."""
    if source.kind != "counter":
        return 0 if source.kind == "requests" else 4
    if is_called_a_step(source):
        return 1 if GLOBAL_STEP.search(source.name) else 2
    return 5 if "epoch" in source.name else 3


def _counter(thread: ThreadNode, depth: int, name: str) -> StepSource | None:
    if (frame := thread.wait.frame_at(depth)) is None:
        return None
    line = thread.proc.host.source(frame)
    return StepSource(
        "counter",
        *_address(thread.proc),
        tid=thread.record.tid,
        ident=thread.record.ident,
        task=thread.task.address if isinstance(thread, TaskNode) else None,
        depth=depth,
        function=frame.name,
        name=name,
        lines=(line.loop.first, line.loop.last) if line and line.loop else None,
    )


def _address(proc: ProcessNode) -> tuple[str | None, int]:
    return proc.host.snapshot.host, proc.record.pid or 0


def _rising_counters(thread: ThreadNode) -> Iterator[StepSource]:
    """Yield the integers that rise and are there in most samples: outermost first, and locals before attributes."""
    histories = value_histories(thread)
    for key in sorted(histories, key=lambda variable: (variable[0], not variable[2].isidentifier())):
        depth, _, name = key
        numbers = [value.number for value in histories[key] if isinstance(value.number, int) and value.type != "bool"]
        moves = len(set(numbers)) > 1 and (numbers == sorted(numbers) or is_step_counter(name))
        is_a_counter = moves and 2 * len(numbers) > len(thread.waits) and not WAITING.search(name)
        if is_a_counter and (source := _counter(thread, depth, name)):
            yield source


def _named_counter(thread: ThreadNode) -> StepSource | None:
    return _counter(thread, step.depth, step.name) if (step := progress.step_of(thread.wait)) else None


def _answered_requests(job: Job, moving: ThreadNode) -> StepSource | None:
    """Return, for a server, the requests of the process that has most clients."""
    serves = job.requests or serving.listens(moving) or serving.answers(moving.proc)
    if not serves or not all(serving.is_parked(entry) or serving.listens(entry) for entry in job.entries):
        return None
    servers = [thread.proc for thread in (*job.requests, *serving.listeners(moving.proc))]
    busiest = max(servers, key=lambda proc: sum(is_accepted(proc, file) for file in proc.record.files), default=None)
    return StepSource("requests", *_address(busiest)) if busiest else None


def _completed_collectives(proc: ProcessNode) -> int | None:
    return proc.record.samples[-1].completed_collectives if proc.record.samples else None


def _workers(job: Job, chain: Chain) -> list[ThreadNode]:
    """Return the working threads among the entries and what they wait for, so that no bystander is among them."""
    threads = [*(entry for entry in job.entries if entry.is_working), *chain.threads[::-1]][:_MOST_THREADS]
    nodes = dict.fromkeys(node for thread in threads for node in (*tasks.run_by(thread), thread))
    return [node for node in nodes if node.is_working and node.proc.record.in_job]


def find_work(job: Job, chain: Chain) -> WorkSources | None:
    if chain.end.ranking != Ranking.MOVING or not job.watched:
        return None
    first, workers = chain.threads[0], _workers(job, chain)
    counters = {source: thread for thread in workers for source in _rising_counters(thread)}
    best = min(counters, key=step_order, default=None)
    worker = counters[best] if best else next(iter(workers), chain.threads[-1])
    collectives = StepSource("collectives", *_address(first.proc)) if _completed_collectives(first.proc) else None
    moving = _answered_requests(job, first), best
    named = _named_counter(first) or _named_counter(worker), collectives
    beside = (thread for thread in worker.proc.python_threads if thread.record.tid != worker.record.tid)
    active = tuple(thread.record.tid or 0 for thread in beside if thread.may_be_working or progress.pauses(thread))
    work = Work(*_address(worker.proc), worker.record.tid, active)
    return WorkSources(work, tuple(filter(None, moving)), tuple(filter(None, named)))


def process_of(job: Job, host_name: str | None, pid: int) -> ProcessNode | None:
    return next((host.by_pid.get(pid) for host in job.hosts if host.snapshot.host == host_name), None)


def _value_in(wait: Wait, counter: StepSource) -> int | None:
    """Return the counter's value in one sample, if the thread was still in the counter's function and loop."""
    frame = wait.frame_at(counter.depth)
    first, last = counter.lines or (0, float("inf"))
    if frame is None or frame.name != counter.function or not first <= (frame.line or first) <= last:
        return None
    value = wait.value(wait.depth(0) - counter.depth, counter.name)
    return value.number if value and isinstance(value.number, int) else None


def read_step(job: Job, source: StepSource) -> StepReading | None:
    """Return what the capture shows of the source, or None if it shows nothing."""
    proc = process_of(job, source.host, source.pid)
    if proc is None or source.kind == "requests":
        return None
    if source.kind == "collectives":
        return StepReading(_completed_collectives(proc))
    thread = proc.task_at.get(source.task) if source.task else proc.by_tid.get(source.tid)
    if thread is None:
        return StepReading()
    numbers = [_value_in(wait, source) for wait in thread.waits if wait.stack]
    is_no_work = len(set(numbers) - {None}) > 2 and not thread.is_working
    return StepReading(numbers[-1], is_no_work) if numbers else None


def idles_by_design(job: Job, source: StepSource | None) -> bool:
    """Return whether an idle job's step may rightly stay the same.

    A server's counter stays the same between requests. A stuck training loop can look idle too, beside a metrics page.
    """
    if source is None or source.kind != "counter" or not is_called_a_step(source):
        return True
    owners = (entry for entry in job.entries if (entry.proc.record.pid, entry.record.tid) == (source.pid, source.tid))
    return all(entry.mechanism in ("idle", "message", "socket", "event_loop") for entry in owners)
