"""Evidence that is not a thread's wait."""

from typing import NamedTuple

from hangdoctor.analysis.facts import Fact
from hangdoctor.model import Cause, Culprit, WaitsIn


class Finding(NamedTuple):
    fact: Fact
    cause: Cause = "unknown"
    waits_in: WaitsIn = "none"
    blame: Culprit | None = None
    stalled: bool = False
    """The finding shows by itself that something has stalled."""
    seconds: float | None = None
    replaces: frozenset[Cause] = frozenset({"unknown"})
    """The ends of a chain of waits that the finding explains better."""
    observed: bool = True
    was_read: bool = False
    """The fact itself was read, although it may not be what the job waits for, so that `observed` is false."""
    now: Fact | str | None = None
    """What to do next."""
    rule: str | None = None
    settles: bool = False
    """The finding shows where the job waits better than the stacks do, even if it names no cause."""
    outlived: bool = False
    """The log goes on after this stall, or may. The job may have recovered, by itself or by a restart."""

    @property
    def is_a_stall(self) -> bool:
        """Whether the finding shows that something stalled, even if the stall is over."""
        return self.stalled or self.outlived

    @property
    def is_a_sign(self) -> bool:
        """Whether the finding says that the job waits, or where, or why."""
        says_more = self.cause != "unknown" or self.waits_in != "none" or self.blame is not None
        return self.is_a_stall or says_more

    def as_outlived(self, doubted: Fact, settles: bool) -> "Finding":
        return self._replace(fact=doubted, stalled=False, seconds=None, settles=settles, outlived=True)


GPU_SYMPTOMS: frozenset[Cause] = frozenset({"unknown", "transport", "gpu_kernel"})
"""What the chain of waits comes to when the trouble is out of the stacks' sight."""


def note(fact: Fact) -> Finding:
    """Return a finding that is only shown, and explains no wait."""
    return Finding(fact, replaces=frozenset())
