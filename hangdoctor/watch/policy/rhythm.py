"""A job's pace and its longest pause, learned from when its step changes."""

from typing import NamedTuple

from hangdoctor.model import StepSource
from hangdoctor.phrases import duration

# Before so much has been seen, the next pause may be the job's first of its kind.
_LEAST_SPAN_S, _LEAST_CHANGES = 15.0, 8
# With the time for two checks and the bundle, this stays within 15 s.
LEAST_LIMIT_S = 8.0
_MARGIN, _MOST_MARGIN_S = 3.0, 300.0
# One outage must not blunt the watchdog for the rest of a long run.
_REMEMBERED_S = 24 * 3600.0
# A pause is known to within two readings of the step. A longer time between two is the watchdog's own doing.
_UNSEEN_S = 2.5


def _pace(pace_s: float) -> str:
    decimals = 0 if pace_s < 0.1 else 1
    return f"{1 / pace_s:,.{decimals}f} times a second" if pace_s < 1 else f"every {duration(pace_s)}"


class Rhythm(NamedTuple):
    last_at: float | None = None
    """When the step was last seen to have changed."""
    still_at: float | None = None
    """When the step was last seen unchanged. None where the time since `last_at` is no pause of the job's."""
    steps: int = 0
    changes: int = 0
    span_s: float = 0
    pauses: tuple[tuple[float, float], ...] = ()
    """The end and the length of each pause that no later pause has outlasted."""

    def stepped(self, now: float, count: int) -> "Rhythm":
        if self.last_at is None or self.still_at is None:
            return self._replace(last_at=now, still_at=now)
        pause = min(now, self.still_at + _UNSEEN_S) - self.last_at
        longer = ((end, length) for end, length in self.pauses if length > pause and now - end < _REMEMBERED_S)
        span_s = self.span_s + now - self.last_at
        return Rhythm(now, now, self.steps + count, self.changes + 1, span_s, (*longer, (now, pause)))

    def unchanged(self, now: float) -> "Rhythm":
        return self if self.still_at is None else self._replace(still_at=now)

    def held(self, now: float) -> "Rhythm":
        """Return the rhythm after a time that is no pause: the job was suspended or idle, or in another loop."""
        return self._replace(last_at=None if self.last_at is None else now, still_at=None)

    @property
    def longest_pause_s(self) -> float:
        return self.pauses[0][1] if self.pauses else 0

    @property
    def pace_s(self) -> float | None:
        return self.span_s / self.steps if self.steps and self.span_s else None

    @property
    def unusual_s(self) -> float:
        """Return the length from which a pause is unlike all that were seen."""
        return min(_MARGIN * self.longest_pause_s, self.longest_pause_s + _MOST_MARGIN_S)

    @property
    def limit_s(self) -> float | None:
        """Return the learned timeout, or None while too little is known."""
        is_known = self.span_s >= _LEAST_SPAN_S and self.changes >= _LEAST_CHANGES
        return max(LEAST_LIMIT_S, self.unusual_s) if is_known else None

    def in_words(self, source: StepSource | None) -> str:
        """Return what was learned of the job, in words. `source` is None where progress is declared."""
        pace, longest = _pace(self.pace_s or 1), duration(self.longest_pause_s)
        if source is None:
            does = f"declares progress at least {pace}, and pauses for up to {longest}"
        elif source.kind == "requests":
            does = f"keeps a request waiting for up to {longest}"
        elif source.kind == "collectives":
            does = f"finishes a collective {pace}, and pauses for up to {longest}"
        else:
            does = f"steps {pace} ({source.name} in {source.function}), and pauses for up to {longest}"
        return f"{does}; from now on, a stall of {duration(self.limit_s or 0)} is reported"
