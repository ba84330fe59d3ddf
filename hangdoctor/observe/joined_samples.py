"""Joins the readings of a window into the processes of a snapshot."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from hangdoctor.model import Process, ProcessSample, StackTable, Task, Thread, ThreadSample
from hangdoctor.observe.linux.threads import ThreadReading
from hangdoctor.observe.probe.messages import Reading, TaskReading


@dataclass
class History:
    """One process over the window."""

    in_job: bool = True
    readings: list[Reading] = field(default_factory=list)
    skipped_operations: set[str] = field(default_factory=set)
    vanished: bool = False

    @property
    def current_reading(self) -> Reading | None:
        """Return the last reading, unless the process has vanished since."""
        return self.readings[-1] if self.readings and not self.vanished else None

    def process(self, stacks: StackTable) -> Process:
        by_thread: dict[int, list[ThreadReading]] = {}
        # A task's address is soon reused, but not the number in its name.
        by_task: dict[tuple[int, str], list[TaskReading]] = {}
        for reading in self.readings:
            for thread in reading.threads:
                by_thread.setdefault(thread.tid, []).append(thread)
            for task in reading.tasks:
                by_task.setdefault((task.address, task.name), []).append(task)
        # A worker that replaced an abandoned one may not have learnt the command line again.
        latest = self.readings[-1].process
        described = next((reading.process for reading in reversed(self.readings) if reading.process.command), latest)
        return replace(
            described,
            exit=latest.exit,
            vanished=self.vanished,
            samples=_with_few_communicators([reading.sample for reading in self.readings]),
            threads=tuple(_thread(readings, latest.pid, stacks) for readings in by_thread.values()),
            tasks=tuple(_task(readings, stacks) for readings in by_task.values()),
        )


def _with_few_communicators(samples: list[ProcessSample]) -> tuple[ProcessSample, ...]:
    """Return the samples, of which only the first and the last two keep their communicators, since those are large."""
    between = (replace(sample, communicators=None) for sample in samples[1:-2])
    return *samples[:1], *between, *samples[1:][-2:]


def _thread(readings: list[ThreadReading], pid: int | None, stacks: StackTable) -> Thread:
    def numbered(reading: ThreadReading) -> ThreadSample:
        python, native, kernel = map(stacks.add, (reading.python, reading.native, reading.kernel))
        return replace(reading.sample, stack=python, native=native, kernel=kernel)

    named = next((reading for reading in reversed(readings) if reading.ident), readings[-1])
    return Thread(tuple(map(numbered, readings)), named.tid, named.ident, named.name, named.os_name, named.tid == pid)


def _task(readings: list[TaskReading], stacks: StackTable) -> Task:
    last = readings[-1]
    samples = tuple(replace(reading.sample, stack=stacks.add(reading.stack)) for reading in readings)
    return Task(last.address, last.thread, samples, last.name, last.main, last.reports_to, last.failure)
