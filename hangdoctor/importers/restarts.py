"""Where a log shows that the job was started again, and what a launcher wrote out only as it exited."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hangdoctor.formats.logs.log_shapes import shape, steps
from hangdoctor.formats.paste.pasted_lines import Origin
from hangdoctor.knowledge.line_search import LineSearch
from hangdoctor.knowledge.log_signs import ENDED, LAUNCHER_EXITS, MAY_RESTART, STARTED
from hangdoctor.knowledge.thresholds import STEPS_OF_WORK

Lines = Sequence[tuple[Origin, str]]
_Series = tuple[int | None, str]
"""The progress lines of one rank that have one shape."""

_RULER = re.compile(r"={6,}")
_WORDS = re.compile(r"[^\W\d_]{2}")
_OPENING_LINES = 30
_MOST_READ = 2000


class Cut(NamedTuple):
    """A place at which another run may begin."""

    place: int
    shows_a_start: bool
    """False below a launcher's summary, where nothing shows what the next lines are of."""


def _progress(lines: Lines, places: Sequence[int]) -> Iterator[tuple[int, _Series, tuple[float, ...]]]:
    for place in places:
        origin, line = lines[place]
        if marks := steps(line):
            yield place, (origin.rank, shape(line)), tuple(map(float, marks))


def _both_ends(places: range) -> list[int]:
    return sorted({*places[:_MOST_READ], *places[-_MOST_READ:]})


def shows_work(lines: Lines, places: range) -> bool:
    """Return whether some rank logs several different steps at these places."""
    reached: dict[_Series, set[tuple[float, ...]]] = defaultdict(set)
    for _, series, marks in _progress(lines, _both_ends(places)):
        reached[series].add(marks)
    return any(len(marks) >= STEPS_OF_WORK for marks in reached.values())


def _steps_that_go_back(lines: Lines, later: range) -> Iterator[int]:
    """Yield the place of each rank's first step in `later` that is below its last step before."""
    last = {series: marks for _, series, marks in _progress(lines, range(later.start)[-_MOST_READ:])}
    seen: set[_Series] = set()
    for place, series, marks in _progress(lines, later[:_MOST_READ]):
        before = last.get(series) or last.get((None, series[1]))
        if series not in seen and before and marks < before:
            yield place
        seen.add(series)


def _repeats_of_the_opening(lines: Lines, later: range, first_end: int) -> Iterator[int]:
    """Yield the places in `later` at which a rank writes one of the log's first lines again."""
    first = itertools.islice(lines, min(first_end, _OPENING_LINES))
    opening = {(origin.rank, line) for origin, line in first if _WORDS.search(line) and not steps(line)}
    return (place for place in later[:_MOST_READ] if (lines[place][0].rank, lines[place][1]) in opening)


def _summary_end(lines: Lines, later: range) -> int:
    """Return the place below the ruler that closes a launcher's summary, or else the start of `later`."""
    rulers = (place + 1 for place in later[:200] if _RULER.fullmatch(lines[place][1]))
    return next(rulers, later.start)


def _cut_after(lines: Lines, end: int, next_end: int, first_failure: int) -> Cut | None:
    """Return where another run may begin between two lines that each say that the job ended."""
    has_exited = bool(LAUNCHER_EXITS.search(lines[end][1]))
    later = range(end + 1, next_end)
    if (start := next((place for place in later[:_MOST_READ] if STARTED.search(lines[place][1])), None)) is not None:
        return Cut(start, shows_a_start=True)
    later = range(_summary_end(lines, later), next_end) if has_exited else later
    if shows_work(lines, later):
        signs = {*_steps_that_go_back(lines, later), *_repeats_of_the_opening(lines, later, first_failure)}
        # A rank that is still dying writes out its buffer, and without a prefix that looks like another's start.
        are_all_dead = has_exited or MAY_RESTART.search(lines[end][1])
        if places := [place for place in signs if are_all_dead or lines[place][0].rank is not None]:
            return Cut(min(places), shows_a_start=True)
    return Cut(later.start, shows_a_start=False) if has_exited and later.start > end + 1 else None


def find_cuts(lines: Lines, search: LineSearch) -> list[Cut]:
    """Return the places at which another run may begin. The logs of two hosts of one run, joined, have them too."""
    endings = set(search.matching(ENDED.alternatives))
    ends = [place for place, (_, line) in enumerate(lines) if line in endings]
    if not ends:
        return []
    openings = (place for place in range(ends[0])[:_OPENING_LINES] if "Traceback" in lines[place][1])
    first_failure = next(openings, ends[0])
    cuts = (
        _cut_after(lines, end, next_end, first_failure) for end, next_end in itertools.pairwise((*ends, len(lines)))
    )
    return list(filter(None, cuts))


def first_exit(lines: Lines, start: int) -> int | None:
    """Return the first place from `start` on at which a launcher exits."""
    return next((place for place in range(start, len(lines)) if LAUNCHER_EXITS.search(lines[place][1])), None)


def late_from(lines: Lines, run_start: int) -> int | None:
    """Return the place of the launcher's exit in the last run, if the steps below it were only written late.

    With --tee, torchrun (2.13) copies the ranks' lines to its own standard output, each behind its rank. In a file or
    a pipe that is buffered, so the last of them appear below the summary, which goes to standard error.
    """
    if (exit_place := first_exit(lines, run_start)) is None:
        return None
    ranks = {rank for _, (rank, _), _ in _progress(lines, _both_ends(range(exit_place, len(lines))))}
    return exit_place if ranks and None not in ranks else None
