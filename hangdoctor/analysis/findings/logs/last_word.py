"""Whether a stall is the last word of pasted text.

There is no end to the ways in which a job goes on, so only what follows from a stall is listed. Any other text after a
stall leaves open whether the job still waits.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import Finding
from hangdoctor.analysis.findings.logs.progress_lines import Files, attempt_of, logs_of, place_of
from hangdoctor.analysis.job import Job
from hangdoctor.formats.logs import tracebacks
from hangdoctor.formats.logs.kernel import marked_fatal, parse_xid
from hangdoctor.formats.stacks.stack_lines import FrameLine, OtherLine, ThreadLine, classify
from hangdoctor.knowledge import libraries
from hangdoctor.knowledge.log_signs import CHATTER, ECHO, ENDED, MAY_RESTART
from hangdoctor.model import Cause

HasStall = Callable[[list[str]], bool]
"""Says whether some lines hold a certain stall."""

RULE = re.compile(r"[-=*_~^+\s\u2500-\u257f]*")
TABLE_HEADING = re.compile(r"\| *(?:NVIDIA|AMD)-SMI ")
TABLE_ROW = re.compile(r"[|+].{40}")


class _Ending(NamedTuple):
    """A file, cut at the last line that does not follow from a stall."""

    before: list[str]
    lines: list[str]
    """The line at the cut, if there is one, and all after it."""
    other_text: str | None
    """The line at the cut."""


def is_of_a_stack(line: str) -> bool:
    parsed = classify(line)
    if isinstance(parsed, OtherLine):
        return parsed.kind not in ("library", "rank")
    return isinstance(parsed, FrameLine | ThreadLine) or bool(tracebacks.FRAME.match(line))


def _is_a_sign(line: str) -> bool:
    return any(signs.search(line) for signs in (CHATTER, ECHO, ENDED))


@functools.lru_cache(maxsize=8192)
def _is_aftermath(line: str) -> bool:
    """Return whether a line is a stack's, a fault's or a teardown's, or is written whether or not the job works."""
    if xid := parse_xid(line):
        return marked_fatal(xid) is not False
    if RULE.fullmatch(line) or is_of_a_stack(line):
        return True
    return _is_a_sign(line)


def _in_gpu_tables(lines: list[str]) -> set[int]:
    """Return the indexes of GPU tables' rows. A job's own table, as of its metrics, is other text."""
    rows: set[int] = set()
    for index, line in enumerate(lines):
        if TABLE_HEADING.match(line) or (index - 1 in rows and TABLE_ROW.match(line)):
            rows.add(index)
    return rows


class LastWords:
    """How each pasted file ends."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._writers = Files(logs_of(job)).writers
        self._forms = {source.name: set(source.read) for source in job.capture.inputs}
        self._last_attempt = max(map(attempt_of, (*self._forms, *self._writers)), default=-1)
        self._endings = functools.cache(self._endings_for)

    def weighed(self, finding: Finding, has_stall: HasStall, may_pass: bool = False) -> Finding:
        """Return the finding, which is `outlived` and no longer `stalled` unless its stall is the last word.

        `may_pass` says that the stall does not end the job. An unknown exception after it may then be a later failure.
        """
        if self._job.watched or not finding.stalled:
            return finding
        if (objection := self.objection(finding.cause, has_stall, may_pass and finding.cause != "gpu_fault")) is None:
            return finding
        doubted = fact("finding.not_last", stall=finding.fact, objection=objection)
        # The collective that the stall's line put on record may no longer be pending.
        is_on_record = finding.waits_in == "collective" and bool(self._job.recorded_groups)
        return finding.as_outlived(doubted, settles=is_on_record and not self._job.entries)

    def objection(self, cause: Cause, has_stall: HasStall, may_pass: bool = False) -> Fact | None:
        """Return what shows that a stall may not be the last word, or None if the stall is."""
        endings = self._endings(cause, may_pass)
        stalled = [name for name, ending in endings.items() if has_stall(ending.lines)]
        for name, ending in endings.items():
            if name not in stalled and has_stall(ending.before):
                return fact("objection.log_goes_on", line=ending.other_text)
        if not stalled:
            return fact("objection.unplaced")
        if all(self._is_superseded(name) for name in stalled):
            return fact("objection.later_attempt", attempt=self._last_attempt)
        return self._other_log(endings, stalled)

    def _other_log(self, endings: dict[str, _Ending], stalled: list[str]) -> Fact | None:
        """Return an objection for a log that ends in other text, unless the job is seen to be over.

        The lines of two files cannot be put in order, so that text may be later than the stall.
        """
        current = {name: ending for name, ending in endings.items() if not self._is_superseded(name)}
        if any(self._ends_the_job(name, ending) for name, ending in current.items()):
            return None
        for name, ending in current.items():
            forms = self._forms.get(name, set())
            is_the_jobs = "log" in forms and "dmesg" not in forms
            ends_in_other_text = ending.other_text is not None and name not in stalled
            if is_the_jobs and ends_in_other_text and self._trouble.isdisjoint(ending.lines):
                return fact("objection.other_log", name=name, line=ending.other_text)
        return None

    def _is_superseded(self, name: str) -> bool:
        return 0 <= attempt_of(name) < self._last_attempt

    def _ends_the_job(self, name: str, ending: _Ending) -> bool:
        """Return whether a file ends in a teardown, or in the exception of a worker that was not started again."""
        if tracebacks.WORKERS_FOLDER.match(name) and tracebacks.parse_tracebacks(ending.lines):
            return True
        last = next(filter(ENDED.search, reversed(ending.lines)), None)
        return last is not None and not MAY_RESTART.search(last)

    @functools.cached_property
    def _trouble(self) -> set[str]:
        """The lines in which a row finds trouble, or the end of a process."""
        # The lines of a start show trouble only in some places of the log.
        patterns = [row.pattern for row in self._job.rules.log if row.stalled or not (row.passing or row.last)]
        patterns += [row.pattern for row in libraries.rows(lambda library: library.death)]
        return {line for pattern in patterns for line in self._job.log_search.matching(pattern)}

    def _endings_for(self, cause: Cause, may_pass: bool) -> dict[str, _Ending]:
        """Return each file's ending. A line that begins a wait with the stall's cause, as for a lock, is a new try."""
        tries = (row for row in self._job.rules.log if row.last and not row.passing and row.cause == cause != "unknown")
        known = self._trouble | {line for row in tries for line in self._job.log_search.matching(row.pattern)}
        return {name: self._ending(name, known, may_pass) for name in self._writers}

    def _ending(self, name: str, known: set[str], may_pass: bool) -> _Ending:
        logs = self._writers[name]
        placed = sorted((place_of(log, index), line) for log in logs for index, line in enumerate(log.lines))
        lines = [line for _, line in placed]
        raised = {text for log in logs for chain in tracebacks.parse_tracebacks(log.lines) for text in chain.texts}
        table_rows = _in_gpu_tables(lines)
        for index in reversed(range(len(lines))):
            line = lines[index]
            is_known = line in known or index in table_rows
            follows = (not may_pass or _is_a_sign(line)) if line in raised else _is_aftermath(line)
            if not (is_known or follows):
                return _Ending(lines[:index], lines[index:], line)
        return _Ending([], lines, None)
