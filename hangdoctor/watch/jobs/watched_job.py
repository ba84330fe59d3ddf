"""What the watchdog needs of a job, whether on this host, under Slurm or in pods."""

from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from hangdoctor.model import Capture
from hangdoctor.observe.recorder import Options


class Job(Protocol):
    name: str
    outline: Capture | None
    """The latest capture of the whole job."""
    began: float | None
    """The time of day at which the job began, where it is known."""
    can_end_ranks: bool
    is_ended_on_every_host: bool
    """Otherwise `kill` ends only the hosts that it is given."""

    def is_alive(self) -> bool: ...
    def is_suspended(self) -> bool: ...
    def output_files(self) -> tuple[list[str], int | None]:
        """Return the job's output files that none of its own processes has open, and their owner."""

    def likely_workers(self) -> list[int]:
        """Return a few of the job's processes on this host, in which a step may be about to show."""

    def capture(self, options: Options) -> Capture: ...
    def capture_one_rank(self, options: Options) -> Capture | None: ...
    def capture_if_blocked(self, options: Options) -> Capture | None: ...
    def stalled_main_pid(self, for_s: float) -> int | None: ...
    def kill(self, say: Callable[[str], None], hosts: Collection[str | None]) -> None:
        """Say what is about to be ended, and end it. `hosts` are the hosts that have to do with the hang."""

    def end_ranks(self, launchers: Mapping[int, int], say: Callable[[str], None]) -> bool:
        """End the ranks, which are given with their launchers, and return whether the launchers restarted them."""
