"""Every failure in a job's logs, each with whether it only echoes another."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from hangdoctor.analysis.findings.logs.progress_lines import (
    Files,
    attempt_of,
    goes_on,
    indexes_of,
    logs_of,
    place_of,
    timely_lines,
)
from hangdoctor.analysis.job import Job
from hangdoctor.formats.logs.deaths import Death, parse_deaths
from hangdoctor.formats.logs.tracebacks import Raised, parse_tracebacks
from hangdoctor.knowledge import libraries
from hangdoctor.knowledge.libraries import DeathRow
from hangdoctor.knowledge.log_signs import ECHO, ENDED
from hangdoctor.knowledge.rows import pattern
from hangdoctor.model import Frame, Log

Kind = Literal["out_of_memory", "killed", "exception", "signal", "status", "timeout", "stopped"]
"""The likeliest to be a first failure come first."""
_ASKED_TO_STOP = ("SIGTERM", "SIGINT", "SIGHUP", "SIGPIPE")
# torchrun's table has a few lines between a rank and its traceback.
_MOST_TABLE_LINES = 4
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap")


class Failure(NamedTuple):
    kind: Kind
    log: Log
    place: int
    rank: int | None = None
    text: str = ""
    """The exception, or the signal's name."""
    frames: tuple[Frame, ...] = ()
    death: Death | None = None
    is_echo: bool = False

    @property
    def attempt(self) -> int:
        return max(attempt_of(self.log.name), 0)


class _Source(NamedTuple):
    """One writer's log, with the deaths that it reports."""

    log: Log
    rank: int | None
    deaths: list[tuple[DeathRow, Death]]


class _Logs:
    def __init__(self, job: Job) -> None:
        logs = [log for log in logs_of(job) if log.places]
        self.files, search = Files(logs), job.log_search
        waits = [row for row in job.rules.log if row.waits_in == "collective"]
        self.echoes = {line for row in waits for line in search.matching(row.pattern)}
        self.timeouts = {line for row in waits if row.fatal for line in search.matching(row.pattern)}
        rows = [row for row in libraries.rows(lambda library: library.death) if search.may_hold(row.pattern)]
        patterns = [pattern(row.pattern) for row in rows]
        self.sources: list[_Source] = []
        self.has_launchers = False
        for log in logs:
            deaths = [(rows[number], death) for number, death in parse_deaths(log.lines, patterns)]
            # Under `srun --label` a launcher's lines, and its ranks' unmarked lines, bear a node's number and no rank.
            is_a_launchers = any(row.starts_ranks for row, _ in deaths)
            self.sources.append(_Source(log, None if is_a_launchers else log.rank, deaths))
            self.has_launchers |= is_a_launchers

    def goes_on_after(self, log: Log, index: int) -> bool:
        return goes_on(timely_lines(log)[index + 1 :]) or self.files.goes_on_after(log, index)


def _first_in_each_file(places: Iterable[tuple[Log, int]]) -> dict[str, float]:
    first: dict[str, float] = defaultdict(lambda: math.inf)
    for log, place in places:
        first[log.name] = min(first[log.name], place)
    return first


def _of_exception(logs: _Logs, log: Log, raised: Raised, rank: int | None) -> Failure:
    own = [index for index, text in enumerate(raised.texts) if text not in logs.echoes and not ECHO.search(text)]
    # What is raised while an echo is handled is an echo too, and before Ctrl-C anything may have been handled.
    is_echo = 0 not in own or raised.texts[-1].startswith("KeyboardInterrupt")
    shown = -1 if is_echo else own[-1]
    text, frames = raised.texts[shown], raised.frames[shown]
    return Failure("exception", log, place_of(log, raised.at), rank, text, frames, is_echo=is_echo)


def _exceptions(logs: _Logs, source: _Source) -> Iterator[Failure]:
    log, writer, deaths = source
    table = {death.at: death.rank for _, death in deaths if None not in (death.rank, death.local_rank)}
    # A job that has worked on since one exception has done so since all before it.
    tracebacks = parse_tracebacks(log.lines)
    survived = bisect.bisect(tracebacks, False, key=lambda raised: not logs.goes_on_after(log, raised.end))
    last_echo = max(indexes_of(log, logs.echoes), default=0)
    for raised in tracebacks[survived:]:
        is_caught = any(frame.function not in _OUTERMOST for frame in raised.frames[-1][:1])
        if is_caught and last_echo > raised.end and writer is not None:
            # The exception was caught on its way out, and its rank came to another collective.
            continue
        opening = raised.at - len(raised.frames[0])
        listed = (table[index] for index in range(opening - _MOST_TABLE_LINES, opening) if index in table)
        yield _of_exception(logs, log, raised, next(listed, writer))


def _dead_rank(logs: _Logs, row: DeathRow, death: Death, writer: int | None) -> int | None:
    if death.tasks:
        is_one_task = death.tasks.isdecimal() and len(death.tasks) < 9
        return int(death.tasks) if is_one_task and not logs.has_launchers else None
    is_about_another = row.out_of_memory or row.starts_ranks or death.pid
    return writer if death.rank is None and not is_about_another else death.rank


def _of_death(log: Log, row: DeathRow, death: Death, rank: int | None) -> Failure | None:
    failure = Failure("status", log, place_of(log, death.at), rank, death.signal or "", death=death)
    if row.out_of_memory:
        return failure._replace(kind="out_of_memory")
    if death.error:
        return failure._replace(kind="exception", text=death.error, death=None)
    if death.signal in _ASKED_TO_STOP:
        return failure._replace(kind="stopped", is_echo=True)
    if death.signal:
        return failure._replace(kind="killed" if death.signal == "SIGKILL" else "signal")
    return failure if death.status else None


def _reported_deaths(logs: _Logs) -> Iterator[Failure]:
    """Yield each death once. Where two lines tell of one process, the line that gives its rank counts."""
    deaths = ((log, death) for log, _, reported in logs.sources for _, death in reported)
    with_ranks = {(log.name, death.pid) for log, death in deaths if death.rank is not None and death.pid}
    for log, writer, reported in logs.sources:
        for row, death in reported:
            is_told_again = death.rank is None and (log.name, death.pid) in with_ranks and not row.out_of_memory
            if row.stops or is_told_again:
                continue
            if failure := _of_death(log, row, death, _dead_rank(logs, row, death, writer)):
                yield failure


def _deaths(logs: _Logs) -> Iterator[Failure]:
    """Yield each death. A SIGKILL is an echo if the launcher logged that it stops that process, or all of them."""
    stops = [(log, death) for log, _, reported in logs.sources for row, death in reported if row.stops]
    stopped = {(log.name, death.pid) for log, death in stops if death.pid}
    all_stopped = _first_in_each_file((log, place_of(log, death.at)) for log, death in stops if not death.pid)
    for failure in _reported_deaths(logs):
        name, pid = failure.log.name, failure.death.pid if failure.death else None
        was_stopped = (name, pid) in stopped or failure.place > all_stopped[name]
        yield failure._replace(kind="stopped", is_echo=True) if was_stopped and failure.kind == "killed" else failure


def _timeouts(logs: _Logs) -> Iterator[Failure]:
    for log, writer, _ in logs.sources:
        indexes = indexes_of(log, logs.timeouts)
        if indexes and not goes_on(timely_lines(log)[indexes[-1] + 1 :]):
            yield Failure("timeout", log, place_of(log, indexes[0]), writer, is_echo=True)


def _follows_another(failure: Failure, first_timeout: dict[str, float], echoing_ranks: set[int | None]) -> bool:
    if failure.kind == "exception" or (failure.kind == "killed" and failure.rank is None):
        return failure.place > first_timeout[failure.log.name]
    if failure.kind not in ("signal", "status") or not echoing_ranks:
        return False
    # A watchdog ends its process with SIGABRT, and an exception with a status or in a crash on the way out.
    may_end_an_unranked_echo = None in echoing_ranks and failure.text in ("", "SIGABRT")
    return failure.rank in echoing_ranks or failure.rank is None or may_end_an_unranked_echo


def last_outlived(job: Job) -> Failure | None:
    """Return the last death of a rank that a launcher reports, and after which the log shows more work."""
    logs = _Logs(job)
    deaths = (death for death in _deaths(logs) if not death.is_echo and death.rank is not None)
    outlived = [death for death in deaths if logs.files.has_outlived(death.log, death.place)]
    return max(outlived, key=lambda death: death.place, default=None)


def all_failures(job: Job) -> list[Failure]:
    logs = _Logs(job)
    timeouts = list(_timeouts(logs))
    exceptions = [failure for source in logs.sources for failure in _exceptions(logs, source)]
    failures = [*timeouts, *exceptions, *_deaths(logs)]
    if all(logs.files.has_outlived(failure.log, failure.place) for failure in failures):
        return []
    first_timeout = _first_in_each_file((timeout.log, timeout.place) for timeout in timeouts)
    # A launcher's own exception is no rank's echo.
    echoes = (failure for failure in exceptions if failure.is_echo and not ENDED.search(failure.text))
    echoing_ranks = {echo.rank for echo in (*timeouts, *echoes)}
    return [
        failure._replace(is_echo=True) if _follows_another(failure, first_timeout, echoing_ranks) else failure
        for failure in failures
    ]
