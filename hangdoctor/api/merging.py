"""Joins captures made minutes apart into one long window, so that attach's analysis judges the whole of it."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from hangdoctor import model
from hangdoctor.model import Capture, Process, Snapshot, StackTable, Task, Thread

Sample = TypeVar("Sample", model.ProcessSample, model.ThreadSample, model.TaskSample)

# The first sample of a stall and the latest few are kept, so that memory stays flat however long it lasts.
_KEPT = 6
_SAME_START_S = 5


class _Merger:
    """Puts a later snapshot's samples after the kept ones of an earlier snapshot, with one table of stacks."""

    def __init__(self, earlier: Snapshot, later: Snapshot) -> None:
        self._earlier, self._later = earlier, later
        self._gap_s = (later.started_at or 0) - (earlier.started_at or 0)
        self._table = StackTable()
        indexes = sorted({sample.index for process in earlier.processes for sample in process.samples})
        kept = indexes[:1] + indexes[1:][1 - _KEPT :]
        self._new_index = {index: position for position, index in enumerate(kept)}

    def _moved(self, sample: Sample, index: int, snapshot: Snapshot) -> Sample:
        """Return the sample with a new index, and with its stacks in the joint table."""
        names = (name for name in ("stack", "native", "kernel") if getattr(sample, name, None) is not None)
        stacks = {name: self._table.add(snapshot.stacks[getattr(sample, name)]) for name in names}
        return replace(sample, index=index, **stacks)

    def _samples(self, old: Sequence[Sample], new: Sequence[Sample]) -> tuple[Sample, ...]:
        kept = (sample for sample in old if sample.index in self._new_index)
        samples = [self._moved(sample, self._new_index[sample.index], self._earlier) for sample in kept]
        samples += [self._moved(sample, sample.index + len(self._new_index), self._later) for sample in new]
        return tuple(samples)

    def _threads(self, old: Process, new: Process) -> tuple[Thread, ...]:
        before = {thread.tid: thread.samples for thread in old.threads}
        return tuple(
            replace(thread, samples=self._samples(before.get(thread.tid, ()), thread.samples)) for thread in new.threads
        )

    def _tasks(self, old: Process, new: Process) -> tuple[Task, ...]:
        """Return the tasks of both. A task that has ended since is kept, because its end is progress."""
        before = {(task.address, task.name): task for task in old.tasks}
        now = {(task.address, task.name): task for task in new.tasks}
        tasks = []
        for key, task in (before | now).items():
            old_samples = before[key].samples if key in before else ()
            if samples := self._samples(old_samples, task.samples if key in now else ()):
                tasks.append(replace(task, samples=samples))
        return tuple(tasks)

    def _is_same_process(self, old: Process, new: Process) -> bool:
        """Return whether its age has grown by the time that has passed. A PID alone may have been reused."""
        if not (old.samples and new.samples):
            return False
        if old.age_s is None or new.age_s is None:
            return False
        passed_s = self._gap_s + (new.samples[-1].at_s or 0) - (old.samples[-1].at_s or 0)
        return abs(new.age_s - old.age_s - passed_s) < _SAME_START_S

    def _process(self, old: Process | None, new: Process) -> Process:
        if old is None or not self._is_same_process(old, new):
            old = Process()
        shifted = [replace(sample, at_s=(sample.at_s or 0) + self._gap_s) for sample in new.samples]
        samples = self._samples(old.samples, shifted)
        return replace(new, samples=samples, threads=self._threads(old, new), tasks=self._tasks(old, new))

    def snapshot(self) -> Snapshot:
        earlier, later = self._earlier, self._later
        before = {process.pid: process for process in earlier.processes}
        processes = tuple(self._process(before.get(process.pid), process) for process in later.processes)
        stacks = self._table.stacks()
        places = {(frame.file, frame.line) for stack in stacks for frame in stack}
        spots = (spot for process in processes for thread in process.threads for spot in thread.spots)
        places |= {(frame.file, frame.line) for spot in spots for frame in spot.frames}
        lines = {(line.file, line.line): line for line in (*earlier.sources, *later.sources)}
        sources = tuple(line for place, line in lines.items() if place in places)
        return replace(later, started_at=earlier.started_at, processes=processes, stacks=stacks, sources=sources)


def merge_captures(earlier: Capture | None, later: Capture) -> Capture:
    before = {snapshot.host: snapshot for snapshot in earlier.snapshots} if earlier else {}
    merged = (_Merger(before[new.host], new).snapshot() if new.host in before else new for new in later.snapshots)
    return replace(later, snapshots=tuple(merged))
