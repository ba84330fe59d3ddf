"""The nodes of a job: hosts, groups, processes, threads and tasks. They all refer to each other."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hangdoctor import model
from hangdoctor.analysis.job.results import Motion, Progress, ThreadWaits, Wait
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.mechanisms import Mechanism, Trait
from hangdoctor.knowledge.rows import Role
from hangdoctor.model.communicators import Communicator
from hangdoctor.phrases import grouped

_MOST_ALIKE = 4


class Coverage(NamedTuple):
    """What was read of a process. Where something was not, its absence from the capture shows nothing."""

    clock: bool
    """The samples have times and scheduler counts, so that stillness can be seen."""
    threads: bool
    """Every thread is there, each with its system call."""
    family: bool
    """The parent, children, environment and exit status are the real ones."""
    gaps: bool
    """Some read of the process was refused, failed or was cut short."""
    denied: bool = False
    """There was no right to trace the process."""
    lacks_calls: bool = False
    """The process was watched, but no system calls were shown, and so neither their files nor their timeouts."""
    lacks_holders: bool = False
    """The holders of locks were not read, as with musl."""


class ProcessWaits(NamedTuple):
    """What the stage `recognise` finds of a process."""

    threads: dict["ThreadNode", ThreadWaits]
    """The first thread stands for the process: its main thread, if that was seen."""
    roles: frozenset[Role]


@dataclass(eq=False)
class Host:
    snapshot: model.Snapshot
    procs: list["ProcessNode"] = field(default_factory=list)
    by_pid: dict[int | None, "ProcessNode"] = field(default_factory=dict)

    @functools.cached_property
    def _sources(self) -> dict[tuple[str | None, int | None], model.SourceLine]:
        return {(source.file, source.line): source for source in self.snapshot.sources}

    def source(self, frame: model.Frame | None) -> model.SourceLine | None:
        return self._sources.get((frame.file, frame.line)) if frame else None

    def sources(self, stack: tuple[tuple[str, str, int], ...]) -> list[model.SourceLine]:
        """Return the source lines that were read of a recorded call's stack, innermost first."""
        return [source for _, file, line in stack if (source := self._sources.get((file, line)))]

    def stack(self, number: int | None) -> model.Stack:
        return self.snapshot.stacks[number] if number is not None and 0 <= number < len(self.snapshot.stacks) else ()

    @functools.cached_property
    def open_files(self) -> dict[str, list[tuple["ProcessNode", model.OpenFile]]]:
        """The processes that have each path, pipe or socket open."""
        return grouped((file.path, (proc, file)) for proc in self.procs for file in proc.record.files)

    @property
    def gpus(self) -> tuple[model.Gpu, ...]:
        return self.snapshot.driver.gpus if self.snapshot.driver else ()


class Node:
    """Whatever can wait or be waited for. Each kind has its own case in `resolve`."""


@dataclass(eq=False)
class Group(Node):
    """All the ranks of one job. As a node, it is a collective of which there is no record, assumed to need them all."""

    members: list["ProcessNode"]
    size: int | None = None


@dataclass(eq=False)
class ProcessNode:
    record: model.Process
    host: Host
    coverage: Coverage
    threads: list["ThreadNode"] = field(default_factory=list)
    tasks: list["TaskNode"] = field(default_factory=list)
    parent: "ProcessNode | None" = None
    children: list["ProcessNode"] = field(default_factory=list)
    alone: bool = False
    """This is the job's only process."""
    held_gpu: model.Gpu | None = None
    """The GPU that it works on, among the GPUs on which the driver lists it."""
    gpu: model.Gpu | None = None
    """The held GPU, or else the GPU that its environment selects."""
    roles: frozenset[Role] = frozenset()
    rank: int | None = None
    """A worker has the rank that it serves."""
    group: Group | None = None
    """Set only for the ranks themselves, and not for their workers."""
    flight_record: model.FlightRecord | None = None
    """As read from its memory."""
    typical_tasks: list["TaskNode"] = field(init=False)
    """A few living tasks of each kind. Kinds differ by motion, so this is unset until the stage `progress` is over."""

    @property
    def main(self) -> "ThreadNode":
        return self.threads[0]

    @property
    def dead(self) -> bool:
        return self.record.exit is not None or self.record.vanished

    @property
    def catches_alarm(self) -> bool:
        return any(sample.catches_alarm for sample in self.record.samples[-1:])

    @property
    def catches_user_signal(self) -> bool:
        return any(sample.catches_user_signal for sample in self.record.samples[-1:])

    @property
    def survives_term(self) -> bool:
        return any(sample.survives_term for sample in self.record.samples[-1:])

    @functools.cached_property
    def python_threads(self) -> list["ThreadNode"]:
        return [thread for thread in self.threads if thread.present and thread.wait.stack]

    @functools.cached_property
    def searched_threads(self) -> list["ThreadNode"]:
        """The threads whose code was seen to be able to wake a waiter. Only a few threads' code is searched."""
        return [thread for thread in self.python_threads if thread.serves]

    @functools.cached_property
    def task_samples(self) -> list[int]:
        """The indices of the samples in which the tasks were listed."""
        return [sample.index for sample in self.record.samples if sample.has_tasks]

    @functools.cached_property
    def task_at(self) -> dict[int, "TaskNode"]:
        """The living tasks, by their addresses."""
        return {node.task.address: node for node in self.tasks if node.present and not node.task.failure}

    @functools.cached_property
    def ended_tasks(self) -> set[int]:
        return {node.task.address for node in self.tasks if not node.present}

    @functools.cached_property
    def task_holders(self) -> dict[int, list["TaskNode"]]:
        """The tasks that hold each lock or semaphore, by its address."""
        return grouped((lock, task) for task in self.task_at.values() for lock in task.awaits.holds)

    @functools.cached_property
    def by_tid(self) -> dict[int | None, "ThreadNode"]:
        return {thread.record.tid: thread for thread in reversed(self.threads)}

    @functools.cached_property
    def event_loops(self) -> dict[int | None, "ThreadNode"]:
        """The threads that have tasks, by their ids."""
        tids = {task.record.tid for task in self.tasks}
        return {thread.record.tid: thread for thread in self.threads if thread.record.tid in tids}

    @functools.cached_property
    def communicator_readings(self) -> list[tuple[Communicator, ...]]:
        """NCCL's communicators, in each sample in which they were read."""
        return [sample.communicators for sample in self.record.samples if sample.communicators is not None]

    @property
    def variables(self) -> dict[str, str]:
        return self.record.environment or {}

    @property
    def uses_cuda(self) -> bool:
        return self.held_gpu is not None or any(name.startswith("libcuda") for name in self.record.libraries)

    @functools.cached_property
    def watched_s(self) -> float | None:
        times = [sample.at_s for sample in self.record.samples if sample.at_s is not None]
        return times[-1] - times[0] if len(times) > 1 and times[-1] > times[0] else None

    def descendants(self) -> list["ProcessNode"]:
        below = list(self.children)
        for proc in below:
            below += proc.children
        return below


@dataclass(eq=False)
class ThreadNode(Node):
    record: model.Thread
    proc: ProcessNode
    recognised: ThreadWaits = field(init=False)
    progress: Progress = Progress()  # noqa: RUF009 (immutable)

    @property
    def waits(self) -> list[Wait]:
        return self.recognised.by_sample

    @property
    def wait(self) -> Wait:
        """What the thread mostly waits in. `mechanism` and `has` are of this wait.

        The stage `progress` may find that a thread which runs really waits, as in CUDA's spin. The later stages then
        get that wait here. `recognised.usual` is always the wait that was first recognised.
        """
        return self.progress.disguised_wait or self.recognised.usual

    @property
    def roles(self) -> frozenset[Role]:
        return self.recognised.roles

    @property
    def last_read_wait(self) -> Wait:
        """The latest wait whose system call was read. A sample may catch a thread awake between two waits."""
        return next((wait for wait in reversed(self.waits) if wait.sample.call), self.wait)

    @property
    def mechanism(self) -> Mechanism:
        return self.wait.mechanism

    def has(self, trait: Trait) -> bool:
        return self.wait.has(trait)

    @property
    def serves(self) -> tuple[int, ...]:
        """The addresses of the queues, events and locks that the thread's code can wake, from all samples."""
        return tuple(address for sample in self.record.samples for address in sample.serves or ())

    @property
    def motion(self) -> Motion:
        return self.progress.motion

    @property
    def is_working(self) -> bool:
        return self.progress.is_working

    @property
    def may_be_working(self) -> bool:
        return self.progress.may_be_working

    def share(self, *names: str) -> float | None:
        """Return the share of the window by which the named clocks of the thread, such as `cpu_s`, advanced."""
        first, last, window_s = self.record.samples[0], self.record.samples[-1], self.proc.watched_s
        if window_s is None or first is last:
            return None
        return float(sum((getattr(last, name) or 0) - (getattr(first, name) or 0) for name in names)) / window_s

    @functools.cached_property
    def cpu_share(self) -> float | None:
        """The share of the window that the thread spent on a CPU, or queued for one."""
        share, samples = self.share("cpu_s", "queued_s"), self.record.samples
        # Without scheduler counts, only its state shows the time that it was queued.
        if share and samples[-1].runs is None and all(sample.state == "R" for sample in samples):
            return max(share, 1.0)
        return share

    @property
    def burns_cpu(self) -> bool:
        return (self.cpu_share or 0) >= thresholds.BUSY_SHARE

    @property
    def may_time_out(self) -> bool:
        """Whether the wait has a timeout, or is a sleep whose length could not be read."""
        is_unread = self.proc.coverage.lacks_calls and self.mechanism == "sleep"
        return is_unread if self.wait.timed is None else self.wait.timed

    @property
    def present(self) -> bool:
        """Whether the thread was still there in the last sample."""
        samples = self.proc.record.samples
        return not (samples and self.proc.coverage.threads) or self.record.samples[-1].index == samples[-1].index

    @property
    def is_idle(self) -> bool:
        """Whether the thread has nothing to do, or nothing to do with the job's work."""
        return "background" in self.roles or (self.mechanism == "idle" and self.motion != "advancing")

    @functools.cached_property
    def is_between_tasks(self) -> bool:
        """Whether the thread waits in its event loop, and not inside one of the loop's tasks or callbacks."""
        if self.proc.event_loops.get(self.record.tid) is not self or self.mechanism not in ("event_loop", "idle"):
            return False
        return not any(task.is_running for task in self.proc.task_at.values() if task.record.tid == self.record.tid)


@dataclass(eq=False)
class TaskNode(ThreadNode):
    """An asyncio task. Its `record` puts it in a thread's terms, with the id of the thread that runs its loop."""

    task: model.Task = field(kw_only=True)

    @property
    def loop(self) -> ThreadNode:
        return self.proc.event_loops.get(self.record.tid, self.proc.main)

    @property
    def awaits(self) -> model.Await:
        return next((sample.awaits for sample in reversed(self.task.samples) if sample.awaits), model.Await())

    @property
    def connection(self) -> model.OpenFile | None:
        return next((sample.connection for sample in reversed(self.task.samples) if sample.connection), None)

    @property
    def present(self) -> bool:
        return self.task.samples[-1].index in self.proc.task_samples[-1:]

    @property
    def lasts(self) -> bool:
        """Whether the task was alive in every sample."""
        return self.present and not self.task.failure and len(self.task.samples) >= len(self.proc.task_samples)

    @property
    def is_running(self) -> bool:
        """Whether the task was running, and not awaiting anything, in every sample."""
        return self.lasts and not any(sample.awaits for sample in self.task.samples)


def few_of_each_kind(tasks: Iterable[TaskNode]) -> list[TaskNode]:
    """Return a few tasks with each stack and motion, so that the graph stays small. Fully read tasks come first."""
    counts: Counter[object] = Counter()
    chosen = []
    for task in sorted(tasks, key=lambda task: task.wait.sample.frame_states is None):
        kind = task.wait.sample.stack, task.motion
        counts[kind] += 1
        if counts[kind] <= _MOST_ALIKE:
            chosen.append(task)
    return chosen
