"""One reader for a watchdog's small reads, which come in bursts. Starting it costs more than most of them do."""

import contextlib
import time
from collections.abc import Iterator

from hangdoctor.observe.probe.entry import forget_processes
from hangdoctor.observe.recorder import probe_worker
from hangdoctor.observe.workers import Worker

# It takes 20 MB, so it does not stay between checks.
_KEPT_S = 10.0


class KeptReader:
    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._used_at = 0.0

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Worker]:
        """Yield the reader. It remembers no sample afterwards, so each capture starts from nothing."""
        worker = self._worker = self._worker or probe_worker()
        try:
            yield worker
        except BaseException:
            self.close()
            raise
        worker.child.deadline = float("inf")
        worker.call(forget_processes)
        self._used_at = time.monotonic()

    def close_if_idle(self) -> None:
        if time.monotonic() - self._used_at > _KEPT_S:
            self.close()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()


READER = KeptReader()
