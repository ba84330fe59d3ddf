"""One reader for a watchdog's small reads, which come in bursts. Starting it costs more than most of them do."""

import contextlib
import time
from collections.abc import Callable, Iterator

from hangdoctor.observe.recorder import probe_worker
from hangdoctor.observe.recorder.kept_workers import KeptWorkers
from hangdoctor.observe.workers import Worker

# It takes 20 MB, so it does not stay between checks.
_KEPT_S = 10.0


class KeptReader(KeptWorkers):
    _used_at = 0.0

    @contextlib.contextmanager
    def lent(self, start: Callable[[], Worker] = probe_worker, deadline: float = float("inf")) -> Iterator[Worker]:
        with super().lent(start, deadline) as worker:
            yield worker
        self._used_at = time.monotonic()

    def close_if_idle(self) -> None:
        if time.monotonic() - self._used_at > _KEPT_S:
            self.close()


READER = KeptReader()
