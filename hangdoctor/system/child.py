"""The one way to run code that may block: in a child process that can be abandoned.

A read of /proc, py-spy, NVML or a write to a hung mount can block for ever and outlive SIGKILL, so nothing here waits
without a limit. The code is a generator function, called a probe, which first yields an `Operation` to name each.
"""

import contextlib
import os
import pickle
import select
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from hangdoctor.model import Gap
from hangdoctor.system import procfs, spawn
from hangdoctor.system.child_main import Done, Operation

T = TypeVar("T")

_GRACE_S = 0.3
_STARTING = Operation("the first reply from hangdoctor's helper process", 3)
# A start takes a fifth of this much CPU time. Where it takes more, as under emulation, every operation will too.
_USUAL_START_S = 1.0
_MOST_SLOWNESS = 10
_MOST_EXTENSIONS = 30
_LEAST_REFUND_S = 0.05
_PIPE_BYTES = 1 << 16


def group_lives(child: spawn.Started) -> bool:
    """Return whether the child, or a program that it started such as py-spy, still runs."""
    return child.poll() is None or any(
        stat.group == child.pid and stat.state != "Z" for stat in procfs.Table().stats.values()
    )


@dataclass
class Outcome(Generic[T]):
    """All that a probe sent before it ended, failed or stalled."""

    values: list[T] = field(default_factory=list)
    operation: str = _STARTING.name
    stalled: bool = False
    cut_short: bool = False
    """The deadline came first, which says nothing against the operation."""
    error: str | None = None

    def last(self) -> T | None:
        return self.values[-1] if self.values else None

    def gap(self, pid: int | None = None) -> Gap | None:
        if self.cut_short:
            return Gap(
                "skipped", self.operation, "the deadline was reached", pid=pid, remedy="give a longer --deadline"
            )
        if self.stalled:
            return Gap("stalled", self.operation, "the read did not return in time", pid=pid)
        return Gap("failed", self.operation, self.error, pid=pid) if self.error else None


class Child:
    """Runs one probe at a time, and starts a new process after a stall.

    Use it from one thread only: the kernel ends the process when the thread that started it ends.
    """

    def __init__(
        self,
        program: spawn.Program,
        limit_s: float,
        deadline: float,
        on_unkillable: Callable[[spawn.Started, str], None] = lambda child, operation: None,
    ) -> None:
        """`limit_s` bounds each operation. `deadline`, on the monotonic clock, bounds all operations together."""
        self.deadline = deadline
        self._program, self._limit_s, self._on_unkillable = program, limit_s, on_unkillable
        self._child: spawn.Started | None = None
        self._received = bytearray()
        self._closed = False
        self._slowness: float | None = None  # a factor for the limits
        self._limit, self._extensions = 0.0, 0
        self._refunded_s: dict[int, float] = {}
        """By PID, the time queued for a CPU that came before this operation, or has been added to its limit."""

    def start(self) -> spawn.Started:
        self._child = spawn.start(self._program)
        self._received.clear()
        return self._child

    def run(self, probe: Callable[..., Iterator[T | Operation]], *arguments: object) -> Outcome[T]:
        outcome: Outcome[T] = Outcome()
        if self._closed or time.monotonic() >= self.deadline:
            return Outcome(operation="the remaining data", cut_short=True)
        self._begin(operation := _STARTING)
        try:
            child = self._child or self.start()
            self._send(child, pickle.dumps((probe, arguments)))
            while not isinstance(message := self._receive(child), Done):
                if isinstance(message, Operation):
                    self._slowness = self._slowness or min(max(1, _cpu_s(child.pid) / _USUAL_START_S), _MOST_SLOWNESS)
                    self._begin(operation := message)
                    outcome.operation = operation.name
                else:
                    outcome.values.append(message)
            outcome.error = message.error
            return outcome
        except TimeoutError:
            outcome.cut_short = self._limit > self.deadline
            outcome.stalled = not outcome.cut_short
        except (OSError, EOFError) as error:
            outcome.error = (
                "hangdoctor's helper process crashed" if isinstance(error, EOFError | BrokenPipeError) else str(error)
            )
        self._abandon(operation.name)
        return outcome

    def _begin(self, operation: Operation) -> None:
        self._limit = time.monotonic() + self._limit_s * operation.patience * (self._slowness or 1)
        self._extensions = _MOST_EXTENSIONS if operation is _STARTING else 0
        self._refunded_s = {self._child.pid: _queued_s(self._child.pid)} if self._child else {}

    def _refund_queueing(self, child: spawn.Started) -> bool:
        """Add to the limit what the child and its py-spy have waited for a CPU, and return whether that was any.

        On a busy node a read is slow through no fault of the job's, and only a read that blocks or spins is a stall.
        """
        group = (stat.pid for stat in procfs.Table().stats.values() if stat.group == child.pid)
        queued_s = {pid: _queued_s(pid) for pid in group}
        refund_s = sum(max(0, queued_s[pid] - self._refunded_s.get(pid, 0)) for pid in queued_s)
        self._refunded_s = queued_s
        if refund_s < _LEAST_REFUND_S:
            return False
        self._limit += refund_s
        return True

    def _wait(self, child: spawn.Started, fd: int, event: int) -> None:
        """Wait for the pipe, or raise TimeoutError. A starting child gets more time while it keeps using the CPU."""
        poller = select.poll()
        poller.register(fd, event)
        # A watchdog asks every second, and gets its answer sooner than the child's CPU time can be read.
        if poller.poll(1):
            return
        used_s = _cpu_s(child.pid) if self._extensions else 0
        while not poller.poll(max(0, min(self._limit, self.deadline) - time.monotonic()) * 1000):
            if self._limit <= self.deadline and self._refund_queueing(child):
                continue
            before_s, used_s = used_s, _cpu_s(child.pid)
            if not self._extensions or used_s <= before_s or self._limit > self.deadline:
                raise TimeoutError
            self._limit, self._extensions = time.monotonic() + self._limit_s, self._extensions - 1

    def _send(self, child: spawn.Started, data: bytes) -> None:
        assert child.stdin
        for start in range(0, len(data), select.PIPE_BUF):
            self._wait(child, child.stdin.fileno(), select.POLLOUT)
            child.stdin.write(data[start : start + select.PIPE_BUF])

    def _receive(self, child: spawn.Started) -> Any:
        assert child.stdout
        while len(self._received) < (end := 4 + int.from_bytes(self._received[:4], "little")):
            self._wait(child, child.stdout.fileno(), select.POLLIN)
            if not (data := child.stdout.read(_PIPE_BYTES)):
                raise EOFError
            self._received += data
        message = pickle.loads(self._received[4:end])
        del self._received[:end]
        return message

    def _kill(self) -> None:
        if (child := self._child) and child.returncode is None:
            # A child that has just been forked has no group of its own yet.
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError):
                    kill(child.pid, signal.SIGKILL)

    def _abandon(self, operation: str | None) -> None:
        self._kill()
        child, self._child = self._child, None
        if child is None:
            return
        assert child.stdin and child.stdout
        child.stdin.close()
        child.stdout.close()
        until = time.monotonic() + _GRACE_S
        while group_lives(child) if operation else child.poll() is None:
            if time.monotonic() > until:
                self._on_unkillable(child, operation or "closing")
                return
            time.sleep(0.002)

    def interrupt(self) -> None:
        """Make `run` return, now and from now on. Unlike the other methods, this may be called from any thread."""
        self._closed = True
        self._kill()

    def close(self) -> None:
        self.interrupt()
        self._abandon(None)


def _cpu_s(pid: int) -> float:
    return stat.user_s + stat.system_s if (stat := procfs.stat(pid)) else 0


def _queued_s(pid: int) -> float:
    return counts.queued_s if (counts := procfs.scheduler_counts(pid, pid)) else 0
