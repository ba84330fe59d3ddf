"""Which step a job was at, and when, so that the time of a checkpoint can be told as a step."""

import bisect

from hangdoctor.analysis.watchdog.work import step_order
from hangdoctor.model import StepSource

_MOST_READINGS = 4096


class StepTrail:
    def __init__(self) -> None:
        self._source: StepSource | None = None
        self._readings: list[tuple[float, int]] = []

    def add(self, source: StepSource, value: int | None, now: float) -> None:
        """Add a reading. Only the best counter is kept, so that a validation's does not replace the training's."""
        if source.kind != "counter" or value is None:
            return
        if self._source and self._source.pid == source.pid and step_order(source) > step_order(self._source):
            return
        has_gone_back = bool(self._readings) and value < self._readings[-1][1]
        if source != self._source or has_gone_back:
            self._source, self._readings = source, []
        self._readings.append((now, value))
        if len(self._readings) > _MOST_READINGS:
            # The older half loses every second reading.
            del self._readings[1 : _MOST_READINGS // 2 : 2]

    def step_at(self, source: StepSource | None, when: float) -> int | None:
        """Return the counter's value at that time, between the two readings around it. None if it was not read then."""
        after = bisect.bisect_right(self._readings, when, key=lambda reading: reading[0])
        if source != self._source or after == 0:
            return None
        if after == len(self._readings):
            return self._readings[-1][1]
        (began, first), (ended, last) = self._readings[after - 1 : after + 1]
        return first + int((last - first) * (when - began) / (ended - began))
