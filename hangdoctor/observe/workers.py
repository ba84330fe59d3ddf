"""A worker is a child that can be abandoned, with a thread to drive it, so that several can run at once."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from hangdoctor.system.child import Child, Outcome, group_lives
from hangdoctor.system.child_main import Operation
from hangdoctor.system.spawn import Program, Started

T = TypeVar("T")

_unkillable: list[tuple[Started, str]] = []


def unkillable_probes() -> dict[int, str]:
    """Return the abandoned probes that are still in the kernel: each PID, with the operation that it is stuck in."""
    _unkillable[:] = [(child, operation) for child, operation in _unkillable if group_lives(child)]
    return {child.pid: operation for child, operation in _unkillable}


class Worker:
    def __init__(self, program: Program, limit_s: float, deadline: float) -> None:
        self.child = Child(program, limit_s, deadline, lambda child, operation: _unkillable.append((child, operation)))
        self._thread = ThreadPoolExecutor(1)
        # `child.run` may be called only by work that is submitted to this thread.
        self.submit = self._thread.submit
        self.submit(self.child.start)

    def begin(self, probe: Callable[..., Iterator[T | Operation]], *arguments: object) -> Future[Outcome[T]]:
        return self.submit(lambda: self.child.run(probe, *arguments))

    def call(self, probe: Callable[..., Iterator[T | Operation]], *arguments: object) -> Outcome[T]:
        return self.begin(probe, *arguments).result()

    def close(self) -> None:
        self.child.interrupt()
        self.submit(self.child.close)
        self._thread.shutdown()
