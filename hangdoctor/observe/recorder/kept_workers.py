"""Keeps workers from one capture to the next. Starting one costs more than a sample does."""

import contextlib
from collections.abc import Callable, Iterator

from hangdoctor.observe.workers import Worker


class KeptWorkers:
    """A worker is kept with its imports and what it knows of programs. It reads the job itself anew in each capture."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []

    @contextlib.contextmanager
    def lent(self, start: Callable[[], Worker], deadline: float) -> Iterator[Worker]:
        """Yield a kept worker, or else a new one. After an error it may still be at work, and so is not kept."""
        worker = self._idle.pop() if self._idle else start()
        worker.child.deadline = deadline
        try:
            yield worker
        except BaseException:
            worker.close()
            raise
        self._idle.append(worker)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
