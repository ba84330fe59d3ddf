"""What the watchdog has of any job on other hosts: whole captures, and none of the cheap checks of a local job."""

import time
from collections.abc import Callable, Mapping

from hangdoctor.model import Capture
from hangdoctor.observe.recorder import Options

# The scheduler is shared by the whole cluster.
_ASK_EVERY_S = 15


class RemoteJob:
    began: float | None = None
    can_end_ranks = False
    is_ended_on_every_host = False

    def __init__(self, name: str, timeout_s: float) -> None:
        self.name = name
        self.outline: Capture | None = None
        self._asked_at, self._every_s = time.monotonic(), min(_ASK_EVERY_S, timeout_s / 4)

    def _takes_turn_to_ask(self) -> bool:
        if is_due := time.monotonic() - self._asked_at > self._every_s:
            self._asked_at = time.monotonic()
        return is_due

    def output_files(self) -> tuple[list[str], int | None]:
        return [], None

    def likely_workers(self) -> list[int]:
        return []

    def capture_one_rank(self, options: Options) -> Capture | None:
        return None

    def capture_if_blocked(self, options: Options) -> Capture | None:
        return None

    def stalled_main_pid(self, for_s: float) -> int | None:
        return None

    def end_ranks(self, launchers: Mapping[int, int], say: Callable[[str], None]) -> bool:
        return False
