"""The exception that a stalled process is on its way out with, or has in hand."""

from collections.abc import Iterable, Iterator

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import ProcessNode
from hangdoctor.analysis.parties import family
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Frame, Raised

# These ends say that the main code has finished, which the sentence about the crash says better.
_AFTER_A_CRASH = {
    "end.exit_awaits": "crash.awaits",
    "end.exit_awaits_a_thread": "crash.awaits_a_thread",
    "end.exit_awaits_a_child": "crash.awaits_a_child",
    "end.in_shutdown": "crash.stall",
}


def _raised(proc: ProcessNode) -> Raised | None:
    """Return a process's exception, unless it is the parent's, which forked it from inside a handler."""
    raised = proc.record.raised
    if proc.dead:
        return None
    if raised is None:
        return family.logged_crash(proc) if proc.record.worker_name and "exiting" in proc.main.roles else None
    is_inherited = proc.record.forked if raised.depth is None else raised.depth < proc.main.wait.inherited
    return None if is_inherited else raised


def _own_line(raised: Raised) -> Frame | None:
    return next((frame for frame in raised.stack if owner(frame.file or "") == "user"), None)


def crash_of(proc: ProcessNode) -> Fact | None:
    """Return how the main code has failed, if its exception was not caught or is still on its way up."""
    raised = _raised(proc)
    if raised is None or raised.stage == "caught":
        return None
    key = "crash.uncaught" if raised.stage == "uncaught" else "crash.unwinding"
    place = _own_line(raised) or next(iter(raised.stack), None)
    return fact(key, who=proc, exception=raised.exception, place=place)


def error_of(proc: ProcessNode) -> str | None:
    """Return the class of a process's exception, unless that only came from Ctrl-C."""
    raised = _raised(proc)
    return raised.exception if raised and raised.exception != "KeyboardInterrupt" else None


def first_crashed(procs: Iterable[ProcessNode]) -> ProcessNode | None:
    return next(filter(crash_of, procs), None)


def after_crash(reason: Fact, crashed: ProcessNode) -> Fact:
    """Return a chain's end as it is said after the crash of this process."""
    subject = reason.values.get("stall", reason)
    waiter = subject.values.get("who") if isinstance(subject, Fact) else None
    is_its_own = getattr(waiter, "proc", None) is crashed
    return reason._replace(key=_AFTER_A_CRASH.get(reason.key, reason.key)) if is_its_own else reason


def details(proc: ProcessNode) -> Iterator[Fact]:
    """Yield what else is known of a process's exception: that it is being handled, or its message from the log."""
    raised = _raised(proc)
    if raised is None:
        return
    if raised.stage == "caught" and (place := _own_line(raised)):
        yield fact("crash.caught", who=proc, exception=raised.exception, place=place)
    elif raised.stage == "unwinding":
        yield fact("crash.not_printed", exception=raised.exception)
    elif raised.stage == "uncaught" and (logged := family.logged_exception(proc, raised.exception)):
        yield logged
