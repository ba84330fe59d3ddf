"""The watchdog's policy, which is a pure function."""

import pytest

from hangdoctor.errors import UsageError
from hangdoctor.model import Verdict
from hangdoctor.watch.policy import decisions
from hangdoctor.watch.policy.settings import Settings, seconds


def verdict(state="hung", cause="socket_wait", confidence="medium", proven=False, stalled_s=1e6):
    return Verdict(state=state, cause=cause, confidence=confidence, proven=proven, stalled_s=stalled_s, summary="")


HUNG, MOVING, IDLE, STOPPED = verdict(), verdict("progressing", None), verdict("idle", None), verdict(cause="stopped")


def actions(events, **settings):
    memory, found = decisions.WatchState(Settings(timeout_s=100, **settings), 0, 0), []
    for now, seen in events:
        memory, action = memory.on_verdict(now, seen)
        found.append(action)
    return found


def test_one_stall_is_one_report_and_recovery_arms_it_again():
    events = [(50, HUNG), (100, HUNG), (500, HUNG), (600, MOVING), (650, HUNG), (700, HUNG)]
    assert actions(events) == ["none", "report", "none", "recovered", "none", "report"]


def test_the_timeout_runs_from_when_the_stall_is_known_to_have_begun():
    events = [(10, MOVING), (35, verdict(stalled_s=5)), (110, HUNG), (130, HUNG)]
    assert actions(events) == ["none", "none", "none", "report"]


def test_an_idle_server_never_fires_and_its_idle_time_does_not_count():
    assert actions([(1000, IDLE), (1050, HUNG)]) == ["none", "none"]


def test_grace_ends_at_the_first_progress():
    assert actions([(500, HUNG), (1000, HUNG)], grace_s=1000) == ["none", "report"]
    assert actions([(10, MOVING), (110, HUNG)], grace_s=1000) == ["none", "report"]


def test_a_proven_deadlock_fires_at_once_but_a_dead_rank_waits():
    assert actions([(1, verdict(cause="lock_cycle", proven=True))], grace_s=1000) == ["report"]
    assert actions([(1, verdict(cause="rank_exited", proven=True))]) == ["none"]


@pytest.mark.parametrize("spared", [STOPPED, verdict(confidence="low"), verdict("unknown")])
def test_what_is_reported_but_never_killed(spared):
    assert actions([(100, spared), (200, spared)], kill=True) == ["report", "none"]


def test_a_prompt_is_killed_only_where_nobody_can_answer():
    assert decisions.may_kill(verdict(cause="prompt"), at_a_terminal=False)
    assert not decisions.may_kill(verdict(cause="prompt"), at_a_terminal=True)


def test_time_spent_stopped_does_not_count():
    assert actions([(90, STOPPED), (1000, HUNG), (1100, HUNG)], kill=True) == ["none", "none", "report and kill"]


def test_checks_are_spread_and_one_falls_on_the_timeout():
    memory = decisions.WatchState(Settings(timeout_s=100), 0, 0)
    assert [memory.next_check(now) for now in (0, 90, 100)] == [25, 100, 125]


def test_durations():
    assert [seconds(text, "x") for text in ("90", "90s", "5m", "1h30m", "0.5", " 2 MIN", 3)] == [
        90,
        90,
        300,
        5400,
        0.5,
        120,
        3,
    ]
    for text in ("", "-1", "5 parsecs", "nan", "m", "1h30", "1m30", "1.2.3"):
        with pytest.raises(UsageError):
            seconds(text, "x")


def test_ranks_are_held_up_until_the_job_that_timed_out_has_had_time_to_end():
    settings = Settings()
    pending = decisions.WatchState(settings, 0, 0).on_collectives(100, 40, 40)
    assert [pending.ranks_are_held_up(now) for now in (100.5, 102, 139)] == [False, True, True]
    assert not pending.on_collectives(110, 40, None).ranks_are_held_up(110)
    timed_out = pending._replace(warned=True).on_collectives(141, 40, None)
    assert [timed_out.ranks_are_held_up(now) for now in (141, 300)] == [True, False]
    assert not timed_out.on_step(141, 1).ranks_are_held_up(141)


def test_a_timer_of_the_jobs_is_awaited_before_the_bundle():
    settings, waiting = Settings(timeout_s=100, kill=True), verdict("unknown", confidence="low")
    state, action = decisions.WatchState(settings, 0, 0).on_verdict(100, waiting, timer_s=12)
    assert action == "none" and 112 < state.next_check(100) < 114
    assert state.on_verdict(113, HUNG)[1] == "report and kill"


def test_silence_counts_only_from_the_jobs_own_last_step():
    state = decisions.WatchState(Settings(timeout_s=100, heartbeat="beat"), 0, 10, has_declared=True)
    assert [known.due_at() for known in (state, state.on_own_step(70))] == [110, 170]


def test_until_a_named_sign_is_seen_neither_a_proof_nor_the_jobs_own_progress_cuts_the_wait_short():
    deadlock = verdict(cause="lock_cycle", proven=True)
    events = [(10, MOVING), (11, deadlock), (500, deadlock), (1000, deadlock)]
    assert actions(events, heartbeat="beat", grace_s=1000) == ["none", "none", "none", "report"]
