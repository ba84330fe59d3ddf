"""The failure that ended a job, apart from the timeouts, closed connections and signals that echo it."""

import math
from collections.abc import Iterator
from typing import NamedTuple, get_args

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding, note
from hangdoctor.analysis.findings.logs.failures import Failure, Kind, all_failures, last_outlived
from hangdoctor.analysis.findings.logs.job_end import has_ended
from hangdoctor.analysis.findings.logs.progress_lines import logs_of
from hangdoctor.analysis.job import Job
from hangdoctor.analysis.job.missing_ranks import only_missing_rank
from hangdoctor.formats.logs.log_shapes import shape
from hangdoctor.formats.logs.tracebacks import WORKERS_FOLDER
from hangdoctor.knowledge.paths import owner
from hangdoctor.knowledge.rows import pattern
from hangdoctor.model import Cause, Culprit, Frame

_LIVE_DUMPS = ("py-spy", "py-spy JSON", "pystack", "gdb", "lldb")
_KINDS: tuple[Kind, ...] = get_args(Kind)
_EVERY_CAUSE: frozenset[Cause] = frozenset(get_args(Cause))
Times = dict[tuple[int, int | None], float]
"""When a rank raised its exception, by attempt and rank."""


def _joined(failures: list[Failure], reason: Kind, ending: Kind) -> list[Failure]:
    """Return the failures, with each `reason` that names no rank given to the only rank that had this `ending`."""
    ends = {failure.rank: failure for failure in failures if failure.kind == ending and failure.rank is not None}
    if len(ends) != 1 or any(failure.kind == reason and failure.rank is not None for failure in failures):
        return failures
    (end,) = ends.values()
    return [
        failure._replace(rank=end.rank, death=end.death) if failure.kind == reason else failure for failure in failures
    ]


class _Order(NamedTuple):
    """Sorts the likeliest first failure first."""

    attempt: int
    kind: int
    """SIGKILL comes early, since no other rank's failure leads to it unless a launcher says that it sent it."""
    raised_at: float
    lacks_a_rank: bool
    file: str
    place: int


def _order(failure: Failure, times: Times) -> _Order:
    # The shell or the scheduler may have killed something that is no rank.
    kind = len(_KINDS) if failure.rank is None and failure.kind == "killed" else _KINDS.index(failure.kind)
    raised_at = times.get((failure.attempt, failure.rank), math.inf)
    return _Order(failure.attempt, kind, raised_at, failure.rank is None, failure.log.name, failure.place)


def _place(frames: tuple[Frame, ...]) -> Frame | None:
    own = [frame for frame in frames if owner(frame.file or "") == "user"]
    return (own or frames)[-1] if frames else None


def _how(failure: Failure) -> Fact:
    if failure.kind == "exception":
        return fact("failure.exception", text=failure.text, place=_place(failure.frames))
    if failure.kind == "status":
        return fact("failure.status", status=failure.death and failure.death.status)
    if failure.kind == "out_of_memory":
        return fact("failure.out_of_memory")
    return fact("failure.killed" if failure.kind == "killed" else "failure.signal", signal=failure.text)


def _who(failure: Failure) -> Fact:
    death = failure.death
    if failure.rank is not None:
        return fact("failure.rank", rank=failure.rank)
    if death and death.local_rank is not None:
        return fact("failure.local_rank", rank=death.local_rank)
    return fact("failure.process", host=death and death.host)


def _is_before(first: Failure, second: Failure, times: Times) -> bool:
    """Return whether the logs show `first` to be the earlier. A launcher lists exits in no order."""
    if first.rank is None or first.kind != second.kind or first.attempt != second.attempt:
        return True
    if first.kind != "exception" or shape(first.text) == shape(second.text):
        return False
    if first.log.name == second.log.name:
        return True
    early, late = (times.get((failure.attempt, failure.rank)) for failure in (first, second))
    return early is not None and late is not None and early < late


def _blame(first: Failure, failures: list[Failure]) -> Culprit:
    deaths = (failure.death for failure in failures if first.rank is not None and failure.rank == first.rank)
    death = first.death or next(filter(None, deaths), None)
    host, pid = (death.host, death.pid) if death else (None, None)
    place = _place(first.frames) or Frame("")
    return Culprit(host, first.rank, pid, None, place.file, place.line, place.function or None)


def _explained_by(job: Job, failure: Failure, signs: list[Finding]) -> Finding | None:
    """Return a known line that says what kind of failure this is."""
    telling = (sign for sign in signs if sign.cause != "unknown" or sign.waits_in != "none")
    if failure.kind == "exception":
        rules = {row.name for row in job.rules.log if pattern(row.pattern).search(failure.text)}
        return next((sign for sign in telling if sign.rule in rules), None)
    if failure.kind in ("signal", "status"):
        # A GPU's fault is logged just before its process aborts.
        return next((sign for sign in telling if sign.rule and sign.cause == "gpu_fault"), None)
    return None


def _logged_collective(signs: list[Finding]) -> Finding | None:
    return next((sign for sign in signs if sign.rule and sign.waits_in == "collective"), None)


def _ranks_of(failures: list[Failure], *kinds: Kind) -> set[int]:
    return {failure.rank for failure in failures if failure.kind in kinds and failure.rank is not None}


def _ranks_with_a_folder(job: Job) -> set[int]:
    """Return the ranks for which torchrun made a folder, as it does even for silent ranks, unless a number recurs."""
    matches = filter(None, (WORKERS_FOLDER.match(source.name) for source in job.capture.inputs))
    ranks = {match[0]: int(match[1]) for match in matches}.values()
    return set(ranks) if len(set(ranks)) == len(ranks) else set()


def _of_quiet_rank(job: Job, echoes: list[Failure], signs: list[Finding]) -> Iterator[Finding]:
    """Yield the only rank that neither timed out nor lost a peer. The other ranks waited for it."""
    echo = _logged_collective(signs)
    if echo is None or echo.blame:
        return
    is_a_bare_timeout = echo.is_a_stall and echo.cause == "unknown"
    has_unranked_timeout = any(failure.kind == "timeout" and failure.rank is None for failure in echoes)
    if has_unranked_timeout or not (echo.cause == "rank_exited" or is_a_bare_timeout):
        return
    waited, quiet = _ranks_of(echoes, "timeout", "exception"), _ranks_with_a_folder(job)
    if echo.is_a_stall:
        quiet |= _ranks_of(echoes, "stopped")
    if (rank := only_missing_rank(job, waited, known=quiet)) in quiet:
        key = "finding.never_timed_out" if echo.is_a_stall else "finding.left_no_word"
        yield echo._replace(fact=fact(key, rank=rank, others=waited, seconds=echo.seconds), blame=Culprit(rank=rank))


class _FirstFailure:
    """The earliest failure that is no echo, and how the other ranks fared."""

    def __init__(self, job: Job, own: list[Failure], echoes: list[Failure], signs: list[Finding]) -> None:
        self._job, self._signs = job, signs
        times = {(failure.attempt, failure.rank): failure.log.raised_at for failure in own if failure.log.raised_at}
        self._own = sorted(own, key=lambda failure: _order(failure, times))
        self._first = first = self._own[0]
        others = (failure for failure in reversed(self._own) if failure.rank != first.rank)
        self._others = {failure.rank: failure for failure in others if failure.rank is not None}
        """The earliest failure of each other rank."""
        self._tied = sorted(rank for rank, failure in self._others.items() if not _is_before(first, failure, times))
        self._echoing = _ranks_of(echoes, *_KINDS) - {first.rank, *self._others}
        self._is_echoed = bool(self._echoing or _logged_collective(signs))
        self._is_lone = not self._is_echoed and first.rank is None
        """There is no sign of any other rank."""
        self._is_over = has_ended(job) or any(echo.kind == "timeout" for echo in echoes)
        self._known = _explained_by(job, first, signs)

    def _is_only_a_note(self) -> bool:
        # The traceback of a timeout shows the wait that led to it.
        shows_a_wait = any(thread.mechanism not in ("unseen", "running") for thread in self._job.entries)
        if shows_a_wait and self._first.kind == "exception" and not self._is_echoed:
            return True
        # With no sign of other ranks, a known line says more.
        is_explained = self._known and self._is_over
        return self._is_lone and not is_explained and any(sign.is_a_sign for sign in self._signs)

    def _replaces(self) -> frozenset[Cause]:
        """Return the causes that the failure explains. Beside a live job's stacks, only a wait for a missing rank."""
        job, first = self._job, self._first
        if self._is_only_a_note():
            return frozenset()
        elsewhere = [thread for thread in job.entries if thread.wait.stack[:1] != first.frames[-1:]]
        was_dumped = any(form in _LIVE_DUMPS for source in job.capture.inputs for form in source.read)
        if not elsewhere or (self._is_over and not was_dumped):
            return _EVERY_CAUSE
        is_awaited = first.rank is not None and all(thread.proc.rank != first.rank for thread in elsewhere)
        return GPU_SYMPTOMS if is_awaited else frozenset()

    def _finding(self) -> Finding:
        first = self._first
        blame = _blame(first._replace(rank=None, death=None) if self._tied else first, self._own)
        key = "finding.failed_first" if self._is_echoed or self._others else "finding.failed"
        values = {"ranks": [first.rank, *self._tied], "who": _who(first), "how": _how(first)}
        failed = fact("finding.failed_alike" if self._tied else key, **values)
        finding = Finding(failed, blame=blame, replaces=self._replaces(), settles=True)
        if self._known:
            return finding._replace(cause=self._known.cause, waits_in=self._known.waits_in)
        if self._is_echoed or (first.rank is not None and not self._tied):
            finding = finding._replace(cause="rank_exited", waits_in="collective")
        return finding._replace(now=fact("now.first_failure" if first.kind == "exception" else "now.first_death"))

    def findings(self) -> Iterator[Finding]:
        only_looks_like_an_exception = self._first.kind == "exception" and not self._first.frames
        if only_looks_like_an_exception and self._is_lone and not self._is_over:
            return
        yield self._finding()
        if self._echoing:
            yield note(fact("finding.echoes", ranks=self._echoing))
        if later_ranks := self._others.keys() - self._tied:
            later = self._others[min(later_ranks)]
            yield note(fact("finding.also_failed", who=_who(later), how=_how(later)))


def find(job: Job, signs: list[Finding]) -> Iterator[Finding]:
    """Yield the first failure in pasted logs, or else the rank that they await. `signs` are the other findings."""
    if job.watched or not any(log.places for log in logs_of(job)):
        return
    failures = all_failures(job)
    echoes = [failure for failure in failures if failure.is_echo]
    if own := [failure for failure in failures if not failure.is_echo]:
        own = _joined(_joined(own, "out_of_memory", "killed"), "exception", "status")
        yield from _FirstFailure(job, own, echoes, signs).findings()
    else:
        yield from _of_quiet_rank(job, echoes, signs)
    if not failures and (death := last_outlived(job)):
        yield note(fact("finding.failed_earlier", who=_who(death), how=_how(death)))
