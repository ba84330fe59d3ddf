"""When to look, when to fire and when to kill. Pure: it is told the time, and what was seen."""

from typing import Literal, NamedTuple

from hangdoctor.model import Verdict
from hangdoctor.watch.settings import Settings

_LOOKS_PER_TIMEOUT = 4

Action = Literal["none", "recovered", "report", "report and kill"]


class WatchState(NamedTuple):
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


def due_at(settings: Settings, state: WatchState) -> float:
    grace_ends = state.began + (0 if state.has_progressed else settings.grace_s)
    return max((state.stalled_at or state.progress_at) + settings.timeout_s, grace_ends)


def next_look(settings: Settings, state: WatchState, now: float) -> float:
    later, due = now + settings.timeout_s / _LOOKS_PER_TIMEOUT, due_at(settings, state)
    return min(later, due) if due > now else later


def on_progress(state: WatchState, now: float) -> tuple[WatchState, Action]:
    return WatchState(state.began, now, has_progressed=True), "recovered" if state.reported else "none"


def on_hold(state: WatchState, now: float) -> WatchState:
    """Time in which the job was paused, suspended or out of sight does not count against it."""
    return state._replace(progress_at=now, stalled_at=None)


def on_verdict(
    settings: Settings, state: WatchState, now: float, verdict: Verdict, at_a_terminal: bool = False
) -> tuple[WatchState, Action]:
    if verdict.state in ("progressing", "slow"):
        return on_progress(state, now)
    if verdict.state == "idle":
        return WatchState(state.began, now, state.has_progressed), "recovered" if state.reported else "none"
    stopped = verdict.cause == "stopped"
    if state.was_stopped and not stopped:
        state = on_hold(state, now)
    stalled_at = state.stalled_at or max(state.progress_at, now - (verdict.stalled_s or 0))
    state = state._replace(was_stopped=stopped, stalled_at=stalled_at)
    # A rank that has died is the launcher's to deal with first.
    deadlocked = verdict.proven and verdict.cause in ("lock_cycle", "lock_abandoned")
    if now < due_at(settings, state) and not deadlocked:
        return state, "none"
    if settings.kill and may_kill(verdict, at_a_terminal):
        return state._replace(reported=True), "report and kill"
    return state._replace(reported=True), "none" if state.reported else "report"
