"""A job's usual pace, and whether it has fallen to half and stayed there. The caller gives the time."""

import bisect
import statistics
from collections import deque
from typing import Literal, NamedTuple

from hangdoctor.model.history import Slowdown

# A stretch runs from one change of the step to another, so a checkpoint or an evaluation spoils only one.
_STRETCH_S = 5.0
_LEAST_USUAL, _LEAST_SLOW, _LEAST_RECOVERED = 3, 6, 3
_MOST_USUAL = 17_280  # a day of the shortest stretches
# As shares of the usual pace: what each slow stretch is below, and what their median is. The step is read once a
# second, so exactly half may be measured as a little more.
_SLOW, _HALF = 0.7, 0.55
# It must last a quarter as long as the job has been seen to run, within these bounds.
_LEAST_LASTING_S, _MOST_LASTING_S = 30.0, 300.0
_NEW_USUAL_AFTER_S = 3600.0

Event = Literal["fallen", "recovered", "accepted"]
"""`accepted`: the slower pace has lasted so long that it is now the usual one."""


class _Stretch(NamedTuple):
    steps_per_s: float
    seconds: float


def _total_s(stretches: deque[_Stretch]) -> float:
    return sum(stretch.seconds for stretch in stretches)


class Pace:
    """The pace of one counter. A reading costs a comparison, and a stretch a few more."""

    def __init__(self) -> None:
        self.slowdown: Slowdown | None = None
        """Set from the event `fallen` until the next event."""
        self.steps_per_s: float | None = None
        """In the last stretch."""
        self.seen_s = 0.0
        self._start: tuple[float, int] | None = None
        self._value = 0
        self._usual: deque[float] = deque()
        self._sorted_usual: list[float] = []
        self._slow: deque[_Stretch] = deque()
        self._fallen_s, self._quick_stretches = 0.0, 0

    @property
    def usual_steps_per_s(self) -> float | None:
        paces = self._sorted_usual
        return paces[(len(paces) - 1) // 2] if len(paces) >= _LEAST_USUAL else None

    def hold(self) -> None:
        """Drop the stretch that has begun: the job or the watchdog was paused in it."""
        self._start = None

    def add(self, now: float, value: int) -> Event | None:
        """Note a new value of the counter. One that has gone back, as at a new epoch, only begins a stretch."""
        has_gone_back, self._value = value <= self._value, value
        if self._start is None or has_gone_back:
            self._start = now, value
            return None
        began, first = self._start
        if now - began < _STRETCH_S:
            return None
        self._start = now, value
        stretch = _Stretch((value - first) / (now - began), now - began)
        self.steps_per_s = stretch.steps_per_s
        self.seen_s += stretch.seconds
        return self._while_fallen(stretch, self.slowdown) if self.slowdown else self._while_usual(stretch)

    def _learn(self, steps_per_s: float) -> None:
        self._usual.append(steps_per_s)
        bisect.insort(self._sorted_usual, steps_per_s)
        if len(self._usual) > _MOST_USUAL:
            del self._sorted_usual[bisect.bisect_left(self._sorted_usual, self._usual.popleft())]

    def _learn_the_slow(self) -> None:
        while self._slow:
            self._learn(self._slow.popleft().steps_per_s)

    def _has_lasted(self) -> bool:
        lasted_s = _total_s(self._slow)
        needed_s = min(max((self.seen_s - lasted_s) / 4, _LEAST_LASTING_S), _MOST_LASTING_S)
        return len(self._slow) >= _LEAST_SLOW and lasted_s >= needed_s

    def _while_usual(self, stretch: _Stretch) -> Event | None:
        usual = self.usual_steps_per_s
        self._slow.append(stretch)
        if usual is None or stretch.steps_per_s > _SLOW * usual:
            self._learn_the_slow()
            return None
        if not self._has_lasted():
            return None
        pace = statistics.median(slow.steps_per_s for slow in self._slow)
        # A pace that the job has had for a quarter of its time is one of its phases.
        is_new = pace <= _SLOW * self._sorted_usual[len(self._sorted_usual) // 4]
        if pace > _HALF * usual or not is_new:
            self._learn(self._slow.popleft().steps_per_s)
            return None
        self.slowdown = Slowdown(float(f"{usual:.3g}"), float(f"{pace:.3g}"), round(_total_s(self._slow), 1))
        self._fallen_s, self._quick_stretches = 0.0, 0
        return "fallen"

    def _while_fallen(self, stretch: _Stretch, slowdown: Slowdown) -> Event | None:
        is_quick = stretch.steps_per_s > _SLOW * slowdown.usual_steps_per_s
        self._quick_stretches = self._quick_stretches + 1 if is_quick else 0
        self._fallen_s += stretch.seconds
        has_recovered = self._quick_stretches >= _LEAST_RECOVERED
        if not has_recovered and self._fallen_s < _NEW_USUAL_AFTER_S:
            return None
        if not has_recovered:
            self._usual.clear()
            self._sorted_usual.clear()
        self._learn_the_slow()
        self.slowdown = None
        return "recovered" if has_recovered else "accepted"
