"""Tells the lines of a job at work from those that go on, or only begin, when it has stopped."""

import bisect
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hangdoctor.analysis.job import Job
from hangdoctor.formats.logs import tracebacks
from hangdoctor.formats.logs.log_shapes import shape, steps
from hangdoctor.knowledge.log_signs import CHATTER, ECHO, ENDED, MACHINERY
from hangdoctor.knowledge.thresholds import STEPS_OF_WORK
from hangdoctor.model import Log

WORD = re.compile(r"[^\W\d_]{2}|\d%")
TROUBLE = re.compile(r"(?i)wait|retry|time[d ]{0,2}out|error|fail|warn|\block|no available|^[|+]")
# Tables and start-up banners have a line for each GPU of a host.
_MANY_ALIKE = 17
_MOST_READ = 400


class Placed(NamedTuple):
    place: int
    rank: int | None
    line: str


def place_of(log: Log, index: int) -> int:
    """Return where a writer's line is in the whole file. Logs are trimmed at the start, so this counts from the end."""
    return log.places[max(index - len(log.lines), -len(log.places))] if log.places else index


def timely_lines(log: Log) -> Sequence[str]:
    """Return a writer's lines without those below the launcher's exit, which were written before it exited."""
    if log.late_from is None:
        return log.lines
    late = len(log.places) - bisect.bisect(log.places, log.late_from)
    return log.lines[: max(len(log.lines) - late, 0)]


def attempt_of(name: str) -> int:
    """Return the number of torchrun's attempt that a file belongs to, or -1 if its name does not say."""
    return int(match[1]) if (match := tracebacks.ATTEMPT.search(name)) else -1


def indexes_of(log: Log, lines: set[str]) -> list[int]:
    return [index for index, line in enumerate(log.lines) if line in lines]


def numbers_in(match: re.Match[str] | None) -> dict[str, int]:
    """Return a match's numbers by group. A pattern can use a name once, so its later uses are numbered: culprit2."""
    groups = match.groupdict("").items() if match else ()
    return {name.rstrip("23456789"): int(value) for name, value in groups if value.isdecimal() and len(value) < 10}


def logs_of(job: Job) -> list[Log]:
    return [log for host in job.hosts for log in host.snapshot.logs]


def is_the_jobs(line: str) -> bool:
    """Return whether a line is the job's own, and no ruler, frame, probe's request or launcher's teardown."""
    if not WORD.search(line) or tracebacks.OPENING in line or tracebacks.FRAME.match(line):
        return False
    return not any(signs.search(line) for signs in (MACHINERY, CHATTER, ENDED, ECHO))


def last_words(lines: Sequence[str]) -> str | None:
    return next(filter(is_the_jobs, reversed(lines[-_MOST_READ:])), None)


def goes_on(later: Iterable[str]) -> bool:
    """Return whether the lines after some event show that their writer went back to work.

    One more step shows nothing, since in a shared log the other ranks may finish theirs.
    """
    counts: Counter[str] = Counter()
    reached: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for line in list(later)[-_MOST_READ:]:
        if not TROUBLE.search(line) and is_the_jobs(line):
            kind = shape(line)
            if marks := steps(line):
                reached[kind].add(marks)
            else:
                counts[kind] += 1
            if counts[kind] >= _MANY_ALIKE or len(reached[kind]) > 1:
                return True
    return False


def _working_until(end: list[Placed]) -> int:
    """Return the last place from which a file's lines show work, or -1 if there is none."""
    lines = [placed.line for placed in end]
    resting = bisect.bisect(range(len(end)), False, key=lambda index: not goes_on(lines[index:]))
    return end[resting - 1].place if resting else -1


def _last_work(end: list[Placed]) -> int:
    """Return where the last few rising steps begin, or -1 if there are none or a failure follows them.

    A rank that fails writes out the steps in its buffer, which then come after the other ranks' errors.
    """
    runs: dict[tuple[int | None, str], tuple[tuple[float, ...], int]] = {}
    for place, rank, line in reversed(end):
        if tracebacks.OPENING in line or ENDED.search(line) or ECHO.search(line):
            break
        if (marks := tuple(map(float, steps(line)))) and not TROUBLE.search(line):
            kind = rank, shape(line)
            later, length = runs.get(kind, (marks, 1))
            if marks != later:
                length = length + 1 if marks < later else 1
            if length == STEPS_OF_WORK:
                return place
            runs[kind] = marks, length
    return -1


class Files:
    """The logs by file, in each of which the writers' lines can be put in order again."""

    def __init__(self, logs: list[Log]) -> None:
        self.writers: dict[str, list[Log]] = defaultdict(list)
        for log in logs:
            self.writers[log.name].append(log)
        self.end_of = functools.cache(self._end_of)
        self._working_until = functools.cache(lambda name: _working_until(self.end_of(name, with_late=False)))
        self._last_work = functools.cache(lambda name: _last_work(self.end_of(name, with_late=False)))

    def _end_of(self, name: str, with_late: bool = True) -> list[Placed]:
        lines = (
            Placed(place_of(log, index), log.rank, log.lines[index])
            for log in self.writers[name]
            for index in range(len(log.lines if with_late else timely_lines(log)))[-_MOST_READ:]
        )
        return sorted(lines, key=lambda placed: placed.place)[-_MOST_READ:]

    def length(self, name: str) -> int:
        return sum(len(log.lines) for log in self.writers[name])

    def goes_on_after(self, log: Log, index: int) -> bool:
        return place_of(log, index) < self._working_until(log.name)

    def has_outlived(self, log: Log, place: int) -> bool:
        """Return whether a file ends in work that began after a place. Only rising steps outweigh a failure."""
        return place < self._last_work(log.name)
