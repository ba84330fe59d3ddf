"""Keeps what matters of a pasted log: each writer's end, the lines that are known, and what surrounds a failure."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.formats.gpu.gpu_kernels import KERNEL_SIGNS, kernel_in
from hangdoctor.formats.logs import tracebacks
from hangdoctor.formats.logs.log_shapes import shape
from hangdoctor.knowledge import libraries, log_signs
from hangdoctor.knowledge.line_search import LineSearch
from hangdoctor.knowledge.rows import Rules, pattern
from hangdoctor.model import Log

_ALWAYS_KEPT = r"WorkNCCL|ast enqueued|^Exception in thread|^Process [\w:-]{1,60}:$"
_KERNELS = "|".join(map(re.escape, KERNEL_SIGNS))
_EXCEPTIONS = "Error|Exception|Exit|Interrupt"
_TAIL_LINES = 200
_LAST_KINDS = 200
# How many known lines a file's writers share, and the least that each of many writers gets.
_MOST_TELLING_LINES, _LEAST_TELLING_LINES = 20000, 1000
_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_BEFORE_A_FAILURE, _AFTER_A_FAILURE = 40, 20
_MOST_FAILURES_ALIKE, _MOST_FAILURES = 64, 1000


class Written(NamedTuple):
    """One writer's lines, and the place of each in the file."""

    lines: list[str]
    places: list[int]


class Known(NamedTuple):
    telling: set[str]
    """The lines that a rule knows, and others that the analysis reads."""
    failures: set[str]
    has_signs: bool
    """Some line is telling, or is an Xid."""


def _telling_patterns(rules: Rules) -> list[str]:
    return [_ALWAYS_KEPT, log_signs.ENDED.alternatives, *(row.pattern for row in rules.log if not row.last)]


def _failure_patterns() -> list[str]:
    return [re.escape(tracebacks.OPENING), *(row.pattern for row in libraries.rows(lambda library: library.death))]


def wanted_patterns(rules: Rules) -> list[str]:
    """Return the patterns of the lines that are kept wherever they are."""
    return [*_telling_patterns(rules), *_failure_patterns(), _KERNELS, _EXCEPTIONS]


def known_lines(lines: list[str], rules: Rules) -> Known:
    search = LineSearch(lines)
    telling = {line for wanted in _telling_patterns(rules) for line in search.matching(wanted)}
    telling.update(*(search.matching(signs.alternatives)[:1] for signs in (log_signs.AMD, log_signs.FOLDED)))
    telling.update(filter(kernel_in, search.candidates(_KERNELS)))
    if any(pattern(row.pattern).search(lines[-1]) for row in rules.log if row.last):
        telling.add(lines[-1])
    failures = set(filter(tracebacks.EXCEPTION.match, search.candidates(_EXCEPTIONS)))
    failures.update(*map(search.candidates, _failure_patterns()))
    return Known(telling, failures, bool(telling) or search.may_hold("Xid|NVRM"))


def _around_failures(lines: list[str], failures: set[str]) -> set[int]:
    """Return the indices around the last failures of each kind, since a job has lived through the earlier ones."""
    kept: set[int] = set()
    counts: Counter[str] = Counter()
    indices = [index for index, line in enumerate(lines) if line in failures]
    for index in reversed(indices[-20 * _MOST_FAILURES :]):
        kind = shape(lines[index])
        counts[kind] += 1
        if counts[kind] <= _MOST_FAILURES_ALIKE and len(counts) <= _MOST_FAILURES:
            kept.update(range(max(index - _BEFORE_A_FAILURE, 0), min(index + _AFTER_A_FAILURE + 1, len(lines))))
    return kept


def _last_of_each_kind(lines: list[str]) -> list[int]:
    """Return the index of the last line of each recent kind, so that a flood of probes hides no work before it."""
    # Lines that differ only in their digits are of one kind, which is much quicker to see than a line's shape.
    last = {line.encode(errors="replace").translate(_TO_ZEROS): index for index, line in enumerate(lines)}
    kinds: dict[str, int] = {}
    for index in sorted(last.values(), reverse=True):
        kinds.setdefault(shape(lines[index]), index)
        if len(kinds) == _LAST_KINDS:
            break
    return list(kinds.values())


def kept_log(name: str, rank: int | None, written: Written, known: Known, writers: int) -> Log:
    """Return what is kept of the lines of one of a file's `writers`."""
    lines = written.lines
    kept = set(range(len(lines))[-_TAIL_LINES:])
    if len(lines) > _TAIL_LINES:
        last = {line: index for index, line in enumerate(lines) if line in known.telling}
        share = max(_MOST_TELLING_LINES // writers, _LEAST_TELLING_LINES)
        kept.update(list(last.values())[:share], _around_failures(lines, known.failures))
        if known.has_signs:
            kept.update(_last_of_each_kind(lines))
    order = sorted(kept)
    places = tuple(written.places[index] for index in order)
    return Log(name, tuple(lines[index] for index in order), rank=rank, trimmed=len(order) < len(lines), places=places)


def with_global_ranks(logs: list[Log]) -> list[Log]:
    """Return the logs with their true ranks, where torch has marked a line. torchrun's folders have local ranks."""
    folders = [tracebacks.WORKERS_FOLDER.match(log.name) for log in logs]
    marked: dict[str, set[int]] = defaultdict(set)
    for log, folder in zip(logs, folders, strict=True):
        if folder and log.rank is not None and log.rank != int(folder[1]):
            marked[folder[0]].add(log.rank)
    return [
        replace(log, rank=min(marked[folder[0]])) if folder and len(marked[folder[0]]) == 1 else log
        for log, folder in zip(logs, folders, strict=True)
    ]
