"""When to look, when to fire and when to kill. Pure: it is told the time, and what was seen."""

from typing import Literal, NamedTuple

from hangdoctor.model import Verdict
from hangdoctor.watch.settings import Settings

_LOOKS_PER_TIMEOUT = 4

Action = Literal["none", "recovered", "report", "report and kill"]


class Memory(NamedTuple):
    began: float
    progress_at: float
    has_progressed: bool = False
    reported: bool = False
    """This stall has its bundle."""
    was_stopped: bool = False
    stalled_at: float | None = None
    """Since when nothing is known to have moved. The job may have gone on for a while after it was last seen to."""


def may_kill(verdict: Verdict, at_a_terminal: bool) -> bool:
    if verdict.state != "hung" or verdict.confidence == "low":
        return False
    return verdict.cause != "stopped" and not (verdict.cause == "prompt" and at_a_terminal)


def due_at(settings: Settings, memory: Memory) -> float:
    grace_ends = memory.began + (0 if memory.has_progressed else settings.grace_s)
    return max((memory.stalled_at or memory.progress_at) + settings.timeout_s, grace_ends)


def next_look(settings: Settings, memory: Memory, now: float) -> float:
    later, due = now + settings.timeout_s / _LOOKS_PER_TIMEOUT, due_at(settings, memory)
    return min(later, due) if due > now else later


def on_progress(memory: Memory, now: float) -> tuple[Memory, Action]:
    return Memory(memory.began, now, has_progressed=True), "recovered" if memory.reported else "none"


def on_hold(memory: Memory, now: float) -> Memory:
    """Time in which the job was paused, suspended or out of sight does not count against it."""
    return memory._replace(progress_at=now, stalled_at=None)


def on_verdict(
    settings: Settings, memory: Memory, now: float, verdict: Verdict, at_a_terminal: bool = False
) -> tuple[Memory, Action]:
    if verdict.state in ("progressing", "slow"):
        return on_progress(memory, now)
    if verdict.state == "idle":
        return Memory(memory.began, now, memory.has_progressed), "recovered" if memory.reported else "none"
    stopped = verdict.cause == "stopped"
    if memory.was_stopped and not stopped:
        memory = on_hold(memory, now)
    stalled_at = memory.stalled_at or max(memory.progress_at, now - (verdict.stalled_s or 0))
    memory = memory._replace(was_stopped=stopped, stalled_at=stalled_at)
    # A rank that has died is the launcher's to deal with first.
    deadlocked = verdict.proven and verdict.cause in ("lock_cycle", "lock_abandoned")
    if now < due_at(settings, memory) and not deadlocked:
        return memory, "none"
    if settings.kill and may_kill(verdict, at_a_terminal):
        return memory._replace(reported=True), "report and kill"
    return memory._replace(reported=True), "none" if memory.reported else "report"
