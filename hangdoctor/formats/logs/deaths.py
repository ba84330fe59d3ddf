"""The lines in which launchers, schedulers and the kernel say how a process ended."""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hangdoctor.phrases import signal_name

# The signals that end jobs, by Linux's numbers, in the words of strsignal().
_USUAL = {
    1: "Hangup",
    2: "Interrupt",
    4: "Illegal instruction",
    6: "Aborted",
    7: "Bus error",
    8: "Floating point exception",
    9: "Killed",
    11: "Segmentation fault",
    13: "Broken pipe",
    15: "Terminated",
}
_BY_WORDS = {written: number for number, words in _USUAL.items() for written in (words, signal_name(number))}
# A shell reports a signal as this status plus the signal's number.
_SHELLS_SIGNALS = 128


class Death(NamedTuple):
    """How a process ended. Each field but the first is a group that a pattern may have."""

    at: int
    """The index of the last line that the pattern matched."""
    rank: int | None = None
    tasks: str | None = None
    """A scheduler's tasks, as a list of ranges."""
    local_rank: int | None = None
    pid: int | None = None
    host: str | None = None
    status: int | None = None
    signal: str | None = None
    error: str | None = None


def _number(text: str | None) -> int | None:
    return int(text) if text and len(text) < 12 and text.lstrip("-").isdecimal() else None


def _death(line: int, groups: dict[str, str | None]) -> Death:
    status, written = _number(groups.get("status")), (groups.get("signal") or "").strip()
    number = _number(written) or (-status if status and status < 0 else _BY_WORDS.get(written))
    if status and status - _SHELLS_SIGNALS in _USUAL:
        number = status - _SHELLS_SIGNALS
    signal = signal_name(number) if number else None
    rank, local_rank, pid = (_number(groups.get(name)) for name in ("rank", "local_rank", "pid"))
    tasks, host, error = groups.get("tasks"), groups.get("host"), groups.get("error")
    return Death(line, rank, tasks, local_rank, pid, host, None if signal else status, signal, error)


def parse_deaths(lines: Sequence[str], patterns: Iterable[re.Pattern[str]]) -> Iterator[tuple[int, Death]]:
    """Yield each death after the number of the pattern that found it. A pattern may span lines."""
    text, starts = "\n".join(lines), list(itertools.accumulate(len(line) + 1 for line in lines))
    for number, pattern in enumerate(patterns):
        for match in pattern.finditer(text):
            yield number, _death(bisect.bisect_right(starts, match.end() - 1), match.groupdict())
