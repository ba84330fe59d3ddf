"""Watches a job on after its first window, until there is an answer or the timeout has passed."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hangdoctor.api import hurried
from hangdoctor.api.merging import merge_captures
from hangdoctor.api.observing import observe
from hangdoctor.errors import HangdoctorError, JobEndedError, TargetError, UsageError
from hangdoctor.knowledge import thresholds
from hangdoctor.model import DEFAULT_TIMEOUT_S, Capture
from hangdoctor.observe.recorder import Options
from hangdoctor.observe.recorder.kept_workers import KeptWorkers
from hangdoctor.system import procfs

if TYPE_CHECKING:
    from hangdoctor.api.diagnosis import Diagnosis, Outlook

DEFAULT_WINDOW_S = 3.0
_LATER_WINDOW_S = 1.0
# Captures grow rarer, to keep the cost of watching low. A thread of the chain that wakes brings the next at once.
_FIRST_GAP_S, _LONGEST_GAP_S = 4.0, 16.0
# Where a stall only has to grow older and a wake-up would be noticed, there is little else for a capture to find.
_LONGEST_GAP_BESIDE_SLEEPERS_S = 36.0
# A capture that is due within this many gaps is not preceded by another.
_NEARLY = 1.5
_TICK_S = 0.25
# What a timer or a wake-up sets off takes a moment to show.
_SETTLE_S = 0.3
# A deadline must leave time for one more capture, and then for the verdict and the bundle.
_LEAST_SPARE_S = 5.0


@dataclass(frozen=True)
class Patience:
    timeout_s: float = DEFAULT_TIMEOUT_S
    watches_on: bool = True
    """False where the caller has named the window."""
    began: float = dataclasses.field(default_factory=time.monotonic)
    """When the deadline began to run."""

    def __post_init__(self) -> None:
        if not isinstance(self.timeout_s, int | float) or not 0 <= self.timeout_s < math.inf:
            raise UsageError(f"The timeout cannot be {self.timeout_s!r}.", "Give a number of seconds, such as 60.")

    def first_options(self, options: Options) -> Options:
        """Return the first capture's options. It may hurry only if there is time for another, which does not."""
        is_plain = options.deadline_s is None and not options.pause
        return dataclasses.replace(options, hurried=self.watches_on and is_plain)

    def longest_s(self, outlook: "Outlook") -> float:
        """Return for how long the job may be watched in all."""
        if outlook.is_timer:
            return max(self.timeout_s, thresholds.LONG_STALL_S) + 2 * thresholds.LAST_MOMENT_S
        return self.timeout_s


class Source:
    """Where the later captures come from. `capture` raises JobEndedError if nothing of the job is left."""

    notices_wakeups = False

    def __init__(self, capture: Callable[[Options], Capture]) -> None:
        self.capture = capture

    def signs(self, outlook: "Outlook") -> object:
        """Return something that is cheap to read, and differs once there is more to see. Other hosts have nothing."""


class LocalSource(Source):
    """The later captures of a job on this host."""

    notices_wakeups = True

    def __init__(self, first: Capture, kept: KeptWorkers) -> None:
        super().__init__(self._capture_living)
        self._first, self._workers = first, kept
        # A PID alone may be reused by the time of the next capture.
        stats = (procfs.stat(process.pid or 0) for process in first.snapshots[0].processes if process.in_job)
        self._started = {stat.pid: stat.started for stat in stats if stat}

    @functools.cached_property
    def _pids(self) -> list[int]:
        from hangdoctor.api import diagnosis

        return list(dict.fromkeys([*self._first.snapshots[0].targets, *diagnosis.main_pids(self._first)]))

    def _living(self) -> list[int]:
        stats = filter(None, map(procfs.stat, self._pids))
        return [stat.pid for stat in stats if not stat.ended and stat.started == self._started.get(stat.pid)]

    def _capture_living(self, options: Options) -> Capture:
        while living := self._living():
            targets = [pid for pid in living if pid in self._first.snapshots[0].targets] or living
            try:
                return observe(targets, options, self._first.rules, kept=self._workers)
            except TargetError:
                if self._living() == living:
                    raise
        raise JobEndedError("The job has ended.", "There is nothing left to look at.")

    def signs(self, outlook: "Outlook") -> object:
        return bool(self._living()), [procfs.scheduler_counts(pid, tid) for pid, tid in outlook.sleepers]


class Onlooker:
    """Is told how the watching goes. This base class does nothing with that."""

    def begins(self, so_far: Capture, longest_s: float) -> None: ...
    def goes_on(self, watched_s: float, longest_s: float) -> None: ...
    def fails(self, error: HangdoctorError) -> None: ...


def _diagnosis(capture: Capture) -> "Diagnosis | None":
    from hangdoctor.api.diagnosis import Diagnosis

    try:
        return Diagnosis(capture)
    except Exception:  # a fault of the analysis must not cost the capture; it is reported when that is saved
        return None


def _outlook(capture: Capture) -> "Outlook | None":
    return diagnosis.outlook if (diagnosis := _diagnosis(capture)) else None


def _state(capture: Capture) -> str | None:
    return diagnosis.verdict.state if (diagnosis := _diagnosis(capture)) else None


def _is_an_age(outlook: "Outlook") -> bool:
    """Return whether what is due is only that the stall be old enough."""
    return outlook.due_s is not None and not (outlook.is_timer or outlook.is_pause)


def next_gap_s(gap_s: float, outlook: "Outlook", notices_wakeups: bool) -> float:
    """Return the time between the next two captures, if nothing is due sooner."""
    if notices_wakeups and outlook.sleepers and _is_an_age(outlook):
        return min(3 * gap_s, _LONGEST_GAP_BESIDE_SLEEPERS_S)
    return min(2 * gap_s, _LONGEST_GAP_S)


class _Watching:
    def __init__(
        self, first: Capture, source: Source, options: Options, patience: Patience, onlooker: Onlooker
    ) -> None:
        self.capture = replace(first, timeout_s=patience.timeout_s)
        self._source, self._patience, self._onlooker = source, patience, onlooker
        self._options = dataclasses.replace(options, hurried=False)
        self._first_at = time.monotonic() - options.window_s
        self._gap_s = _FIRST_GAP_S
        self._capture_s = time.monotonic() - patience.began - options.window_s + _LATER_WINDOW_S
        """How long a later capture takes."""

    @property
    def _watched_s(self) -> float:
        return time.monotonic() - self._first_at

    def _left_of_deadline_s(self) -> float:
        if self._options.deadline_s is None:
            return math.inf
        return self._patience.began + self._options.deadline_s - time.monotonic()

    def _last_start_s(self, outlook: "Outlook") -> float | None:
        """Return in how long the last capture would have to begin. None if no further one is worth its time."""
        left_s = self._patience.longest_s(outlook) - self._watched_s
        until_deadline_s = self._left_of_deadline_s() - self._capture_s - _LEAST_SPARE_S
        if left_s <= -_SETTLE_S or until_deadline_s < 0:  # the capture's own clock may be a moment behind this one
            return None
        if outlook.is_pause and (outlook.due_s or 0) > min(left_s, until_deadline_s):
            return None
        return min(max(left_s - _LATER_WINDOW_S, 0), until_deadline_s)

    def _wait(self, seconds: float, outlook: "Outlook") -> bool:
        """Return whether all of that time has passed, and no thread of the chain has cut it short."""
        until, before = time.monotonic() + seconds, self._source.signs(outlook)
        while (left_s := until - time.monotonic()) > 0:
            time.sleep(min(left_s, _TICK_S))
            self._onlooker.goes_on(self._watched_s, self._patience.longest_s(outlook))
            if self._source.signs(outlook) != before:
                time.sleep(_SETTLE_S)
                return False
        return True

    def _capture_again(self, outlook: "Outlook", last_start_s: float) -> None:
        due_s = last_start_s
        if outlook.due_s is not None:
            due_s = min(due_s, outlook.due_s - _LATER_WINDOW_S if _is_an_age(outlook) else outlook.due_s + _SETTLE_S)
        wait_s = due_s if due_s <= _NEARLY * self._gap_s else self._gap_s
        is_due = self._wait(wait_s, outlook) and wait_s == due_s
        self._gap_s = next_gap_s(self._gap_s, outlook, self._source.notices_wakeups)
        # The two options that touch the job are used again only for a capture that may well be the last.
        options = dataclasses.replace(
            self._options,
            window_s=_LATER_WINDOW_S,
            deadline_s=self._options.deadline_s and max(self._left_of_deadline_s(), 2 * _LATER_WINDOW_S),
            pause=self._options.pause and is_due,
            ask_nccl=self._options.ask_nccl and is_due,
            watched_s=self._watched_s,
        )
        self._add_capture(options)

    def _add_capture(self, options: Options) -> None:
        fresh = replace(self._source.capture(options), rules=self.capture.rules, timeout_s=self.capture.timeout_s)
        self.capture = merge_captures(self.capture, fresh)

    def _is_settled_in_a_hurry(self) -> bool:
        """Return whether a hurried capture is answer enough. If not, drop what it read in part, and read that again."""
        first, self.capture = self.capture, hurried.without_partial_readings(self.capture)
        if hurried.is_healthy_regardless(first, _state):
            self.capture = first
            return True
        if not hurried.lacks_evidence(first):
            return False
        # A deadlock is proven by its locks, whatever the variables hold.
        if (diagnosis := _diagnosis(self.capture)) and diagnosis.verdict.proven:
            return True
        self._add_capture(self._options)
        return False

    def go_on(self) -> None:
        try:
            if not (hurried.is_hurried(self.capture) and self._is_settled_in_a_hurry()):
                self._watch()
        except JobEndedError:
            self.capture = replace(self.capture, ended=True)
        except HangdoctorError as error:
            self._onlooker.fails(error)

    def _watch(self) -> None:
        has_begun = False
        while (outlook := _outlook(self.capture)) and (last_start_s := self._last_start_s(outlook)) is not None:
            if not has_begun:
                has_begun = True
                self._onlooker.begins(self.capture, last_start_s + _LATER_WINDOW_S)
            self._capture_again(outlook, last_start_s)


def watch_until_known(
    first: Capture, source: Source, options: Options, patience: Patience, onlooker: Onlooker | None = None
) -> Capture:
    """Return the first capture, joined with as many later ones as it takes. Ctrl-C returns what there is so far."""
    watching = _Watching(first, source, options, patience, onlooker or Onlooker())
    if patience.watches_on:
        with contextlib.suppress(KeyboardInterrupt):
            watching.go_on()
    return watching.capture
