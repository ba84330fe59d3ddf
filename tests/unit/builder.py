"""Makes a small capture from a few lines of source and what each sample saw. No process is started.

capture(SOURCE, thread(lines=[3], parts={"total": [1, 2, 3, 4, 5]}))
"""

import textwrap
import zlib
from dataclasses import dataclass, field

import hangdoctor
from hangdoctor.model import (
    CAPTURE_FORMAT,
    Capture,
    Frame,
    FrameState,
    Log,
    Part,
    Process,
    ProcessSample,
    Snapshot,
    StackTable,
    SystemCall,
    Thread,
    ThreadSample,
    Value,
)
from hangdoctor.observe.files.sources import describe_lines

FILE, PID, SAMPLES = "/job/train.py", 100, 5
RISING, SAME = [1, 2, 3, 4, 5], [7] * SAMPLES
CALLS = {
    "sleep": SystemCall("clock_nanosleep", timed=True, expires_s=0.1),
    "long sleep": SystemCall("clock_nanosleep", timed=True, expires_s=3000),
    "queue": SystemCall("futex", timed=True, expires_s=1),
    "running": None,
}


@dataclass
class thread:
    """`lines` is gone round, one for each sample. A reading in `parts` may be a set, as a running thread's are."""

    lines: list
    parts: dict = field(default_factory=dict)
    doing: str = "sleep"
    wakes: bool | None = True
    """None where the kernel does not count."""
    unread: str | None = None
    read: bool = True
    opaque: tuple = ()
    parties: tuple = ()
    own_functions: tuple = ()
    goes_round: bool = True
    name: str | None = None

    def state(self, index):
        parts = []
        for name, readings in self.parts.items():
            found = readings[index] if isinstance(readings[index], set) else {readings[index]}
            place = zlib.crc32(name.encode()) if "." in name or name in self.opaque else None
            parts.append(Part(name, tuple(sorted(found)), place, name in self.opaque))
        instructions = () if self.doing != "running" else (9, 3) if self.goes_round else (9,)
        return FrameState(0, "<module>", tuple(parts), self.parties, self.unread, self.own_functions, instructions)

    def sample(self, index, stacks):
        running, ticks = self.doing == "running", index if self.wakes else 0
        numbers = ((name, each[index]) for name, each in self.parts.items() if name not in self.opaque)
        return ThreadSample(
            index,
            "R" if running else "S",
            cpu_s=float(index) if running else ticks / 1000,
            runs=None if self.wakes is None else 1 + ticks,
            call=CALLS[self.doing],
            stack=stacks.add((Frame("<module>", FILE, self.lines[index % len(self.lines)]),)),
            values=tuple(Value(0, name, "int", number=each) for name, each in numbers if isinstance(each, int)),
            written_bytes=0,
            frame_states=(self.state(index),) if self.read else None,
        )


def capture(source, *threads, log=(), gaps=()):
    """The first thread is the main one, and the samples are a second apart."""
    stacks = StackTable()
    records = tuple(
        Thread(tuple(each.sample(index, stacks) for index in range(SAMPLES)), PID + at, at + 1, each.name, main=not at)
        for at, each in enumerate(threads)
    )
    samples = tuple(ProcessSample(index, float(index), "S") for index in range(SAMPLES))
    lines = {line for each in threads for line in each.lines}
    snapshot = Snapshot(
        "host",
        live=True,
        processes=(Process(PID, name="job", python="3.11", samples=samples, threads=records),),
        stacks=stacks.stacks(),
        sources=tuple(describe_lines(FILE, textwrap.dedent(source).strip(), lines)),
        logs=(Log("job.log", tuple(log), (PID,), new_lines=len(log)),) if log else (),
        gaps=tuple(gaps),
    )
    return Capture(CAPTURE_FORMAT, (snapshot,), timeout_s=0)


def verdict(source, *threads, **more):
    return hangdoctor.diagnose(capture(source, *threads, **more))
