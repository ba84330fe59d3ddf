"""Every failure in a job's logs, each with whether it only echoes another."""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hangdoctor.analysis.findings.logs.progress_lines import Files, goes_on, logs_of, place_of
from hangdoctor.analysis.job import Job
from hangdoctor.formats.logs.deaths import Death, parse_deaths
from hangdoctor.formats.logs.tracebacks import Raised, parse_tracebacks
from hangdoctor.knowledge import libraries
from hangdoctor.knowledge.libraries import DeathRow
from hangdoctor.knowledge.log_signs import ECHO, ENDED
from hangdoctor.knowledge.rules import pattern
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


class _Logs:
    def __init__(self, job: Job) -> None:
        self.logs = [log for log in logs_of(job) if log.places]
        self.files, search = Files(self.logs), job.log_search
        waits = [row for row in job.rules.log if row.waits_in == "collective"]
        self.echoes = {line for row in waits for line in search.matching(row.pattern)}
        self.timeouts = {line for row in waits if row.fatal for line in search.matching(row.pattern)}
        rows = [row for row in libraries.rows(lambda each: each.death) if search.may_hold(row.pattern)]
        patterns = [pattern(row.pattern) for row in rows]
        self.deaths: list[list[tuple[DeathRow, Death]]] = [
            [(rows[number], death) for number, death in parse_deaths(log.lines, patterns)] for log in self.logs
        ]

    @functools.cached_property
    def has_launchers(self) -> bool:
        return any(row.starts_ranks for each in self.deaths for row, _ in each)

    def goes_on_after(self, log: Log, at: int) -> bool:
        return goes_on(log.lines[at + 1 :]) or self.files.goes_on_after(log, at)

    def is_echo(self, text: str) -> bool:
        return text in self.echoes or bool(ECHO.search(text))


def _writer(log: Log, deaths: list[tuple[DeathRow, Death]]) -> int | None:
    """Under `srun --label` a launcher's lines, and its ranks' unmarked ones, bear the number of its node."""
    return None if any(row.starts_ranks for row, _ in deaths) else log.rank


def _of_exception(logs: _Logs, log: Log, raised: Raised, rank: int | None) -> Failure:
    own = [at for at, text in enumerate(raised.texts) if not logs.is_echo(text)]
    # What is raised while an echo is handled is one too, and before Ctrl-C anything may have been handled.
    is_echo = own[:1] != [0] or raised.texts[-1].startswith("KeyboardInterrupt")
    at = -1 if is_echo else own[-1]
    return Failure("exception", log, place_of(log, raised.at), rank, raised.texts[at], raised.frames[at], None, is_echo)


def _exceptions(logs: _Logs, log: Log, deaths: list[tuple[DeathRow, Death]]) -> Iterator[Failure]:
    table = {death.at: death.rank for _, death in deaths if death.rank is not None and death.local_rank is not None}
    # A job that has worked on since one exception has done so since all before it.
    found = parse_tracebacks(log.lines)
    survived = bisect.bisect(found, False, key=lambda each: not logs.goes_on_after(log, each.end))
    last_echo = max((at for at, line in enumerate(log.lines) if line in logs.echoes), default=0)
    for raised in found[survived:]:
        # It was caught on its way out, and its rank came to another collective.
        is_caught = any(frame.function not in _OUTERMOST for frame in raised.frames[-1][:1])
        if is_caught and last_echo > raised.end and _writer(log, deaths) is not None:
            continue
        opening = raised.at - len(raised.frames[0])
        listed = next((table[at] for at in range(opening - _MOST_TABLE_LINES, opening) if at in table), None)
        yield _of_exception(logs, log, raised, _writer(log, deaths) if listed is None else listed)


def _of_death(logs: _Logs, log: Log, row: DeathRow, death: Death, writer: int | None) -> Failure | None:
    rank = death.rank
    if death.tasks:
        rank = int(death.tasks) if death.tasks.isdecimal() and len(death.tasks) < 9 and not logs.has_launchers else None
    elif rank is None and not (row.out_of_memory or row.starts_ranks or death.pid):
        rank = writer
    found = Failure("status", log, place_of(log, death.at), rank, death.signal or "", death=death)
    if row.out_of_memory:
        return found._replace(kind="out_of_memory")
    if death.error:
        return found._replace(kind="exception", text=death.error, death=None)
    if death.signal in _ASKED_TO_STOP:
        return found._replace(kind="stopped", is_echo=True)
    if death.signal:
        return found._replace(kind="killed" if death.signal == "SIGKILL" else "signal")
    return found if death.status else None


def _deaths(logs: _Logs) -> Iterator[Failure]:
    every = [(log, row, death) for log, each in zip(logs.logs, logs.deaths, strict=True) for row, death in each]
    stopped = {(log.name, death.pid) for log, row, death in every if row.stops and death.pid}
    with_ranks = {(log.name, death.pid) for log, _, death in every if death.rank is not None and death.pid}
    all_stopped: dict[str, float] = defaultdict(lambda: math.inf)
    for log, row, death in every:
        if row.stops and not death.pid:
            all_stopped[log.name] = min(all_stopped[log.name], place_of(log, death.at))
    for log, deaths in zip(logs.logs, logs.deaths, strict=True):
        writer = _writer(log, deaths)
        for row, death in deaths:
            is_told_again = death.rank is None and (log.name, death.pid) in with_ranks and not row.out_of_memory
            if row.stops or is_told_again or not (found := _of_death(logs, log, row, death, writer)):
                continue
            was_stopped = (log.name, death.pid) in stopped or found.place > all_stopped[log.name]
            yield found._replace(kind="stopped", is_echo=True) if was_stopped and found.kind == "killed" else found


def _timeouts(logs: _Logs) -> Iterator[Failure]:
    for log, deaths in zip(logs.logs, logs.deaths, strict=True):
        places = [at for at, line in enumerate(log.lines) if line in logs.timeouts]
        if places and not goes_on(log.lines[places[-1] + 1 :]):
            yield Failure("timeout", log, place_of(log, places[0]), _writer(log, deaths), is_echo=True)


def all_failures(job: Job) -> list[Failure]:
    logs = _Logs(job)
    timeouts = list(_timeouts(logs))
    raised = [
        each for log, deaths in zip(logs.logs, logs.deaths, strict=True) for each in _exceptions(logs, log, deaths)
    ]
    found = [*raised, *_deaths(logs)]
    if all(logs.files.has_outlived(each.log, each.place) for each in (*timeouts, *found)):
        return []
    first_timeout: dict[str, float] = defaultdict(lambda: math.inf)
    for each in timeouts:
        first_timeout[each.log.name] = min(first_timeout[each.log.name], each.place)
    echoing = {each.rank for each in (*timeouts, *raised) if each.is_echo and not _is_a_launchers(each)}

    def follows_another(each: Failure) -> bool:
        if each.kind == "exception" or (each.kind == "killed" and each.rank is None):
            return each.place > first_timeout[each.log.name]
        # A watchdog ends its process with SIGABRT, and an exception with a status or in a crash on the way out.
        is_ambiguous = (each.rank is None and bool(echoing)) or (None in echoing and each.text in ("", "SIGABRT"))
        return each.kind in ("signal", "status") and (each.rank in echoing or is_ambiguous)

    return [*timeouts, *(each._replace(is_echo=True) if follows_another(each) else each for each in found)]


def _is_a_launchers(failure: Failure) -> bool:
    return failure.kind == "exception" and bool(ENDED.search(failure.text))
