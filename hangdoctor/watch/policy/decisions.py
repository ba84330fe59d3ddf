"""When to check, when to report and when to kill. The caller gives the time, and what was seen."""

from typing import Literal, NamedTuple

from hangdoctor.model import Cause, State, Verdict
from hangdoctor.watch.policy.pace import Pace
from hangdoctor.watch.policy.rhythm import LEAST_LIMIT_S, Rhythm
from hangdoctor.watch.policy.settings import Settings

_CHECKS_PER_TIMEOUT = 4
_TIMEOUTS_FOR_A_STEP = 3
# Time for a check and its bundle, before a collective's own timeout.
_LEAST_LEAD_S, _MOST_LEAD_S = 6.0, 60.0
_CHECKS_IN_LEAD = 3
_HELD_UP_S, _TEARDOWN_S = 1.0, 60.0
_AFTER_TIMER_S = 0.5
_NEVER = float("inf")

ADVANCING, STALLED = ("progressing", "slow"), ("hung", "unknown")
Action = Literal["none", "recovered", "report", "report and kill", "kill"]


class Status(NamedTuple):
    """What the metrics show of a job."""

    state: State
    cause: Cause | None
    step: int | None
    progress_at: float
    timeout_s: float
    bundles: int
    steps_per_s: float | None = None
    usual_steps_per_s: float | None = None
    has_slowed: bool = False

    def with_pace(self, pace: Pace | None) -> "Status":
        if pace is None:
            return self
        has_slowed = pace.slowdown is not None
        return self._replace(
            state="slow" if has_slowed and self.state == "progressing" else self.state,
            steps_per_s=pace.steps_per_s,
            usual_steps_per_s=pace.usual_steps_per_s,
            has_slowed=has_slowed,
        )


def may_kill(verdict: Verdict, at_a_terminal: bool) -> bool:
    if verdict.state != "hung" or verdict.confidence == "low":
        return False
    return verdict.cause != "stopped" and not (verdict.cause == "prompt" and at_a_terminal)


def is_a_deadlock(verdict: Verdict) -> bool:
    """Return whether the verdict needs no timeout. A dead rank does need one: its launcher gets to act first."""
    return verdict.proven and verdict.cause in ("lock_cycle", "lock_abandoned")


class WatchState(NamedTuple):
    settings: Settings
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
    calls_stopped_at: float | None = None
    """Set while the ranks finish no collective: when that was noticed, or the last check of all ranks since."""
    check_s: float = 0
    """How long the last check of all ranks took."""
    timer_at: float | None = None
    """When the job's timer that may end the stall will have fired."""
    has_declared: bool = False
    own_step_at: float = 0
    """Where progress is declared, when the job's own step was last seen to change. Silence counts only from then."""
    errors_are_unread: bool = False
    """The job's stderr is no file. If it dies of a timeout of its own, only a check from before then can show why."""

    def learned_limit_s(self) -> float | None:
        return self.rhythm.limit_s if self.settings.learns else None

    def timeout_s(self) -> float:
        """Return the timeout that `--kill` waits for. Learning can only lengthen it."""
        return max(self.settings.timeout_s, self.learned_limit_s() or 0)

    def due_at(self) -> float:
        has_begun = self.has_declared if self.settings.declares_progress else self.has_progressed
        grace_ends = self.began + (0 if has_begun else self.settings.grace_s)
        still_since = max(self.stalled_at or self.progress_at, self.own_step_at)
        return max(still_since + self.timeout_s(), grace_ends)

    def unusual_at(self) -> float:
        """Return when the stall will be far outside the job's rhythm."""
        limit_s, stepped_at = self.learned_limit_s(), self.rhythm.last_at
        if limit_s is None or stepped_at is None:
            return _NEVER
        # Other work that was seen since the last step, such as a validation, is no part of the stall.
        still_since = stepped_at if self.progress_at <= stepped_at else self.stalled_at or _NEVER
        return max(still_since, self.own_step_at) + limit_s

    def report_at(self) -> float:
        return min(self.due_at(), self.unusual_at())

    def step_overdue_at(self) -> float:
        """Return when an unchanged step is reported, whatever else moves. A first validation may take minutes."""
        rhythm = self.rhythm
        if rhythm.last_at is None or self.warned or not rhythm.changes:
            return _NEVER
        allowed_s = _TIMEOUTS_FOR_A_STEP * (self.learned_limit_s() or self.settings.timeout_s)
        return rhythm.last_at + max(allowed_s, self.settings.timeout_s, rhythm.unusual_s)

    def _lead_s(self) -> float:
        theirs_s = self.collective_timeout_s or _NEVER
        wanted_s = max(_LEAST_LEAD_S, theirs_s / 4, _CHECKS_IN_LEAD * self.check_s)
        return min(wanted_s, theirs_s * 0.6, _MOST_LEAD_S)

    def time_to_notice_s(self) -> float:
        """Return how long a collective may be pending before the check for its bundle must begin."""
        return (self.collective_timeout_s or _NEVER) - self._lead_s()

    def recount_s(self) -> float:
        """Return how often to count finished collectives. Two counts, and the wait for a check, fit into that time."""
        return self.time_to_notice_s() / 6

    def last_chance_at(self) -> float:
        """Return when a check must begin, for its bundle to come before a pending collective ends the job."""
        return _NEVER if self.expires_at is None or self.warned else self.expires_at - self._lead_s()

    def races_a_collective(self) -> bool:
        """Return whether a collective may time out before the watchdog does, whose timeout may begin a check late."""
        ours_s = self.timeout_s() * (1 + 1 / _CHECKS_PER_TIMEOUT)
        return self.time_to_notice_s() < ours_s

    def ranks_are_held_up(self, now: float) -> bool:
        """Return whether the ranks are in a collective that will time out first, or in the teardown that follows."""
        if self.expires_at is None or not self.races_a_collective():
            return False
        return _HELD_UP_S - (self.collective_timeout_s or 0) <= now - self.expires_at < _TEARDOWN_S

    def some_ranks_wait(self, now: float) -> bool:
        """Return whether a collective was seen pending and none has finished since, whatever the step does."""
        return self.calls_stopped_at is not None and now < (self.expires_at or -_NEVER) + _TEARDOWN_S

    def collective_check_at(self, since: float) -> float:
        """Return when to check for a collective that may have been pending ever since `since`."""
        is_at_risk = self.races_a_collective() or self.calls_stopped_at is not None
        if self.warned or not is_at_risk:
            return _NEVER
        unchecked_since = since if self.calls_stopped_at is None else min(since, self.calls_stopped_at)
        return min(self.last_chance_at(), unchecked_since + max(1.0, self.time_to_notice_s() / 2))

    def next_check(self, since: float) -> float:
        """Return when the next check is due. `since` is the end of the last check, or the last sign of progress."""
        regular_at = since + self.settings.timeout_s / _CHECKS_PER_TIMEOUT
        times = [regular_at, self.due_at(), self.step_overdue_at(), self.timer_at or _NEVER]
        limit_s, stepped_at = self.learned_limit_s(), self.rhythm.last_at
        if limit_s and stepped_at is not None and not self.reported:
            # A check halfway lengthens the window. Checks grow rarer while the job works without stepping.
            halfway = max(stepped_at, self.progress_at) + max(limit_s / 2, (self.progress_at - stepped_at) / 2)
            times += [halfway, self.unusual_at()]
        if self.errors_are_unread and stepped_at is not None:
            times.append(stepped_at + max(LEAST_LIMIT_S, self.rhythm.unusual_s))
        soonest = min(when for when in times if when > since)
        return min(soonest, self.collective_check_at(max(since, stepped_at or 0)))

    def next_routine_check(self, now: float, in_loop: bool, is_declared: bool) -> float:
        """Return when to check even without a stall. That is often at first, until the ranks and their step appear."""
        age_s = now - self.began
        if is_declared:
            return now + 3 * age_s
        return now + (3 if in_loop else 1) * min(age_s, self.settings.timeout_s)

    def _end_stall(self, now: float) -> tuple["WatchState", Action]:
        fresh = self._replace(progress_at=now, reported=None, was_stopped=False, stalled_at=None)
        return fresh, "recovered" if self.reported else "none"

    def on_progress(self, now: float) -> tuple["WatchState", Action]:
        return self._replace(has_progressed=True)._end_stall(now)

    def on_step(self, now: float, count: int, is_new: bool = False) -> "WatchState":
        """Count steps. If the counter is newly found, the time before it was no pause, unless a check saw a stall."""
        rhythm = self.rhythm.held(now) if is_new and self.stalled_at is None else self.rhythm
        state = self._replace(rhythm=rhythm.stepped(now, count))
        return state if self.some_ranks_wait(now) else state._replace(warned=False, expires_at=None)

    def on_count_of_calls(self, now: float, have_stopped: bool) -> "WatchState":
        return self._replace(calls_stopped_at=(self.calls_stopped_at or now) if have_stopped else None)

    def on_check_of_all(self, now: float, took_s: float) -> "WatchState":
        return self._replace(check_s=took_s, calls_stopped_at=None if self.calls_stopped_at is None else now)

    def on_own_step(self, now: float) -> "WatchState":
        """Note the job's own step, where progress is declared. A stall that follows is a new stall."""
        return self._replace(own_step_at=now, reported=None, stalled_at=None)

    def on_no_step(self, now: float) -> "WatchState":
        return self._replace(rhythm=self.rhythm.unchanged(now))

    def on_hold(self, now: float) -> "WatchState":
        """Restart the timeout: time in which the job was paused, suspended or out of sight does not count."""
        return self._replace(progress_at=now, stalled_at=None, rhythm=self.rhythm.held(now))

    def on_collectives(self, now: float, timeout: float | None, left_s: float | None) -> "WatchState":
        """Note the collectives' timeout, and the time that the most urgent pending collective has left."""
        state = self._replace(collective_timeout_s=timeout or self.collective_timeout_s)
        if left_s is not None:
            return state._replace(expires_at=now + left_s)
        # A collective that has timed out is no longer pending, so after a warning its time is kept.
        return state if state.warned else state._replace(expires_at=None)

    def on_warning(self, verdict: Verdict) -> "WatchState":
        """Note a bundle that no timeout called for. If the job has stalled, it counts as that stall's bundle."""
        is_stalled = self.stalled_at is not None
        return self._replace(warned=True, reported=(verdict.state, verdict.cause) if is_stalled else self.reported)

    def _on_stall(self, now: float, verdict: Verdict) -> "WatchState":
        stopped = verdict.cause == "stopped"
        state = self.on_hold(now) if self.was_stopped and not stopped else self
        stalled_at = state.stalled_at or max(state.progress_at, now - (verdict.stalled_s or 0))
        # Once the job is continued, the time for which it was stopped must not pass for a pause of its own.
        rhythm = state.rhythm._replace(still_at=None) if stopped else state.rhythm
        return state._replace(was_stopped=stopped, stalled_at=stalled_at, rhythm=rhythm)

    def on_verdict(
        self,
        now: float,
        verdict: Verdict,
        at_a_terminal: bool = False,
        in_loop: bool = True,
        timer_s: float | None = None,
    ) -> tuple["WatchState", Action]:
        """Return the new state, and what to do.

        `in_loop`: the job is still in the loop whose rhythm was learned. `timer_s`: a timer may end the stall then.
        """
        if verdict.state in ADVANCING:
            return self.on_progress(now)
        if verdict.state == "idle":
            return (self if in_loop else self.on_hold(now))._end_stall(now)
        state = self._on_stall(now, verdict)
        if timer_s is not None:
            return state._replace(timer_at=now + timer_s + _AFTER_TIMER_S), "none"
        # The first sign of declared progress may take a whole timeout to come.
        is_due = (is_a_deadlock(verdict) and not self.settings.declares_progress) or now >= state.due_at()
        is_unusual = now >= state.unusual_at() and (in_loop or verdict.state == "hung")
        if not (is_due or is_unusual):
            return state, "none"
        outcome = verdict.state, verdict.cause
        if is_due and self.settings.kill and may_kill(verdict, at_a_terminal):
            action: Action = "kill" if state.reported == outcome else "report and kill"
            return state._replace(reported=outcome, warned=True), action
        return state._replace(reported=state.reported or outcome, warned=True), "none" if state.reported else "report"
