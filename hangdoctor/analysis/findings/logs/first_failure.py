"""The failure that ended a job, apart from the timeouts, closed connections and signals that echo it."""

import math
from collections.abc import Iterator
from typing import get_args

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.findings.logs.failures import Failure, Kind, all_failures
from hangdoctor.analysis.findings.logs.job_end import has_ended
from hangdoctor.analysis.findings.logs.progress_lines import logs_of
from hangdoctor.analysis.job import Job
from hangdoctor.analysis.job.missing_ranks import only_absentee
from hangdoctor.formats.logs.log_shapes import shape
from hangdoctor.formats.logs.tracebacks import ATTEMPT, WORKERS_FOLDER
from hangdoctor.knowledge.paths import owner
from hangdoctor.knowledge.rules import pattern
from hangdoctor.model import Cause, Culprit, Frame

_OF_THE_LIVING = ("py-spy", "py-spy JSON", "pystack", "gdb", "lldb")
_KINDS: tuple[Kind, ...] = get_args(Kind)
_EVERY_CAUSE: frozenset[Cause] = frozenset(get_args(Cause))
Times = dict[tuple[int, int | None], float]
"""When a rank raised its exception, by attempt and rank."""


def _joined(failures: list[Failure]) -> list[Failure]:
    """One line gives a rank and another the reason: an out-of-memory kill, or an exception that bears no rank."""
    for reason, ending in (("out_of_memory", "killed"), ("exception", "status")):
        reasons = [each for each in failures if each.kind == reason]
        ends = {each.rank: each for each in failures if each.kind == ending and each.rank is not None}
        if reasons and len(ends) == 1 and all(each.rank is None for each in reasons):
            (end,) = ends.values()
            failures = [
                each._replace(rank=end.rank, death=end.death) if each.kind == reason else each for each in failures
            ]
    return failures


def _attempt(failure: Failure) -> int:
    return int(found[1]) if (found := ATTEMPT.search(failure.log.name)) else 0


def _in_order(failures: list[Failure], times: Times) -> list[Failure]:
    """No other rank's failure leads to SIGKILL, unless a launcher says that it sent it. So that comes first."""

    def order(each: Failure) -> tuple[object, ...]:
        # The shell or the scheduler may have killed something that is no rank.
        kind = len(_KINDS) if each.rank is None and each.kind == "killed" else _KINDS.index(each.kind)
        raised_at = times.get((_attempt(each), each.rank), math.inf)
        return _attempt(each), kind, raised_at, each.rank is None, each.log.name, each.place

    return sorted(failures, key=order)


def _place(frames: tuple[Frame, ...]) -> Frame | None:
    return next((each for each in reversed(frames) if owner(each.file or "") == "user"), frames[-1] if frames else None)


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


def _is_before(first: Failure, other: Failure, times: Times) -> bool:
    """Whether the logs show that. A launcher lists exits as it notices them, which is no order."""
    if first.rank is None or first.kind != other.kind or _attempt(first) != _attempt(other):
        return True
    if first.kind != "exception" or shape(first.text) == shape(other.text):
        return False
    early, late = (times.get((_attempt(each), each.rank)) for each in (first, other))
    return first.log.name == other.log.name or (early is not None and late is not None and early < late)


def _blame(failure: Failure, failures: list[Failure]) -> Culprit:
    deaths = (each.death for each in (failure, *failures) if each is failure or each.rank == failure.rank is not None)
    death, place = next(filter(None, deaths), None), _place(failure.frames) or Frame("")
    host, pid = (death.host, death.pid) if death else (None, None)
    return Culprit(host, failure.rank, pid, None, place.file, place.line, place.function or None)


def _explained_by(job: Job, failure: Failure, signs: list[Finding]) -> Finding | None:
    """A known line that says what kind of failure it is. A GPU's fault is logged just before its process aborts."""
    rows = {
        row.name for row in job.rules.log if failure.kind == "exception" and pattern(row.pattern).search(failure.text)
    }
    is_silent = failure.kind in ("signal", "status")
    fitting = (each for each in signs if each.rule in rows or (is_silent and each.rule and each.cause == "gpu_fault"))
    return next((each for each in fitting if each.cause != "unknown" or each.waits_in != "none"), None)


def _the_quiet_rank(job: Job, echoes: list[Failure], signs: list[Finding]) -> Iterator[Finding]:
    """Where every rank but one timed out or lost a peer, it was that one that they waited for."""
    echo = next((each for each in signs if each.rule and each.waits_in == "collective"), None)
    if not echo or echo.blame or not (echo.cause == "rank_exited" or (echo.is_a_stall and echo.cause == "unknown")):
        return
    waited = {each.rank for each in echoes if each.kind in ("timeout", "exception") and each.rank is not None}
    # torchrun makes a folder for each rank, even one that writes nothing.
    folders = {found[0]: int(found[1]) for each in job.capture.inputs if (found := WORKERS_FOLDER.match(each.name))}
    quiet = set(folders.values()) if len(set(folders.values())) == len(folders) else set()
    if echo.is_a_stall:
        quiet |= {each.rank for each in echoes if each.kind == "stopped" and each.rank is not None}
    is_unplaced = any(each.kind == "timeout" and each.rank is None for each in echoes)
    if not is_unplaced and (rank := only_absentee(job, waited, known=quiet)) in quiet:
        key = "finding.never_timed_out" if echo.is_a_stall else "finding.left_no_word"
        yield echo._replace(fact=fact(key, rank=rank, others=waited, seconds=echo.seconds), blame=Culprit(rank=rank))


def _replaces(job: Job, first: Failure, is_over: bool) -> frozenset[Cause]:
    """Beside stacks that were taken while the job lived, it explains only a wait for a rank that they do not show."""
    stacks = [thread for thread in job.entries if thread.wait.stack[:1] != first.frames[-1:]]
    was_dumped = any(form in _OF_THE_LIVING for each in job.capture.inputs for form in each.read)
    if not stacks or (is_over and not was_dumped):
        return _EVERY_CAUSE
    is_awaited = first.rank is not None and all(thread.proc.rank != first.rank for thread in stacks)
    return GPU_SYMPTOMS if is_awaited else frozenset()


def _of_first(job: Job, own: list[Failure], echoes: list[Failure], signs: list[Finding]) -> Iterator[Finding]:
    times = {(_attempt(each), each.rank): each.log.raised_at for each in own if each.log.raised_at}
    first, *rest = own = _in_order(own, times)
    others = {each.rank: each for each in reversed(rest) if each.rank is not None and each.rank != first.rank}
    level = sorted(rank for rank, each in others.items() if not _is_before(first, each, times))
    echoing = {each.rank for each in echoes if each.rank is not None} - {first.rank, *others}
    is_echoed = bool(echoing) or any(each.rule and each.waits_in == "collective" for each in signs)
    has_peers = is_echoed or (first.rank is not None and not level)
    is_over = has_ended(job) or any(each.kind == "timeout" for each in echoes)
    known = _explained_by(job, first, signs)
    # With no sign of other ranks, a known line says more. Alone, a line that looks like an exception says little.
    is_lone = not has_peers and first.rank is None
    if is_lone and first.kind == "exception" and not (is_over or first.frames):
        return
    # The traceback of a timeout shows the wait that led to it.
    shows_a_wait = not is_echoed and any(each.mechanism not in ("unseen", "running") for each in job.entries)
    is_a_note = (shows_a_wait and first.kind == "exception") or (
        is_lone and any(each.is_a_sign for each in signs) and not (known and is_over)
    )
    key = "finding.failed_alike" if level else "finding.failed_first" if is_echoed or others else "finding.failed"
    yield Finding(
        fact(key, ranks=[first.rank, *level], who=_who(first), how=_how(first)),
        known.cause if known else "rank_exited" if has_peers else "unknown",
        known.waits_in if known else "collective" if has_peers else "none",
        _blame(first._replace(rank=None, death=None) if level else first, own),
        replaces=frozenset() if is_a_note else _replaces(job, first, is_over),
        now=None if known else fact("now.first_failure" if first.kind == "exception" else "now.first_death"),
        settles=True,
    )
    if echoing:
        yield Finding(fact("finding.echoes", ranks=echoing), replaces=frozenset())
    if later := [each for rank, each in sorted(others.items()) if rank not in level]:
        yield Finding(fact("finding.also_failed", who=_who(later[0]), how=_how(later[0])), replaces=frozenset())


def find(job: Job, signs: list[Finding]) -> Iterator[Finding]:
    """`signs`: the other findings."""
    if job.watched or not any(log.places for log in logs_of(job)):
        return
    failures = all_failures(job)
    echoes = [each for each in failures if each.is_echo]
    if own := _joined([each for each in failures if not each.is_echo]):
        yield from _of_first(job, own, echoes, signs)
    else:
        yield from _the_quiet_rank(job, echoes, signs)
