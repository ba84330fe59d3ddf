"""Which log lines hangdoctor knows, and which of their characters the analysis reads."""

import bisect
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from hangdoctor.analysis.findings.logs import last_word, progress_lines
from hangdoctor.analysis.parties import family
from hangdoctor.formats.collectives import nccl_log
from hangdoctor.formats.gpu.gpu_kernels import KERNEL_SIGNS, kernel_in
from hangdoctor.formats.logs import log_shapes, tracebacks
from hangdoctor.formats.logs.kernel import is_continuation, marked_fatal, parse_xid
from hangdoctor.knowledge import libraries, log_signs
from hangdoctor.knowledge.line_search import LineSearch
from hangdoctor.knowledge.names import WAITING_WORDS
from hangdoctor.knowledge.rows import Rules, pattern
from hangdoctor.postable.cutting import Matches, Span, groups_of, needed_by
from hangdoctor.report.advice.missing import OF_TORCH

Reading = Callable[[str], object]

# In a live job's log, a launcher's prefix and the indentation are still there.
_PREFIX = r"^(?:\s*(?:\[[\w, ]{1,24}\]:?|\d{1,5}:|\([^()]{1,100}\)))*\s*"
FRAME = re.compile(rf"{_PREFIX}({tracebacks.FRAME.pattern})")
_EXCEPTION = re.compile(rf"{_PREFIX}{tracebacks.EXCEPTION.pattern.removeprefix('^')}")
_PROGRESS_BAR = re.compile(
    r"(\d{1,3}%\|)[^|]{0,200}(\| *\d{1,12}/\d{1,12} \[[\d:<?]{1,24}, *[\d.?]{1,9} ?\w{1,8}/\w{1,8})"
)
_OF_TRACEBACKS = (
    *map(re.escape, (tracebacks.OPENING, *tracebacks.CHAINED, *tracebacks.HARMLESS)),
    family.OF_A_PROCESS,
    family.EXCEPTION.pattern,
    _EXCEPTION.pattern,
)
_MAY_SPAN_LINES = re.compile(r"\\[sn]|\[\^")
_MOST_STEP_DIGITS = 9


class Known(IntEnum):
    """How well hangdoctor knows a line. Each level keeps what those below it keep."""

    NOT = 0
    """The line keeps at most a word such as `retry`, which says whether its writer works."""
    AS_PROGRESS = 1
    """It keeps its figures."""
    BY_FORM = 2
    """It is a traceback's, a launcher's or a library's, and keeps the words that hangdoctor knows."""
    BY_A_ROW = 3
    """It makes a finding, and keeps the addresses in it."""


@dataclass
class Needs:
    """What one line must keep."""

    spans: list[Span] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    """Each reading must give the same result once the line is cut."""
    known: Known = Known.NOT


def telling_patterns(rules: Rules) -> list[str]:
    """Return the patterns that make a line a known one."""
    signs = (log_signs.ENDED, log_signs.ECHO, log_signs.CHATTER, log_signs.FOLDED, log_signs.KEPT)
    return [
        *(row.pattern for row in rules.log),
        *(row.pattern for row in libraries.rows(lambda library: library.death)),
        *libraries.texts(lambda library: library.logs.worker_errors),
        *(sign.alternatives for sign in signs),
        log_signs.MACHINERY.pattern,
        log_signs.MAY_RESTART.pattern,
        last_word.TABLE_HEADING.pattern,
        *_OF_TRACEBACKS,
    ]


def _hints() -> list[re.Pattern[str]]:
    """Return the patterns that the analysis tries on any line, known or not."""
    subjects = (re.compile(signs.alternatives, re.I) for signs in (log_signs.OF_RANKS, log_signs.OF_GPUS))
    return [progress_lines.TROUBLE, WAITING_WORDS, OF_TORCH, pattern(log_signs.AMD.alternatives), *subjects]


def _xid_in(line: str) -> object:
    xid = parse_xid(line)
    return xid and (xid.code, xid.bus_id, xid.pid, xid.switch, marked_fatal(xid), is_continuation(xid))


class KnownLines:
    def __init__(self, logs: Sequence[Sequence[str]], rules: Rules, faults: Iterable[str]) -> None:
        """`faults` are the driver's words for GPUs that it cannot reach, which are looked for in the logs too."""
        self.search = LineSearch(line for lines in logs for line in lines)
        self.needs: dict[str, Needs] = defaultdict(Needs)
        self._matches = Matches()
        self._needed_by = functools.cache(needed_by)
        of_rows = {row.pattern for row in rules.log}
        for text in (*telling_patterns(rules), *map(re.escape, faults)):
            if self.search.may_hold(text):
                known = Known.BY_A_ROW if text in of_rows else Known.BY_FORM
                self._note_matches(pattern(text), self.search.candidates(text), known)
                self._note_long_matches(text, logs)
        for hint in _hints():
            self._note_matches(hint, self.search.lines, Known.NOT)
        for line in self.search.lines:
            self._note_formats(line)
            self._note_progress(line)
        # Below a traceback's frame, an exception may have any name.
        for above, line in itertools.chain.from_iterable(map(itertools.pairwise, logs)):
            if tracebacks.FRAME.match(above) and (name := tracebacks.ANY_EXCEPTION.match(line)):
                self._note(line, [name.span()])

    def _note(self, line: str, spans: Iterable[Span], known: Known = Known.BY_FORM) -> None:
        needs = self.needs[line]
        needs.spans.extend(spans)
        needs.known = max(needs.known, known)

    def _note_matches(self, compiled: re.Pattern[str], lines: Iterable[str], known: Known) -> None:
        for line in filter(compiled.search, lines):
            matches = compiled.finditer(line) if compiled.groupindex else itertools.islice(compiled.finditer(line), 1)
            self._note(line, (span for found in matches for span in self._matches.wording(found)), known)
            self.needs[line].readings.append(lambda text: groups_of(compiled.search(text)))

    def _note_long_matches(self, text: str, logs: Sequence[Sequence[str]]) -> None:
        """Note the matches that take more than one line, or that look ahead to another."""
        if not _MAY_SPAN_LINES.search(text) or text in _OF_TRACEBACKS:
            return
        compiled = pattern(text if re.match(r"\(\?[a-zA-Z]+\)", text) else f"(?m){text}")
        for lines in (self.search.lines, *logs):
            starts = [0, *itertools.accumulate(len(line) + 1 for line in lines)]
            for found in compiled.finditer("\n".join(lines)):
                if "\n" not in found[0] and pattern(text).search(lines[bisect.bisect(starts, found.start()) - 1]):
                    continue
                for start, end in self._matches.wording(found):
                    at = bisect.bisect(starts, start) - 1
                    self._note(lines[at], [(start - starts[at], min(end - starts[at], len(lines[at])))])

    def _note_reading(self, line: str, reading: Reading, known: Known = Known.BY_FORM) -> None:
        self._note(line, self._needed_by(reading, line), known)
        self.needs[line].readings.append(reading)

    def _note_formats(self, line: str) -> None:
        if frame := FRAME.match(line):
            self._note(line, [frame.span(1)])
        elif last_word.is_of_a_stack(line):
            self._note_reading(line, last_word.is_of_a_stack, Known.NOT)
        if nccl_log.is_read(line):
            self._note(line, (found.span() for part in nccl_log.PATTERNS if (found := part.search(line))))
        if parse_xid(line):
            self._note_reading(line, _xid_in)
        if any(sign in line for sign in KERNEL_SIGNS) and kernel_in(line):
            self._note_reading(line, kernel_in)

    def _note_progress(self, line: str) -> None:
        for step in log_shapes.STEP.finditer(line):
            if len(step[1].partition(".")[0]) <= _MOST_STEP_DIGITS:
                self._note(line, [step.span()], Known.AS_PROGRESS)
        if "%|" in line and (bar := _PROGRESS_BAR.search(line)):
            self._note(line, [bar.span(1), bar.span(2)], Known.AS_PROGRESS)
