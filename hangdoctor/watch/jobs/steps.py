"""Finds a job's step in its looks, and reads it between them."""

import functools
import socket
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from hangdoctor.analysis.watchdog.work import step_order
from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.model import StepSource, Work
from hangdoctor.observe import programs
from hangdoctor.observe.probe import steps
from hangdoctor.system.child import Child
from hangdoctor.system.child_main import Step

T = TypeVar("T")

_MOST_SOURCES = 6
_READ_LIMIT_S = 2.0
_SCAN_EVERY_S = 2.0


@functools.cache
def _child() -> Child:
    """One for all the jobs that are watched."""
    return Child(programs.STEPS, _READ_LIMIT_S, float("inf"))


class Reader:
    """The child that stays between looks. After a read that never returned it rests, longer each time."""

    def __init__(self) -> None:
        self._resumes_at, self._rest_s = 0.0, 30.0

    def ask(self, probe: Callable[..., Iterator[T | Step]], *arguments: object) -> list[T]:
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
    """A job has several loops, such as those of training and of validation. Its step is the best that is there now."""

    def __init__(self) -> None:
        self.source: StepSource | None = None
        self.work: Work | None = None
        self.is_there = False
        """At the last look its thread was in its loop."""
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

    def _update(self, readings: dict[StepSource, int | None]) -> Stepped | None:
        there = {source: value for source, value in readings.items() if value is not None}
        before = {source: old for source in there if (old := self._values[source]) not in (None, there[source])}
        self._values |= there
        self._moved |= before.keys()
        best = min(
            (each for each in self._values if each in there and each in self._moved), key=step_order, default=None
        )
        if best is None or best not in before:
            return None
        self.source = best
        return Stepped(best, max(1, there[best] - (before[best] or 0)) if best.kind != "requests" else 1)

    def _read(self, sources: list[StepSource]) -> dict[StepSource, int | None]:
        own = [each for each in sources if each.host == self._host]
        readings = dict(zip(own, self._reader.ask(steps.read_steps, own) if own else (), strict=False))
        self._readable |= {source for source, value in readings.items() if value is not None}
        return readings

    def read(self) -> Stepped | None:
        """The others are read only if the step that last moved has not, or if one of them would outrank it."""
        order = step_order(self.source) if self.source else float("inf")
        readings = self._read([each for each in self._values if each == self.source or step_order(each) < order])
        if self.source is None or readings.get(self.source) in (None, self._values.get(self.source)):
            readings |= self._read([each for each in self._values if each not in readings])
        return self._update(readings)

    def _forget(self, source: StepSource) -> None:
        del self._values[source]
        self._moved.discard(source)
        self._readable.discard(source)
        self.source = None if source == self.source else self.source

    def _known_as(self, source: StepSource) -> StepSource | None:
        """The loop that it was caught in may differ from look to look."""
        place = source.kind, source.pid, source.tid, source.task, source.depth, source.function, source.name
        for known in self._values:
            if place == (known.kind, known.pid, known.tid, known.task, known.depth, known.function, known.name):
                return known
        return None

    def _adopt(self, source: StepSource) -> StepSource:
        if known := self._known_as(source):
            return known
        if len(self._values) == _MOST_SOURCES:
            self._forget(next(each for each in self._values if each != self.source))
        self._values[source] = None
        return source

    def learn(self, look: Diagnosis, adopts: bool) -> Stepped | None:
        """What cannot be read here, such as a step on another host, is taken from the look."""
        found, known = look.work, set(self._moved)
        moving = list(filter(None, map(self._adopt if adopts else self._known_as, found.moving))) if found else []
        for source in found.named if found and adopts else ():
            self._adopt(source)
        seen = {source: reading for source in self._values if (reading := look.read_step(source))}
        self._moved |= set(moving) & self._values.keys()
        for source, reading in seen.items():
            if reading.is_no_work and source not in moving:
                self._forget(source)
            elif reading.value is None and source not in moving:
                # A variable outlives its loop, and must not hide the next loop's.
                self._moved.discard(source)
        readings = {each: seen[each].value for each in self._values if each in seen and each not in self._readable}
        stepped = self._update(readings)
        there = (each for each in self._values if each in self._moved and (each in seen or each.kind == "requests"))
        best = min(there, key=step_order, default=None)
        if stepped is None and best in moving and best not in known and best:
            self.source, stepped = best, Stepped(best, 1, is_new=True)
        self.is_there = self.source in self._moved
        if found and (stepped or not self.is_there or self.source in moving):
            self.work = found.work
        return stepped

    def has_a_new_counter(self, pids: list[int]) -> bool:
        """Whether an integer that no look has judged yet is rising. Only a look can tell if it counts work."""
        if not pids or time.monotonic() < self._scan_at:
            return False
        self._scan_at, before = time.monotonic() + _SCAN_EVERY_S, self._scanned
        self._scanned = {key: n for found in self._reader.ask(steps.read_integers, pids) for key, n in found.items()}
        rising = {key[1:] for key, number in self._scanned.items() if number > before.get(key, number)} - self._tried
        self._tried |= rising
        return bool(rising)

    def restart(self) -> None:
        for source in list(self._values):
            self._forget(source)
        self.work, self.is_there, self._tried = None, False, set()
