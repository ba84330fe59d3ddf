"""Progress that the job's owner declares: a heartbeat file, lines of a log, or beat() from Python."""

import abc
import itertools
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence

from hangdoctor.watch.policy.settings import Settings

_MOST_NEW_BYTES = 4 << 20
# The kernel gives a process's start to a hundredth of a second.
_CLOCK_SLACK_S = 0.05


class ProgressSign(abc.ABC):
    what: str
    """The words that complete "... for 5 minutes"."""
    what_if_unseen: str | None = None
    """The words for a sign that was never seen. None for a sign that the job need not give."""

    @abc.abstractmethod
    def count(self) -> int:
        """Return a number that grows with each sign of progress."""

    def step(self) -> int | None:
        """Return the job's own step number, if the sign gives it."""
        return None


class DeclaredProgress:
    """All of a job's signs. It is true once any of them has been seen: until then a wrong path is as likely."""

    def __init__(self, signs: Sequence[ProgressSign]) -> None:
        self._signs = signs
        self._counts = self._first_counts = [0] * len(signs)
        self.step: int | None = None

    def __bool__(self) -> bool:
        return self._counts != self._first_counts

    def forget(self) -> None:
        """Forget the signs seen so far: a job that is started again may take minutes to give its first sign."""
        self._counts = self._first_counts = [sign.count() for sign in self._signs]
        self.step = None

    @property
    def what(self) -> str:
        counts = zip(self._signs, self._counts, self._first_counts, strict=True)
        return next(sign.what for sign, count, first in counts if count != first)

    @property
    def awaited(self) -> str | None:
        """Return the words for the sign that the owner has named, for as long as no sign has been seen."""
        return None if self else next(filter(None, (sign.what_if_unseen for sign in self._signs)), None)

    def new_steps(self) -> int:
        """Return how many steps were declared since the last call."""
        counts, self._counts = self._counts, [sign.count() for sign in self._signs]
        if counts == self._counts:
            return 0
        numbers = (sign.step() for sign in self._signs)
        before, self.step = self.step, next((number for number in numbers if number is not None), None)
        return 1 if before is None or self.step is None else max(1, self.step - before)


class _FileSign(ProgressSign):
    """The file is read on a thread of its own, since its mount may be what hangs."""

    _SILENCE: str
    _NEVER: str
    _moved_at = 0.0
    """When the file last showed progress. A log cannot tell: it has the lines of earlier runs, however new it is."""

    def __init__(self, path: str, period_s: float, job_began: float) -> None:
        self._path, self._count = path, 0
        self._describe(None)
        threading.Thread(target=self._follow, args=(period_s, job_began), daemon=True).start()

    @abc.abstractmethod
    def _has_moved(self) -> bool: ...

    def _describe(self, error: str | None) -> None:
        name = f"{self._path}, which cannot be read ({error})," if error else self._path
        self.what, self.what_if_unseen = f"{name} {self._SILENCE}", f"{name} {self._NEVER}"

    def count(self) -> int:
        return self._count

    def _follow(self, period_s: float, job_began: float) -> None:
        for reading in itertools.count():
            try:
                # What the first reading finds may be left from an earlier run.
                if self._has_moved() and (reading > 0 or self._moved_at > job_began):
                    self._count += 1
                self._describe(None)
            except OSError as error:
                self._describe(error.strerror)
            time.sleep(period_s)


class _Heartbeat(_FileSign):
    _SILENCE, _NEVER = "was not touched", "has never been seen to change"
    _last = (0, 0, 0)

    def _has_moved(self) -> bool:
        # NFS refreshes a file's times when it is opened, and otherwise only once a minute.
        fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            stat = os.fstat(fd)
        finally:
            os.close(fd)
        before, self._last = self._last, (stat.st_ino, stat.st_mtime_ns, stat.st_size)
        self._moved_at = stat.st_mtime_ns / 1e9
        return before != self._last


class _LogLines(_FileSign):
    _SILENCE, _NEVER = "had no new line of progress", "has never been seen to get a line of progress"

    def __init__(self, path: str, progress: str, period_s: float, job_began: float) -> None:
        self._pattern = re.compile(progress)
        self._inode, self._position, self._partial = 0, 0, b""
        self._captured: tuple[str, ...] = ()
        super().__init__(path, period_s, job_began)

    def step(self) -> int | None:
        last_group = self._captured[-1] if self._captured else None
        return int(last_group) if last_group and re.fullmatch("[0-9]{1,18}", last_group) else None

    def _has_moved(self) -> bool:
        with open(os.open(self._path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            stat = os.fstat(file.fileno())
            if stat.st_ino != self._inode or stat.st_size < self._position:
                self._inode, self._position, self._partial = stat.st_ino, 0, b""
            file.seek(max(self._position, stat.st_size - _MOST_NEW_BYTES))
            data = file.read(_MOST_NEW_BYTES)
            self._position = file.tell()
        *lines, partial = re.split(rb"[\r\n]", self._partial + data)
        self._partial, moved = partial[-4096:], False
        for line in lines:
            if match := self._pattern.search(line[:4096].decode(errors="replace")):
                # With a group, a line that repeats the same step is not progress.
                moved |= not match.groups() or match.groups() != self._captured
                self._captured = match.groups()
        return moved


def signs(settings: Settings, job_began: float | None) -> Iterator[ProgressSign]:
    """Yield the files' signs. `job_began` is the time of day, where it is known."""
    began = job_began + _CLOCK_SLACK_S if job_began else float("inf")
    if settings.heartbeat:
        yield _Heartbeat(settings.heartbeat, settings.tick_s, began)
    if settings.log and settings.progress:
        yield _LogLines(settings.log, settings.progress, settings.tick_s, began)
