"""The time that a worker may spend on the state of loops in one sample."""

import contextlib
import time
from collections.abc import Callable, Iterator


class Allowance:
    """Counts our own CPU time, so that a busy host has as much read as a quiet one."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.thread_time) -> None:
        self._left_s, self._clock = seconds, clock

    @property
    def is_spent(self) -> bool:
        return self._left_s <= 0

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        began = self._clock()
        try:
            yield
        finally:
            self._left_s -= self._clock() - began
