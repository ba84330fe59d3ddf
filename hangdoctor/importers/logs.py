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
from hangdoctor.knowledge.rules import Rules, pattern
from hangdoctor.model import Log

_ALWAYS_KEPT = r"WorkNCCL|ast enqueued|^Exception in thread|^Process [\w:-]{1,60}:$"
_KERNELS = "|".join(map(re.escape, KERNEL_SIGNS))
_EXCEPTIONS = "Error|Exception|Exit|Interrupt"
_TAIL_LINES = 200
_LAST_KINDS = 200
# Of a file, shared among its writers; and the least that each of many writers gets.
_MOST_TELLING_LINES, _LEAST_TELLING_LINES = 20000, 1000
_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_BEFORE_A_FAILURE, _AFTER_A_FAILURE = 40, 20
_MOST_FAILURES_ALIKE, _MOST_FAILURES = 64, 1000


class Written(NamedTuple):
    """One writer's lines, and where each stands in the file."""

    lines: list[str]
    places: list[int]


class Known(NamedTuple):
    telling: set[str]
    failures: set[str]
    has_signs: bool
    """Some line is telling, or is an Xid."""


def _telling_patterns(rules: Rules) -> list[str]:
    return [_ALWAYS_KEPT, log_signs.ENDED.alternatives, *(row.pattern for row in rules.log if not row.last)]


def _failure_patterns() -> list[str]:
    return [re.escape(tracebacks.OPENING), *(row.pattern for row in libraries.rows(lambda each: each.death))]


def wanted_patterns(rules: Rules) -> list[str]:
    """Of every line that is kept wherever it stands."""
    return [*_telling_patterns(rules), *_failure_patterns(), _KERNELS, _EXCEPTIONS]


def known_lines(lines: list[str], rules: Rules) -> Known:
    search = LineSearch(lines)
    telling = {line for each in _telling_patterns(rules) for line in search.matching(each)}
    telling.update(*(search.matching(each.alternatives)[:1] for each in (log_signs.AMD, log_signs.FOLDED)))
    telling.update(filter(kernel_in, search.candidates(_KERNELS)))
    telling.update(line for row in rules.log if row.last for line in lines[-1:] if pattern(row.pattern).search(line))
    failures = set(filter(tracebacks.EXCEPTION.match, search.candidates(_EXCEPTIONS)))
    failures.update(*map(search.candidates, _failure_patterns()))
    return Known(telling, failures, bool(telling) or search.may_hold("Xid|NVRM"))


def _around_failures(lines: list[str], failures: set[str]) -> set[int]:
    """The last of each kind, since a job has lived through the earlier ones."""
    kept: set[int] = set()
    counts: Counter[str] = Counter()
    for at in reversed([at for at, line in enumerate(lines) if line in failures][-20 * _MOST_FAILURES :]):
        counts[kind := shape(lines[at])] += 1
        if counts[kind] <= _MOST_FAILURES_ALIKE and len(counts) <= _MOST_FAILURES:
            kept.update(range(max(at - _BEFORE_A_FAILURE, 0), min(at + _AFTER_A_FAILURE + 1, len(lines))))
    return kept


def _last_of_each_kind(lines: list[str]) -> list[int]:
    """Return where the last kinds of line last stand, so that a flood of probes hides no work that came before it."""
    # Lines that differ only in their digits are of one kind, which is much quicker to see than a line's shape.
    last_places = {line.encode(errors="replace").translate(_TO_ZEROS): at for at, line in enumerate(lines)}
    kinds: dict[str, int] = {}
    for at in sorted(last_places.values(), reverse=True):
        kinds.setdefault(shape(lines[at]), at)
        if len(kinds) == _LAST_KINDS:
            break
    return list(kinds.values())


def kept_log(name: str, rank: int | None, written: Written, known: Known, writers: int) -> Log:
    """Return what is kept of the lines of one of a file's `writers`."""
    lines, kept = written.lines, set(range(len(written.lines))[-_TAIL_LINES:])
    if len(lines) > _TAIL_LINES:
        last_places = {line: at for at, line in enumerate(lines) if line in known.telling}
        share = max(_MOST_TELLING_LINES // writers, _LEAST_TELLING_LINES)
        kept.update(list(last_places.values())[:share], _around_failures(lines, known.failures))
        kept.update(_last_of_each_kind(lines) if known.has_signs else ())
    order = sorted(kept)
    return Log(
        name,
        tuple(lines[at] for at in order),
        rank=rank,
        trimmed=len(order) < len(lines),
        places=tuple(written.places[at] for at in order),
    )


def with_global_ranks(logs: list[Log]) -> list[Log]:
    """torchrun names a worker's folder after its local rank. A line of it that torch has marked has the true one."""
    folders = [tracebacks.WORKERS_FOLDER.match(log.name) for log in logs]
    marked: dict[str, set[int]] = defaultdict(set)
    for log, folder in zip(logs, folders, strict=True):
        if folder and log.rank is not None and log.rank != int(folder[1]):
            marked[folder[0]].add(log.rank)
    return [
        replace(log, rank=min(ranks)) if folder and len(ranks := marked[folder[0]]) == 1 else log
        for log, folder in zip(logs, folders, strict=True)
    ]
