"""The checkpoint that a job wrote last, which tells what ending the job would cost."""

from hangdoctor.model.record import Record


class Checkpoint(Record, frozen=True):
    path: str
    age_s: float
    """The time since it was last written to."""
    step: int | None = None
    """The job's step at that time, where a watchdog saw it."""
