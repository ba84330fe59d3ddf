"""Whether a job that has ended was stalled when it did, going by its last check and not by its logs."""

from typing import NamedTuple

from hangdoctor.knowledge.thresholds import LONG_STALL_S
from hangdoctor.model import Verdict
from hangdoctor.watch.policy.decisions import STALLED
from hangdoctor.watch.policy.rhythm import LEAST_LIMIT_S

# No timeout of the job's ends these.
_NO_WAIT_FOR_OTHERS = ("sleeping", "prompt", "stopped")


class Death(NamedTuple):
    verdict: Verdict
    """That of the checks since the last progress, however young the stall."""
    stalled_s: float
    has_failed: bool | None
    """None where the watchdog is not told, as only a parent learns an exit status."""
    was_in_loop: bool
    """The job was in the loop whose step is read, so the stall is known to have lasted until the end."""
    errors_are_unread: bool
    """The job's stderr was a pipe or a terminal, so no log can show a timeout."""

    def deserves_a_bundle(self) -> bool:
        was_long_hung = self.verdict.state == "hung" and self.stalled_s > LONG_STALL_S
        if self.has_failed is None:
            return was_long_hung and self.was_in_loop and self.errors_are_unread
        return self.has_failed and (was_long_hung or (self.errors_are_unread and self._was_waiting()))

    def _was_waiting(self) -> bool:
        verdict = self.verdict
        is_a_wait = verdict.waits_in != "none" and verdict.cause not in _NO_WAIT_FOR_OTHERS
        seen_s = self.stalled_s if self.was_in_loop else verdict.stalled_s or 0
        return verdict.state in STALLED and is_a_wait and seen_s >= LEAST_LIMIT_S
