"""The capture as linked nodes: hosts, processes, threads and tasks. The pipeline attaches each step's result once."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from hangdoctor.analysis.job.results import Motion, Progress, ThreadWaits, Wait
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.line_search import LineSearch
from hangdoctor.knowledge.mechanisms import Mechanism, Trait
from hangdoctor.knowledge.rules import Role, Rules, load_rules
from hangdoctor.model import (
    IN_MEMORY,
    LOCK_HOLDERS,
    UNTRACEABLE,
    Await,
    Capture,
    FlightRecord,
    Frame,
    Gpu,
    OpenFile,
    Process,
    Snapshot,
    SourceLine,
    Stack,
    Task,
    Thread,
    ThreadSample,
)

if TYPE_CHECKING:
    from hangdoctor.analysis.job.recorded import RecordedGroup, RecordedRank

_MOST_ALIKE = 4


class Coverage(NamedTuple):
    """What was read of a process. Where something was not, its absence from the capture shows nothing."""

    clock: bool
    """Its samples have times and scheduler counts, so that stillness can be seen."""
    threads: bool
    """Every thread is there, each with its system call."""
    family: bool
    """Its parent, children, environment and exit status are the real ones."""
    gaps: bool
    """Some read of it was refused, failed or was cut short."""
    denied: bool = False
    """There was no right to trace it."""
    lacks_calls: bool = False
    """It was watched, but its threads' system calls were not shown, and so neither their files nor their timeouts."""
    lacks_holders: bool = False
    """Its locks were not read, as with musl."""


class ProcessWaits(NamedTuple):
    """The result of step 1 for a process."""

    threads: dict["ThreadNode", ThreadWaits]
    """The first stands for the process: its main thread, if that was seen."""
    roles: frozenset[Role]


class Placement(NamedTuple):
    """The result of step 2 for a process."""

    rank: int | None = None
    """A worker has the rank that it serves."""
    group: "Group | None" = None
    """Set for the ranks themselves."""
    gpu: Gpu | None = None


@dataclass(eq=False)
class Host:
    snapshot: Snapshot
    procs: list["ProcessNode"] = field(default_factory=list)
    by_pid: dict[int | None, "ProcessNode"] = field(default_factory=dict)

    @functools.cached_property
    def _sources(self) -> dict[tuple[str | None, int | None], SourceLine]:
        return {(each.file, each.line): each for each in self.snapshot.sources}

    def source(self, frame: Frame | None) -> SourceLine | None:
        return self._sources.get((frame.file, frame.line)) if frame else None

    def stack(self, number: int | None) -> Stack:
        return self.snapshot.stacks[number] if number is not None and 0 <= number < len(self.snapshot.stacks) else ()

    @functools.cached_property
    def open_files(self) -> dict[str, list[tuple["ProcessNode", OpenFile]]]:
        """Who has each path, pipe or socket open."""
        holders: dict[str, list[tuple[ProcessNode, OpenFile]]] = {}
        for proc in self.procs:
            for file in proc.record.files:
                holders.setdefault(file.path, []).append((proc, file))
        return holders

    @property
    def gpus(self) -> tuple[Gpu, ...]:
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
    record: Process
    host: Host
    coverage: Coverage
    threads: list["ThreadNode"] = field(default_factory=list)
    tasks: list["TaskNode"] = field(default_factory=list)
    parent: "ProcessNode | None" = None
    children: list["ProcessNode"] = field(default_factory=list)
    alone: bool = False
    """It is the job's only process."""
    held_gpu: Gpu | None = None
    """Of those on which the driver lists it, the one that it works on."""
    roles: frozenset[Role] = frozenset()
    placement: Placement = Placement()  # noqa: RUF009 (immutable)
    flight_record: FlightRecord | None = None
    """As read from its memory."""
    recorded: "RecordedRank | None" = None

    @property
    def main(self) -> "ThreadNode":
        return self.threads[0]

    @property
    def rank(self) -> int | None:
        return self.placement.rank

    @property
    def group(self) -> Group | None:
        return self.placement.group

    @property
    def gpu(self) -> Gpu | None:
        return self.held_gpu or self.placement.gpu

    @property
    def dead(self) -> bool:
        return self.record.exit is not None or self.record.vanished

    @property
    def catches_alarm(self) -> bool:
        return any(sample.catches_alarm for sample in self.record.samples[-1:])

    @functools.cached_property
    def python_threads(self) -> list["ThreadNode"]:
        return [thread for thread in self.threads if thread.present and thread.wait.stack]

    @functools.cached_property
    def searched_threads(self) -> list["ThreadNode"]:
        """Those whose code can wake some waiter. Only a few threads are searched."""
        return [thread for thread in self.python_threads if thread.serves]

    @functools.cached_property
    def task_samples(self) -> list[int]:
        """Those in which its tasks were listed."""
        return [each.index for each in self.record.samples if each.has_tasks]

    @functools.cached_property
    def task_at(self) -> dict[int, "TaskNode"]:
        """Those that live, by their addresses."""
        return {each.task.address: each for each in self.tasks if each.present and not each.task.failure}

    @functools.cached_property
    def ended_tasks(self) -> set[int]:
        return {each.task.address for each in self.tasks if not each.present}

    @functools.cached_property
    def task_holders(self) -> dict[int, list["TaskNode"]]:
        """By the lock or semaphore."""
        holders: dict[int, list[TaskNode]] = {}
        for task in self.task_at.values():
            for lock in task.awaits.holds:
                holders.setdefault(lock, []).append(task)
        return holders

    @functools.cached_property
    def typical_tasks(self) -> list["TaskNode"]:
        """Ask for them after step 3."""
        return alike(self.task_at.values())

    @functools.cached_property
    def by_tid(self) -> dict[int | None, "ThreadNode"]:
        return {each.record.tid: each for each in reversed(self.threads)}

    @functools.cached_property
    def event_loops(self) -> dict[int | None, "ThreadNode"]:
        """The threads that have tasks, by their ids."""
        tids = {each.record.tid for each in self.tasks}
        return {each.record.tid: each for each in self.threads if each.record.tid in tids}

    @property
    def variables(self) -> dict[str, str]:
        return self.record.environment or {}

    @property
    def uses_cuda(self) -> bool:
        return self.held_gpu is not None or any(name.startswith("libcuda") for name in self.record.libraries)

    @property
    def watched_s(self) -> float | None:
        times = [sample.at_s for sample in self.record.samples if sample.at_s is not None]
        return times[-1] - times[0] if len(times) > 1 and times[-1] > times[0] else None

    def descendants(self) -> list["ProcessNode"]:
        found = list(self.children)
        for proc in found:
            found += proc.children
        return found


@dataclass(eq=False)
class ThreadNode(Node):
    record: Thread
    proc: ProcessNode
    recognised: ThreadWaits = field(init=False)
    progress: Progress = Progress()  # noqa: RUF009 (immutable)

    @property
    def waits(self) -> list[Wait]:
        return self.recognised.by_sample

    @property
    def wait(self) -> Wait:
        return self.progress.disguised_wait or self.recognised.usual

    @property
    def roles(self) -> frozenset[Role]:
        return self.recognised.roles

    @property
    def mechanism(self) -> Mechanism:
        return self.wait.mechanism

    def has(self, trait: Trait) -> bool:
        return self.wait.has(trait)

    @property
    def serves(self) -> tuple[int, ...]:
        """The queues, events and locks that its code was seen to be able to wake, in any sample."""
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
        """How much of the window these clocks of the thread's took."""
        first, last, window_s = self.record.samples[0], self.record.samples[-1], self.proc.watched_s
        if window_s is None or first is last:
            return None
        return float(sum((getattr(last, name) or 0) - (getattr(first, name) or 0) for name in names)) / window_s

    @functools.cached_property
    def cpu_share(self) -> float | None:
        """On a CPU, or queued for one."""
        share, samples = self.share("cpu_s", "queued_s"), self.record.samples
        # Without scheduler counts, only its state shows the time that it was queued.
        if share and samples[-1].runs is None and all(each.state == "R" for each in samples):
            return max(share, 1.0)
        return share

    @property
    def burns_cpu(self) -> bool:
        return (self.cpu_share or 0) >= thresholds.BUSY_SHARE

    @property
    def may_time_out(self) -> bool:
        """Its wait has a timeout, or is a sleep whose length could not be read."""
        is_unread = self.proc.coverage.lacks_calls and self.mechanism == "sleep"
        return is_unread if self.wait.timed is None else self.wait.timed

    @property
    def present(self) -> bool:
        """It was still there in the last sample."""
        samples = self.proc.record.samples
        return not (samples and self.proc.coverage.threads) or self.record.samples[-1].index == samples[-1].index

    @property
    def is_idle(self) -> bool:
        """It has nothing to do, or nothing to do with the job's work."""
        return "background" in self.roles or (self.mechanism == "idle" and self.motion != "advancing")

    @functools.cached_property
    def is_between_tasks(self) -> bool:
        """It runs an event loop, and waits there: no task or callback keeps it from the others."""
        tasks = (each for each in self.proc.task_at.values() if each.record.tid == self.record.tid)
        is_a_loop = self.proc.event_loops.get(self.record.tid) is self
        return is_a_loop and self.mechanism in ("event_loop", "idle") and not any(each.is_running for each in tasks)


@dataclass(eq=False)
class TaskNode(ThreadNode):
    """An asyncio task. Its `record` puts it in a thread's terms, with the id of the thread that runs its loop."""

    task: Task = field(kw_only=True)

    @property
    def loop(self) -> ThreadNode:
        return self.proc.event_loops.get(self.record.tid, self.proc.main)

    @property
    def awaits(self) -> Await:
        return next((each.awaits for each in reversed(self.task.samples) if each.awaits), Await())

    @property
    def connection(self) -> OpenFile | None:
        return next((each.connection for each in reversed(self.task.samples) if each.connection), None)

    @property
    def present(self) -> bool:
        return self.task.samples[-1].index in self.proc.task_samples[-1:]

    @property
    def lasts(self) -> bool:
        """It lived in every sample."""
        return self.present and not self.task.failure and len(self.task.samples) >= len(self.proc.task_samples)

    @property
    def is_running(self) -> bool:
        """In every sample."""
        return self.lasts and not any(each.awaits for each in self.task.samples)


def alike(tasks: Iterable[TaskNode]) -> list[TaskNode]:
    """A few of each kind, those that were read in full first, so that the graph stays small however many there are."""
    counts: Counter[object] = Counter()
    found = []
    for task in sorted(tasks, key=lambda each: each.wait.sample.frame_states is None):
        counts[kind := (task.wait.sample.stack, task.motion)] += 1
        found += [task] * (counts[kind] <= _MOST_ALIKE)
    return found


class Job:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.rules: Rules = load_rules(capture.rules)
        self.hosts = [_host(snapshot) for snapshot in sorted(capture.snapshots, key=lambda each: each.host or "")]
        self.procs = [proc for host in self.hosts for proc in host.procs]
        self.members = [proc for proc in self.procs if proc.record.in_job]
        if len(self.members) == 1:
            self.members[0].alone = True
        self.watched = any(host.snapshot.live for host in self.hosts)
        """Some host was observed over time, and not only pasted."""
        self.gaps = (*capture.gaps, *(gap for host in self.hosts for gap in host.snapshot.gaps))
        self.groups: list[Group] = []
        self.recorded_groups: list[RecordedGroup] = []
        self.entries: dict[ThreadNode, None] = {}
        """The threads whose waits are the job's: each rank's main thread, or the program's."""
        self.requests: dict[ThreadNode, list[ThreadNode]] = {}
        """The handler of each request that a server owes, with all the tasks and threads that are busy with it."""

    @functools.cached_property
    def handlers(self) -> dict[ThreadNode, ThreadNode]:
        """Each of those tasks and threads, with its request's handler."""
        return {each: handler for handler, team in self.requests.items() for each in team}

    @functools.cached_property
    def log_search(self) -> LineSearch:
        return LineSearch(line for host in self.hosts for log in host.snapshot.logs for line in log.lines)

    @functools.cached_property
    def samples(self) -> int:
        return max((len(thread.waits) for thread in self.entries), default=0)

    @functools.cached_property
    def window_s(self) -> float | None:
        return max((span for proc in self.members if (span := proc.watched_s)), default=None)

    @functools.cached_property
    def tcp_ends(self) -> dict[tuple[Host | None, str | None, str | None], ProcessNode]:
        """By the scope of its address, that address, and the peer's."""
        return {
            (address_scope(proc, file.socket.local), file.socket.local, file.socket.peer): proc
            for proc in self.procs
            for file in proc.record.files
            if file.socket and file.socket.protocol == "tcp"
        }


def address_scope(proc: ProcessNode, address: str | None) -> Host | None:
    """Loopback addresses mean something else on each host."""
    return proc.host if (address or "").startswith(("127.", "[::1]")) else None


def _lacks_calls(record: Process) -> bool:
    asleep = [sample for thread in record.threads for sample in thread.samples if sample.state == "S"]
    return len(asleep) > 1 and not any(sample.call for sample in asleep)


def _host(snapshot: Snapshot) -> Host:
    host, live = Host(snapshot), snapshot.live
    with_gaps = {gap.pid for gap in snapshot.gaps if gap.pid and gap.kind != "unsupported"}
    denied = {gap.pid for gap in snapshot.gaps if gap.pid and gap.kind == "denied" and gap.what == UNTRACEABLE}
    without_holders = {gap.pid for gap in snapshot.gaps if gap.pid and gap.what == LOCK_HOLDERS}
    for record in sorted(snapshot.processes, key=lambda each: (each.pid or 0, each.rank or 0, not each.vanished)):
        coverage = Coverage(
            clock=live,
            threads=live,
            family=live,
            gaps=record.pid in with_gaps,
            denied=record.pid in denied,
            lacks_calls=live and _lacks_calls(record),
            lacks_holders=record.pid in without_holders,
        )
        proc = ProcessNode(record, host, coverage)
        threads = sorted(
            (each for each in record.threads if each.samples), key=lambda each: (not each.main, each.tid or 0)
        )
        state = record.samples[-1].state if record.samples else None
        proc.threads = [ThreadNode(each, proc) for each in threads or [Thread((ThreadSample(state=state),), main=True)]]
        host.procs.append(proc)
        if record.pid is not None:
            host.by_pid[record.pid] = proc
    for each in snapshot.flight_records:
        if each.source == IN_MEMORY and each.pid in host.by_pid:
            host.by_pid[each.pid].flight_record = each
    for proc in host.procs:
        parent = ancestor = host.by_pid.get(proc.record.parent)
        # Reused PIDs, or a paste from several moments, can make a process its own ancestor.
        while ancestor and ancestor is not proc:
            ancestor = ancestor.parent
        if parent and not ancestor and parent.record.in_job == proc.record.in_job:
            proc.parent = parent
            parent.children.append(proc)
    return host
