"""The capture as linked objects: hosts, processes and threads, which the steps of the analysis annotate in turn."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hangdoctor.knowledge.mechanisms import MECHANISMS, Mechanism, Trait
from hangdoctor.knowledge.paths import owner
from hangdoctor.knowledge.rules import Role, Rules, load_rules
from hangdoctor.model import (
    Capture,
    Frame,
    Gpu,
    OpenFile,
    Process,
    Snapshot,
    SourceLine,
    Stack,
    Thread,
    ThreadSample,
    Value,
)

Motion = Literal["advancing", "ticking", "busy", "unread", "repeating", "spinning", "still", "unknown"]
"""Only the threads that are `still`, `repeating` or `spinning` can be part of a hang.

`ticking`: something changes, in a loop that may only be waiting. `busy` and `unread`: it runs, at full speed or between
pauses, where a change could have been missed. `spinning` and `repeating`: it runs, and nothing changes.
"""


class Wait(NamedTuple):
    """What a thread was doing in one sample."""

    mechanism: Mechanism
    doing: str
    sample: ThreadSample
    stack: Stack = ()
    """Less the frames that a forked child inherited."""
    inherited: int = 0
    rules: tuple[str, ...] = ()
    inferred: str | None = None
    traits: tuple[Trait, ...] = ()
    """Beyond those of its mechanism."""
    operation: str = ""

    def has(self, trait: Trait) -> bool:
        return trait in self.traits or trait in MECHANISMS[self.mechanism].traits

    @property
    def files(self) -> tuple[OpenFile, ...]:
        return self.sample.call.files if self.sample.call else ()

    @property
    def timed(self) -> bool | None:
        return self.sample.call.timed if self.sample.call else None

    @property
    def place(self) -> Frame | None:
        """The innermost frame in the user's own code; failing that, the nearest thing to it."""
        for kinds in (("user",), ("package",), ("framework", "stdlib")):
            if frame := next((each for each in self.stack if owner(each.file or "") in kinds), None):
                return frame
        return None

    def depth(self, position: int) -> int:
        return self.inherited + len(self.stack) - 1 - position

    def value(self, position: int, name: str) -> Value | None:
        depth = self.depth(position)
        return next((each for each in reversed(self.sample.values) if each.depth == depth and each.name == name), None)

    def values_in(self, function: str, name: str) -> Iterator[Value]:
        for position, frame in enumerate(self.stack):
            if bare_name(frame) == function and (value := self.value(position, name)):
                yield value


def bare_name(frame: Frame) -> str:
    return frame.function.rpartition(".")[2]


def short_place(frame: Frame) -> str:
    return os.path.basename(frame.file or "") + (f":{frame.line}" if frame.line else "")


@dataclass(eq=False)
class Host:
    snapshot: Snapshot
    procs: list["Proc"] = field(default_factory=list)
    by_pid: dict[int | None, "Proc"] = field(default_factory=dict)

    @functools.cached_property
    def _sources(self) -> dict[tuple[str | None, int | None], SourceLine]:
        return {(each.file, each.line): each for each in self.snapshot.sources}

    @functools.cached_property
    def read_in_part(self) -> set[int]:
        return {gap.pid for gap in self.snapshot.gaps if gap.pid and gap.kind != "unsupported"}

    def source(self, frame: Frame | None) -> SourceLine | None:
        return self._sources.get((frame.file, frame.line)) if frame else None

    def stack(self, number: int | None) -> Stack:
        return self.snapshot.stacks[number] if number is not None and 0 <= number < len(self.snapshot.stacks) else ()

    @functools.cached_property
    def open_files(self) -> dict[str, list[tuple["Proc", OpenFile]]]:
        """Who has each path, pipe or socket open."""
        holders: dict[str, list[tuple[Proc, OpenFile]]] = {}
        for proc in self.procs:
            for file in proc.record.files:
                holders.setdefault(file.path, []).append((proc, file))
        return holders

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.snapshot.driver.gpus if self.snapshot.driver else ()


@dataclass(eq=False)
class World:
    """The ranks that can wait for each other. As a node of the graph, it is their collective."""

    members: list["Proc"]
    size: int | None = None


@dataclass(eq=False)
class Proc:
    record: Process
    host: Host
    tasks: list["Task"] = field(default_factory=list)
    parent: "Proc | None" = None
    children: list["Proc"] = field(default_factory=list)
    roles: set[Role] = field(default_factory=set)
    rank: int | None = None
    """A worker has the rank that it serves."""
    world: World | None = None
    """Set for the ranks themselves."""
    gpu: Gpu | None = None
    alone: bool = False

    @property
    def main(self) -> "Task":
        return self.tasks[0]

    @property
    def live(self) -> bool:
        return self.host.snapshot.live

    @property
    def dead(self) -> bool:
        return self.record.exit is not None or self.record.vanished

    @functools.cached_property
    def python_tasks(self) -> list["Task"]:
        return [task for task in self.tasks if task.present and task.wait.stack]

    @functools.cached_property
    def read_in_part(self) -> bool:
        return self.record.pid in self.host.read_in_part

    @property
    def variables(self) -> dict[str, str]:
        return self.record.environment or {}

    @property
    def uses_cuda(self) -> bool:
        return self.gpu is not None or any(name.startswith("libcuda") for name in self.record.libraries)

    def descendants(self) -> list["Proc"]:
        found = list(self.children)
        for proc in found:
            found += proc.children
        return found

    @property
    def label(self) -> str:
        number = f"pid {self.record.pid}" if self.record.pid else "a process"
        if self.world and self.rank is not None:
            return f"rank {self.rank}"
        if "loader_worker" in self.roles:
            return "a DataLoader worker" if self.rank is None else f"rank {self.rank}'s DataLoader worker"
        named = f"{number} ({self.record.name})" if self.record.name else number
        if not self.record.in_job:
            return f"{named} outside the job"
        return named if self.rank is None else f"{named} of rank {self.rank}"


@dataclass(eq=False)
class Task:
    record: Thread
    proc: Proc
    waits: list[Wait] = field(default_factory=list)
    wait: Wait = field(init=False)
    """The last sample of the kind of wait that it was most often seen in."""
    roles: frozenset[Role] = frozenset()
    motion: Motion = "unknown"
    moved: str | None = None
    """What showed that motion."""
    working: bool = False
    """It advances, and is more than a heartbeat."""
    lively: bool = False
    """It may be doing the job's work, for all that was seen."""

    def share(self, *names: str) -> float | None:
        """How much of the window these clocks of the thread's took."""
        first, last, window_s = self.record.samples[0], self.record.samples[-1], watched_s(self.proc)
        if window_s is None or first is last:
            return None
        return float(sum((getattr(last, name) or 0) - (getattr(first, name) or 0) for name in names)) / window_s

    @functools.cached_property
    def cpu_share(self) -> float | None:
        """On a CPU, or queued for one."""
        return self.share("cpu_s", "queued_s")

    @property
    def mechanism(self) -> Mechanism:
        return self.wait.mechanism

    def has(self, trait: Trait) -> bool:
        return self.wait.has(trait)

    @property
    def present(self) -> bool:
        """It was still there in the last sample."""
        samples = self.proc.record.samples
        return not (samples and self.proc.live) or self.record.samples[-1].index == samples[-1].index

    @property
    def parked(self) -> bool:
        """It has nothing to do, or nothing to do with the job's work."""
        return "background" in self.roles or (self.mechanism == "idle" and self.motion != "advancing")

    @property
    def waiting(self) -> str:
        """For a sentence: waits for a lock, waits in all_reduce."""
        doing = self.wait.doing
        is_a_thing = doing.startswith(("a ", "an ", "the ", "its ", "one ", "something")) or "'s " in doing
        return f"{self.label} waits {'for' if is_a_thing else 'in'} {doing}"

    @property
    def label(self) -> str:
        if self is self.proc.main and not self.proc.alone:
            return self.proc.label
        if self.record.main and self.proc.alone:
            return "the main thread"
        name = self.record.name or self.record.tid
        thread = f"thread {name}" if name else "a thread"
        return thread if self.proc.alone else f"{thread} of {self.proc.label}"


class Scene:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.rules: Rules = load_rules(capture.rules)
        self.hosts = [_host(snapshot) for snapshot in sorted(capture.snapshots, key=lambda each: each.host or "")]
        self.procs = [proc for host in self.hosts for proc in host.procs]
        self.job = [proc for proc in self.procs if proc.record.in_job]
        if len(self.job) == 1:
            self.job[0].alone = True
        self.live = any(host.snapshot.live for host in self.hosts)
        self.gaps = (*capture.gaps, *(gap for host in self.hosts for gap in host.snapshot.gaps))
        self.worlds: list[World] = []
        self.entries: dict[Task, None] = {}
        """The threads whose waits are the job's: each rank's main thread, or the program's."""

    @functools.cached_property
    def samples(self) -> int:
        return max((len(task.waits) for task in self.entries), default=0)

    @functools.cached_property
    def window_s(self) -> float | None:
        return max((span for proc in self.job if (span := watched_s(proc))), default=None)


def watched_s(proc: Proc) -> float | None:
    times = [sample.at_s for sample in proc.record.samples if sample.at_s is not None]
    return times[-1] - times[0] if len(times) > 1 and times[-1] > times[0] else None


def _host(snapshot: Snapshot) -> Host:
    host = Host(snapshot)
    for record in sorted(snapshot.processes, key=lambda each: (each.pid or 0, each.rank or 0, not each.vanished)):
        proc = Proc(record, host)
        threads = sorted(
            (each for each in record.threads if each.samples), key=lambda each: (not each.main, each.tid or 0)
        )
        state = record.samples[-1].state if record.samples else None
        proc.tasks = [Task(each, proc) for each in threads or [Thread((ThreadSample(state=state),), main=True)]]
        host.procs.append(proc)
        if record.pid is not None:
            host.by_pid[record.pid] = proc
    for proc in host.procs:
        parent = ancestor = host.by_pid.get(proc.record.parent)
        # Reused PIDs, or a paste from several moments, can make a process its own ancestor.
        while ancestor and ancestor is not proc:
            ancestor = ancestor.parent
        if parent and not ancestor and parent.record.in_job == proc.record.in_job:
            proc.parent = parent
            parent.children.append(proc)
    return host
