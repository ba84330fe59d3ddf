"""What the watchdog needs of a job, whether on this host, under Slurm or in pods."""

import time
from collections.abc import Callable, Collection
from typing import Protocol

from hangdoctor.api.inquiring import Inquirer
from hangdoctor.model import Capture
from hangdoctor.observe.recorder import Options

# The scheduler is shared by the whole cluster.
_ASK_EVERY_S = 15


class Job(Protocol):
    """Any job gives whole captures. The cheap checks give nothing, unless the job is on this host."""

    name: str
    outline: Capture | None = None
    """The latest capture of the whole job."""
    began: float | None = None
    """The time of day at which the job began, where it is known."""
    is_ended_on_every_host: bool = True
    """Otherwise `kill` ends only the hosts that it is given."""

    def is_alive(self) -> bool: ...
    def capture(self, options: Options) -> Capture: ...
    def kill(self, say: Callable[[str], None], hosts: Collection[str | None]) -> None:
        """Say what is about to be ended, and end it. `hosts` are the hosts that have to do with the hang."""

    def with_variables(self, capture: Capture) -> Capture:
        """Return the capture with the variables that its verdict calls for."""
        return Inquirer().completed(capture)

    def is_suspended(self) -> bool:
        return False

    def output_files(self) -> tuple[list[str], int | None]:
        """Return the job's output files that none of its own processes has open, and their owner."""
        return [], None

    def likely_workers(self) -> list[int]:
        """Return a few of the job's processes on this host, in which a step may be about to show."""
        return []

    def capture_one_rank(self, options: Options) -> Capture | None:
        return None


class RemoteJob(Job):
    def __init__(self, name: str, timeout_s: float) -> None:
        self.name, self._asked_at, self._every_s = name, time.monotonic(), min(_ASK_EVERY_S, timeout_s / 4)

    def with_variables(self, capture: Capture) -> Capture:
        outline = self.outline
        try:
            return Inquirer(self.capture).completed(capture)
        finally:
            self.outline = outline  # the answers list no process

    def _takes_turn_to_ask(self) -> bool:
        if is_due := time.monotonic() - self._asked_at > self._every_s:
            self._asked_at = time.monotonic()
        return is_due
