"""Whether the ranks still finish collectives. One rank's step does not show that: the others may be waiting for it."""

from collections.abc import Mapping

from hangdoctor.model import StepSource


class FinishedCalls:
    def __init__(self) -> None:
        self.counted_at = float("-inf")
        self._counts: dict[StepSource, int] = {}

    def have_stopped(self, counts: Mapping[StepSource, int], now: float, awaits_timeout: bool) -> bool:
        """Note the ranks' counts, and return whether any rank has finished no collective since the last time."""

        def has_stopped(source: StepSource, before: int) -> bool:
            if not awaits_timeout:
                return counts.get(source) == before
            # gloo counts a call that timed out as finished (torch 2.13), and the rank then exits.
            return counts.get(source, 0) <= before + 1

        stopped = {source: before for source, before in self._counts.items() if has_stopped(source, before)}
        self.counted_at, self._counts = now, {**counts, **stopped}
        return bool(stopped)
