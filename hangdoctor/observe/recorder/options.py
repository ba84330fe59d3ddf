"""How a job is to be watched, and when its samples are taken."""

import os
from dataclasses import dataclass, field

from hangdoctor.errors import UsageError
from hangdoctor.model.variables import Inquiry

# The second sample comes early, so that a deadlock is confirmed at once. The later samples are uneven, so that no
# steady rhythm of the job's is always caught in the same phase.
_CONFIRM_AFTER_S = 0.25
_SHARES_OF_WINDOW = (0.23, 0.41, 0.62, 0.79, 1.0)


@dataclass(frozen=True)
class Options:
    window_s: float = 3.0
    deadline_s: float | None = None
    pause: bool = False
    ask_nccl: bool = False
    workers: int | None = None
    whole_job: bool = True
    """If false, only the named processes are read, and no GPU: a watchdog's cheap check."""
    salt: bytes = field(default_factory=lambda: os.urandom(16))
    """The key for digests of locals. Captures that are to be compared share the key, which is never stored."""
    inquiry: Inquiry | None = None
    """Other hosts are asked for just this, and take no samples."""
    hurried: bool = False
    """Keep to the window, even if of some frames only numbers are read. See `api/hurried.py` for what follows."""
    watched_s: float = 0.0
    """For how long earlier captures, to which this one will be joined, have watched the job."""

    def __post_init__(self) -> None:
        if not 0 <= self.window_s < float("inf"):
            raise UsageError(
                f"The window cannot be {self.window_s:g} s.", "Give a number of seconds, or 0 for one sample."
            )
        if not self.window_s < self.limit_s < float("inf"):
            problem = f"A window of {self.window_s:g} s does not fit a deadline of {self.limit_s:g} s."
            raise UsageError(problem, "Give a longer deadline or a shorter window.")

    @property
    def limit_s(self) -> float:
        return max(30.0, self.window_s + 20) if self.deadline_s is None else self.deadline_s

    def sample_times(self) -> list[float]:
        spread = (self.window_s * share for share in _SHARES_OF_WINDOW if not self.watched_s)
        later = (time_s for time_s in spread if time_s > 2 * _CONFIRM_AFTER_S)
        return sorted({0.0, min(_CONFIRM_AFTER_S, self.window_s), *later, self.window_s})
