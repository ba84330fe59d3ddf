"""When to check, when to report and when to kill. The caller gives the time, and what was seen."""

from typing import Literal, NamedTuple

from hangdoctor.model import Verdict
from hangdoctor.watch.policy.rhythm import Rhythm
from hangdoctor.watch.policy.settings import Settings

_CHECKS_PER_TIMEOUT = 4
_TIMEOUTS_FOR_A_STEP = 3
# Time for a check and its bundle, before a collective's own timeout.
_LEAST_LEAD_S, _MOST_LEAD_S = 6.0, 60.0
_HELD_UP_S, _TEARDOWN_S = 1.0, 60.0
_AFTER_TIMER_S = 0.5
_NEVER = float("inf")

ADVANCING, STALLED = ("progressing", "slow"), ("hung", "unknown")
Action = Literal["none", "recovered", "report", "report and kill", "kill"]


class WatchState(NamedTuple):
    began: float
    progress_at: float
    has_progressed: bool = False
    reported: tuple[str, str | None] | None = None
    """The state and cause in this stall's bundle."""
    was_stopped: bool = False
    stalled_at: float | None = None
    """Since when nothing is known to have moved. The job may have gone on for a while after it was last seen to."""
    rhythm: Rhythm = Rhythm()
    warned: bool = False
    """A bundle has been written since the step last changed."""
    collective_timeout_s: float | None = None
    """The shortest timeout of the job's collectives."""
    expires_at: float | None = None
    """When a collective that is pending will time out."""
    timer_at: float | None = None
    """When the job's timer that may end the stall will have fired."""
    has_declared: bool = False
    own_step_at: float = 0
    """Where progress is declared, when the job's own step was last seen to change. Silence counts only from then."""


def may_kill(verdict: Verdict, at_a_terminal: bool) -> bool:
    if verdict.state != "hung" or verdict.confidence == "low":
        return False
    return verdict.cause != "stopped" and not (verdict.cause == "prompt" and at_a_terminal)


def is_a_deadlock(verdict: Verdict) -> bool:
    """Return whether the verdict needs no timeout. A dead rank does need one: its launcher gets to act first."""
    return verdict.proven and verdict.cause in ("lock_cycle", "lock_abandoned")


def learned_limit_s(settings: Settings, state: WatchState) -> float | None:
    return state.rhythm.limit_s if settings.learns else None


def timeout_s(settings: Settings, state: WatchState) -> float:
    """Return the timeout that `--kill` waits for. Learning can only lengthen it."""
    return max(settings.timeout_s, learned_limit_s(settings, state) or 0)


def due_at(settings: Settings, state: WatchState) -> float:
    has_begun = state.has_declared if settings.declares_progress else state.has_progressed
    grace_ends = state.began + (0 if has_begun else settings.grace_s)
    still_since = max(state.stalled_at or state.progress_at, state.own_step_at)
    return max(still_since + timeout_s(settings, state), grace_ends)


def unusual_at(settings: Settings, state: WatchState) -> float:
    """Return when the stall will be far outside the job's rhythm."""
    limit_s, stepped_at = learned_limit_s(settings, state), state.rhythm.last_at
    if limit_s is None or stepped_at is None:
        return _NEVER
    # Other work that was seen since the last step, such as a validation, is no part of the stall.
    still_since = stepped_at if state.progress_at <= stepped_at else state.stalled_at or _NEVER
    return max(still_since, state.own_step_at) + limit_s


def report_at(settings: Settings, state: WatchState) -> float:
    return min(due_at(settings, state), unusual_at(settings, state))


def step_overdue_at(settings: Settings, state: WatchState) -> float:
    """Return when an unchanged step is reported, whatever else moves. A first validation may take minutes."""
    rhythm = state.rhythm
    if rhythm.last_at is None or state.warned or not rhythm.changes:
        return _NEVER
    allowed_s = _TIMEOUTS_FOR_A_STEP * (learned_limit_s(settings, state) or settings.timeout_s)
    return rhythm.last_at + max(allowed_s, settings.timeout_s, rhythm.unusual_s)


def _lead_s(state: WatchState) -> float:
    theirs_s = state.collective_timeout_s or _NEVER
    return min(max(_LEAST_LEAD_S, theirs_s / 4), theirs_s * 0.6, _MOST_LEAD_S)


def last_chance_at(state: WatchState) -> float:
    """Return when a check must begin, for its bundle to come before a pending collective ends the job."""
    return _NEVER if state.expires_at is None or state.warned else state.expires_at - _lead_s(state)


def races_a_collective(settings: Settings, state: WatchState) -> bool:
    """Return whether a collective may time out before the watchdog does, whose timeout may begin a check late."""
    ours_s = timeout_s(settings, state) * (1 + 1 / _CHECKS_PER_TIMEOUT)
    return (state.collective_timeout_s or _NEVER) - _lead_s(state) < ours_s


def ranks_are_held_up(settings: Settings, state: WatchState, now: float) -> bool:
    """Return whether the ranks are in a collective that will time out first, or in the teardown that follows."""
    if state.expires_at is None or not races_a_collective(settings, state):
        return False
    return _HELD_UP_S - (state.collective_timeout_s or 0) <= now - state.expires_at < _TEARDOWN_S


def collective_check_at(settings: Settings, state: WatchState, since: float) -> float:
    """Return when to check for a collective that may have been pending ever since `since`."""
    if state.warned or not races_a_collective(settings, state):
        return _NEVER
    return min(last_chance_at(state), since + max(1.0, ((state.collective_timeout_s or 0) - _lead_s(state)) / 2))


def next_check(settings: Settings, state: WatchState, since: float) -> float:
    """Return when the next check is due. `since` is the end of the last check, or the last sign of progress."""
    times = [
        since + settings.timeout_s / _CHECKS_PER_TIMEOUT,
        due_at(settings, state),
        step_overdue_at(settings, state),
    ]
    times.append(state.timer_at or _NEVER)
    limit_s, stepped_at = learned_limit_s(settings, state), state.rhythm.last_at
    if limit_s and stepped_at is not None and not state.reported:
        # A check halfway lengthens the window. Checks grow rarer while the job works without stepping.
        halfway = max(stepped_at, state.progress_at) + max(limit_s / 2, (state.progress_at - stepped_at) / 2)
        times += [halfway, unusual_at(settings, state)]
    soonest = min(when for when in times if when > since)
    return min(soonest, collective_check_at(settings, state, max(since, stepped_at or 0)))


def next_routine_check(settings: Settings, state: WatchState, now: float, in_loop: bool, is_declared: bool) -> float:
    """Return when to check even without a stall. That is often at first, when the ranks and their steps appear."""
    age_s = now - state.began
    if is_declared:
        return now + 3 * age_s
    return now + (3 if in_loop else 1) * min(age_s, settings.timeout_s)


def _end_stall(state: WatchState, now: float) -> tuple[WatchState, Action]:
    fresh = state._replace(progress_at=now, reported=None, was_stopped=False, stalled_at=None)
    return fresh, "recovered" if state.reported else "none"


def on_progress(state: WatchState, now: float) -> tuple[WatchState, Action]:
    return _end_stall(state._replace(has_progressed=True), now)


def on_step(state: WatchState, now: float, count: int, is_new: bool = False) -> WatchState:
    """Count steps. If the counter is newly found, the time before it was no pause, unless a check saw a stall."""
    rhythm = state.rhythm.held(now) if is_new and state.stalled_at is None else state.rhythm
    return state._replace(rhythm=rhythm.stepped(now, count), warned=False, expires_at=None)


def on_own_step(state: WatchState, now: float) -> WatchState:
    """Note the job's own step, where progress is declared. A stall that follows is a new stall."""
    return state._replace(own_step_at=now, reported=None, stalled_at=None)


def on_no_step(state: WatchState, now: float) -> WatchState:
    return state._replace(rhythm=state.rhythm.unchanged(now))


def on_hold(state: WatchState, now: float) -> WatchState:
    """Restart the timeout: time in which the job was paused, suspended or out of sight does not count."""
    return state._replace(progress_at=now, stalled_at=None, rhythm=state.rhythm.held(now))


def on_collectives(state: WatchState, now: float, timeout: float | None, left_s: float | None) -> WatchState:
    """Note the collectives' timeout, and the time that the most urgent pending collective has left."""
    state = state._replace(collective_timeout_s=timeout or state.collective_timeout_s)
    if left_s is not None:
        return state._replace(expires_at=now + left_s)
    # A collective that has timed out is no longer pending, so after a warning its time is kept.
    return state if state.warned else state._replace(expires_at=None)


def on_warning(state: WatchState, verdict: Verdict) -> WatchState:
    """Note a bundle that no timeout called for. If the job has stalled, it counts as that stall's bundle."""
    is_stalled = state.stalled_at is not None
    return state._replace(warned=True, reported=(verdict.state, verdict.cause) if is_stalled else state.reported)


def _on_stall(state: WatchState, now: float, verdict: Verdict) -> WatchState:
    stopped = verdict.cause == "stopped"
    if state.was_stopped and not stopped:
        state = on_hold(state, now)
    stalled_at = state.stalled_at or max(state.progress_at, now - (verdict.stalled_s or 0))
    # Once the job is continued, the time for which it was stopped must not pass for a pause of its own.
    rhythm = state.rhythm._replace(still_at=None) if stopped else state.rhythm
    return state._replace(was_stopped=stopped, stalled_at=stalled_at, rhythm=rhythm)


def on_verdict(
    settings: Settings,
    state: WatchState,
    now: float,
    verdict: Verdict,
    at_a_terminal: bool = False,
    in_loop: bool = True,
    timer_s: float | None = None,
) -> tuple[WatchState, Action]:
    """Return the new state, and what to do.

    `in_loop`: the job is still in the loop whose rhythm was learned. `timer_s`: a timer may end the stall then.
    """
    if verdict.state in ADVANCING:
        return on_progress(state, now)
    if verdict.state == "idle":
        return _end_stall(state if in_loop else on_hold(state, now), now)
    state = _on_stall(state, now, verdict)
    if timer_s is not None:
        return state._replace(timer_at=now + timer_s + _AFTER_TIMER_S), "none"
    # The first sign of declared progress may take a whole timeout to come.
    is_due = (is_a_deadlock(verdict) and not settings.declares_progress) or now >= due_at(settings, state)
    is_unusual = now >= unusual_at(settings, state) and (in_loop or verdict.state == "hung")
    if not (is_due or is_unusual):
        return state, "none"
    outcome = verdict.state, verdict.cause
    if is_due and settings.kill and may_kill(verdict, at_a_terminal):
        return state._replace(reported=outcome, warned=True), "kill" if state.reported == outcome else "report and kill"
    return state._replace(reported=state.reported or outcome, warned=True), "none" if state.reported else "report"
