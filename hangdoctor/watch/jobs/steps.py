"""Finds a job's step in its checks, and reads it between them."""

import bisect
import functools
import operator
import socket
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TypeVar

from hangdoctor.analysis.watchdog.work import is_called_a_step, step_order
from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.model import StepSource, Work
from hangdoctor.observe import programs
from hangdoctor.observe.probe import steps
from hangdoctor.system.child import Child
from hangdoctor.system.child_main import Operation

T = TypeVar("T")

_MOST_SOURCES = 6
_MOST_READINGS = 4096
_READ_LIMIT_S = 2.0
_SCAN_EVERY_S = 2.0
_variable = operator.attrgetter("kind", "pid", "tid", "task", "depth", "function", "name")


@functools.cache
def _child() -> Child:
    """Return the one child that reads for all the watched jobs."""
    return Child(programs.STEPS, _READ_LIMIT_S, float("inf"))


class Reader:
    """Asks the child that stays between checks. After a read that never returned it rests, longer each time."""

    def __init__(self) -> None:
        self._resumes_at, self._rest_s = 0.0, 30.0

    def ask(self, probe: Callable[..., Iterator[T | Operation]], *arguments: object) -> list[T]:
        if time.monotonic() < self._resumes_at:
            return []
        outcome = _child().run(probe, *arguments)
        if outcome.gap():
            self._resumes_at, self._rest_s = time.monotonic() + self._rest_s, 2 * self._rest_s
        return outcome.values


class Stepped(NamedTuple):
    source: StepSource | None
    """None for progress that the job has declared."""
    steps: int
    is_new: bool = False


class Steps:
    """A job has several loops, such as training and validation. Its step is the best counter of a loop that runs."""

    def __init__(self) -> None:
        self.source: StepSource | None = None
        self.work: Work | None = None
        self.is_in_loop = False
        """Whether the step's thread was in its loop at the last check."""
        self._values: dict[StepSource, int | None] = {}
        self._moved: set[StepSource] = set()
        self._readable: set[StepSource] = set()
        self._reader, self._host = Reader(), socket.gethostname()
        self._scanned: dict[tuple[int, str, str], int] = {}
        self._tried: set[tuple[str, str]] = set()
        self._scan_at = 0.0

    @property
    def value(self) -> int | None:
        return self._values.get(self.source) if self.source and self.source.kind != "requests" else None

    @property
    def is_settled(self) -> bool:
        """Whether the counter that moves is called a step, and is read here. Any other may be a start-up's."""
        source = self.source if self.is_in_loop and self.source in self._readable else None
        return source is not None and is_called_a_step(source)

    def _update(self, readings: dict[StepSource, int | None]) -> Stepped | None:
        """Store the readings. Return the steps of the best source that has ever moved, if it has just changed."""
        now = {source: value for source, value in readings.items() if value is not None}
        before = {source: self._values[source] for source in now}
        changed = {source for source in now if before[source] not in (None, now[source])}
        self._values |= now
        self._moved |= changed
        best = self._best(now.keys())
        if best is None or best not in changed:
            return None
        self.source = best
        return Stepped(best, 1 if best.kind == "requests" else max(1, now[best] - (before[best] or 0)))

    def _best(self, present: Collection[StepSource]) -> StepSource | None:
        candidates = (source for source in self._values if source in present and source in self._moved)
        return min(candidates, key=step_order, default=None)

    def _read(self, sources: list[StepSource]) -> dict[StepSource, int | None]:
        own = [source for source in sources if source.host == self._host]
        readings = dict(zip(own, self._reader.ask(steps.read_steps, own) if own else (), strict=False))
        self._readable |= {source for source, value in readings.items() if value is not None}
        return readings

    def read(self) -> Stepped | None:
        """Return the steps since the last reading. Worse sources are read only if the present one has not changed."""
        order = step_order(self.source) if self.source else float("inf")
        first = [source for source in self._values if source == self.source or step_order(source) < order]
        readings = self._read(first)
        if self.source is None or readings.get(self.source) in (None, self._values.get(self.source)):
            readings |= self._read([source for source in self._values if source not in readings])
        return self._update(readings)

    def count_collectives(self) -> dict[StepSource, int]:
        """Return how many collectives the known ranks have finished. On other hosts, that is as of the last check."""
        checked = {source: count for source, count in self._values.items() if source.kind == "collectives"}
        counts = checked | self._read(list(checked))
        return {rank: count for rank, count in counts.items() if count is not None}

    def _forget(self, source: StepSource) -> None:
        del self._values[source]
        self._moved.discard(source)
        self._readable.discard(source)
        self.source = None if source == self.source else self.source

    def _known_as(self, source: StepSource) -> StepSource | None:
        """Return the known source for the same variable. The loop that it is caught in may differ between checks."""
        return next((known for known in self._values if _variable(known) == _variable(source)), None)

    def _adopt(self, source: StepSource) -> StepSource:
        if known := self._known_as(source):
            return known
        if len(self._values) == _MOST_SOURCES:
            self._forget(next(old for old in self._values if old != self.source))
        self._values[source] = None
        return source

    def _moving_sources(self, check: Diagnosis, adopts: bool) -> list[StepSource]:
        """Return the known sources that the check saw move. With `adopts`, all that it found become known."""
        if check.work is None:
            return []
        if not adopts:
            return list(filter(None, map(self._known_as, check.work.moving)))
        moving = [self._adopt(source) for source in check.work.moving]
        for source in check.work.named:
            self._adopt(source)
        return moving

    def _values_in(self, check: Diagnosis, moving: list[StepSource]) -> dict[StepSource, int | None]:
        """Return the sources' values in the check, and forget the sources that it shows not to count work."""
        values = {}
        for source in list(self._values):
            if (reading := check.read_step(source)) is None:
                continue
            if reading.is_no_work and source not in moving:
                self._forget(source)
                continue
            if reading.value is None and source not in moving:
                # A variable outlives its loop, and must not hide the next loop's.
                self._moved.discard(source)
            values[source] = reading.value
        return values

    def learn(self, check: Diagnosis, adopts: bool) -> Stepped | None:
        """Return the steps that the check shows of what cannot be read here, such as a counter on another host."""
        moved_before = set(self._moved)
        moving = self._moving_sources(check, adopts)
        self._moved |= set(moving) & self._values.keys()
        values = self._values_in(check, moving)
        stepped = self._update({source: value for source, value in values.items() if source not in self._readable})
        best = self._best([source for source in self._values if source in values or source.kind == "requests"])
        if stepped is None and best and best in set(moving) - moved_before:
            self.source, stepped = best, Stepped(best, 1, is_new=True)
        self.is_in_loop = self.source in self._moved
        is_other_work = not stepped and self.is_in_loop and self.source not in moving
        if check.work and not is_other_work:
            self.work = check.work.work
        return stepped

    def has_a_new_counter(self, pids: list[int]) -> bool:
        """Return whether an integer is rising that no check has judged. Only a check can tell if it counts work."""
        if not pids or time.monotonic() < self._scan_at:
            return False
        self._scan_at, before = time.monotonic() + _SCAN_EVERY_S, self._scanned
        scans = self._reader.ask(steps.read_integers, pids)
        self._scanned = {key: number for scan in scans for key, number in scan.items()}
        rising = {key[1:] for key, number in self._scanned.items() if number > before.get(key, number)} - self._tried
        self._tried |= rising
        return bool(rising)

    def restart(self) -> None:
        for source in list(self._values):
            self._forget(source)
        self.work, self.is_in_loop, self._tried = None, False, set()


class StepTrail:
    """Which step a job was at, and when, so that the time of a checkpoint can be told as a step."""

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
