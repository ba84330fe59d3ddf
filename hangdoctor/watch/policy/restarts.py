"""Whether it is of any use to start a job again after a hang."""

from collections.abc import Sequence
from typing import NamedTuple

from hangdoctor.model import Cause

_OF_HARDWARE = ("gpu_fault", "driver_stall")


class Hang(NamedTuple):
    cause: Cause | None
    fingerprint: str | None
    step: int | None


def reason_to_give_up(hangs: Sequence[Hang]) -> str | None:
    """Return why a restart would not help after the last of these hangs, or None if it may."""
    *earlier, last = hangs
    if last.cause in _OF_HARDWARE:
        return f"its cause, {last.cause}, lies in this host's hardware or driver"
    if last.step is not None and last in earlier:
        return f"the same hang ({last.fingerprint}) has come back at the same step, {last.step}"
    return None
