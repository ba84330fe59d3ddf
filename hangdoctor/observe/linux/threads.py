"""One thread's state and counters. None of these reads blocks, or wakes the thread."""

import contextlib
import functools
import os
import time
from dataclasses import dataclass

from msgspec.structs import replace

from hangdoctor.formats.logs.kernel import kernel_frame
from hangdoctor.model import Stack, ThreadSample
from hangdoctor.observe.linux import syscalls
from hangdoctor.system import procfs


@dataclass
class ThreadReading:
    """A sample with its stacks, before the stacks are replaced by their numbers in the snapshot's table."""

    tid: int
    os_name: str
    sample: ThreadSample
    read_at: float
    ran: bool = True
    raw_call: syscalls.RawCall | None = None
    ident: int | None = None
    name: str | None = None
    python: Stack | None = None
    native: Stack | None = None
    kernel: Stack | None = None


def _last_ran(path: str) -> float | None:
    _, label, rest = procfs.read(path).partition("se.exec_start")
    return float(rest.split()[1]) / 1000 if label else None


@functools.lru_cache(maxsize=1024)
def _clock_offset(processor: int, _period: int) -> float | None:
    """Return how far a CPU's scheduler clock, which omits stolen time, lags. Only a task on that CPU can read it."""
    allowed = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, {processor})
        try:
            os.sched_yield()
            now = _last_ran("/proc/thread-self/sched")
            return None if now is None else time.monotonic() - now
        finally:
            os.sched_setaffinity(0, allowed)
    return None


def _asleep_s(pid: int, stat: procfs.Stat) -> float | None:
    """Return how long ago the thread last ran. The scheduler records that, so one reading is enough."""
    last = _last_ran(f"/proc/{pid}/task/{stat.pid}/sched")
    if not last or (offset := _clock_offset(stat.processor, int(time.monotonic() / 10))) is None:
        return None
    return round(min(max(0.0, time.monotonic() - offset - last), stat.age_s), 2)


@functools.lru_cache(maxsize=256)
def _kernel_stack(text: str) -> Stack | None:
    return tuple(filter(None, map(kernel_frame, text.splitlines()))) or None


def read_thread(pid: int, tid: int, index: int, before: ThreadReading | None) -> ThreadReading | None:
    if (stat := procfs.stat(pid, tid)) is None:
        return None
    now, folder = time.monotonic(), f"/proc/{pid}/task/{tid}"
    cpu_s, queued_s, runs = procfs.scheduler_counts(pid, tid) or (stat.user_s + stat.system_s, None, None)
    if before and runs and stat.state != "R":
        old = before.sample
        if (old.cpu_s, old.runs, old.state) == (cpu_s, runs, stat.state):
            asleep_s = None if old.asleep_s is None else round(old.asleep_s + now - before.read_at, 2)
            before.sample, before.read_at, before.ran = replace(old, index=index, asleep_s=asleep_s), now, False
            return before
    blocked = stat.state not in "RZX"
    wchan = procfs.read(f"{folder}/wchan").strip("0") if blocked else ""
    io = [int(count) for count in procfs.read(f"{folder}/io").split()[1:4:2]]  # rchar and wchar
    sample = ThreadSample(
        index,
        stat.state,
        cpu_s,
        stat.system_s,
        queued_s,
        runs,
        io_bytes=sum(io) if io else None,
        written_bytes=io[1] if io else None,
        asleep_s=_asleep_s(pid, stat) if stat.state != "R" else None,
        wchan=wchan or None,
    )
    call = syscalls.parse(procfs.read(f"{folder}/syscall"), wchan) if blocked else None
    # A thread can also spin inside the driver, in state R.
    kernel = _kernel_stack(procfs.read(f"{folder}/stack"))
    return ThreadReading(tid, stat.name, sample, now, raw_call=call, kernel=kernel)


def note_wakeup(pid: int, thread: ThreadReading) -> None:
    """Mark a thread that has run since its system call was read, since its stack may then be of another wait."""
    if thread.ran and thread.raw_call and (counts := procfs.scheduler_counts(pid, thread.tid)):
        thread.sample = replace(thread.sample, woke=counts.runs != thread.sample.runs)


@functools.lru_cache(maxsize=256)
def shared(stack: Stack) -> Stack:
    """Return one object for all equal stacks, so that it is sent and kept once for a thousand threads."""
    return stack
