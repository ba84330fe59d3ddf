"""The policy under `--timeout auto`, played through drawn step times in a second-by-second simulation."""

from hypothesis import given
from hypothesis import strategies as st

from hangdoctor.model import StepSource, Verdict
from hangdoctor.watch.policy import decisions
from hangdoctor.watch.policy.finished_calls import FinishedCalls
from hangdoctor.watch.policy.rhythm import Rhythm
from hangdoctor.watch.policy.settings import Settings

AUTO = Settings(learns=True, kill=True)
HUNG = Verdict(state="hung", cause="socket_wait", confidence="medium", stalled_s=1, summary="")
CHECK_S = 2
QUICK = st.lists(st.floats(0.01, 0.4), min_size=1, max_size=20)


def lasting(gaps, seconds):
    """These times between steps, repeated."""
    return gaps * int(seconds / sum(gaps) + 1)


def play(gaps, then_s=0, settings=AUTO, collective_timeout_s=None):
    """The worst case, in which every check finds the job hung. Returns each action, timed from the last step."""
    steps, at = [], 0.0
    for gap in gaps:
        steps.append(at := at + gap)
    state, now, since, seen, actions = decisions.WatchState(settings, 0, 0), 0.0, 0.0, 0, []
    state = state.on_collectives(0, collective_timeout_s, None)

    def has_stepped():
        nonlocal state, since, seen
        before = seen
        while seen < len(steps) and steps[seen] <= now:
            seen += 1
        if seen == before:
            state = state.on_no_step(now)
            return False
        state, since = state.on_step(now, seen - before).on_progress(now)[0], now
        return True

    while (now := now + 1) < at + then_s and not (actions and "kill" in actions[-1][0]):
        if has_stepped() or now < state.next_check(since):
            continue
        since = now = now + CHECK_S
        if has_stepped():
            continue
        if collective_timeout_s:
            left_s = collective_timeout_s - (now - (steps[seen - 1] if seen else 0))
            state = state.on_collectives(now, collective_timeout_s, left_s)
        state, action = state.on_verdict(now, HUNG)
        if action == "none" and now >= state.last_chance_at():
            state, action = state.on_warning(HUNG), "report"
        if action != "none":
            actions.append((action, now - at))
    return actions


@given(QUICK, st.floats(30, 200))
def test_a_quick_job_has_its_one_bundle_within_15_s_and_is_killed_after_5_minutes(gaps, seconds):
    (first, reported_s), (second, killed_s) = play(lasting(gaps, seconds), then_s=400)
    assert (first, second) == ("report", "kill") and 8 <= reported_s < 15 and 300 <= killed_s < 310


@given(QUICK, st.floats(1, 280), st.lists(st.tuples(st.floats(1, 100), st.floats(0, 1.5)), max_size=6))
def test_a_pause_like_one_that_was_seen_is_never_reported(gaps, pause_s, later):
    times = [*lasting(gaps, 3), pause_s]
    for seconds, share in later:
        times += [*lasting(gaps, seconds), pause_s * share]
    assert play(times) == []


@given(QUICK, st.floats(1, 1000), st.floats(0, 1.2))
def test_a_pause_that_had_its_bundle_has_no_second(gaps, pause_s, share):
    times = [*lasting(gaps, 30), pause_s, *lasting(gaps, 30), pause_s * share, *lasting(gaps, 5)]
    assert [at for _, at in play(times, settings=Settings(learns=True)) if at > -(pause_s * share + 20)] == []


@given(st.lists(st.floats(0.01, 2), max_size=7))
def test_while_it_knows_nothing_it_waits_5_minutes(gaps):
    ((action, at),) = play(gaps, then_s=500)
    assert action == "report and kill" and 300 <= at <= 380


@given(st.lists(st.floats(0.01, 60), min_size=1, max_size=40))
def test_whatever_the_steps_nothing_is_killed_within_5_minutes(gaps):
    assert all(at >= 300 for action, at in play(gaps, then_s=500) if "kill" in action)


@given(QUICK, st.floats(20, 300))
def test_a_fixed_timeout_keeps_its_meaning(gaps, timeout_s):
    ((action, at),) = play(lasting(gaps, 60), then_s=500, settings=Settings(timeout_s=timeout_s))
    assert action == "report" and timeout_s <= at <= 1.25 * timeout_s + 3 * CHECK_S


@given(QUICK, st.floats(12, 400))
def test_the_one_bundle_comes_before_a_collectives_timeout(gaps, theirs_s):
    ((action, at),) = play(lasting(gaps, 10), then_s=500, settings=Settings(), collective_timeout_s=theirs_s)
    assert action == "report" and theirs_s * 0.4 <= at < theirs_s


def steady(rhythm, start, seconds):
    for now in range(start, start + seconds):
        rhythm = rhythm.stepped(now, 4)
    return rhythm


def test_it_learns_the_pace():
    rhythm = steady(Rhythm(), 0, 30)
    assert (rhythm.pace_s, rhythm.longest_pause_s, rhythm.limit_s) == (0.25, 1, 8)


def test_time_that_the_watchdog_did_not_see_is_no_pause():
    assert steady(Rhythm(), 0, 30).stepped(100, 280).limit_s == 8
    assert steady(Rhythm(), 0, 30).held(50).unchanged(99).stepped(100, 1).limit_s == 8


def test_an_outage_adds_at_most_5_minutes_and_is_forgotten_after_a_day():
    rhythm = steady(Rhythm(), 0, 30).unchanged(7228).stepped(7229, 1)
    assert rhythm.limit_s == 7200 + 300
    assert steady(rhythm, 7230, 86400).limit_s == 8


def test_outside_its_loop_only_a_hung_job_is_reported_early():
    state, busy = (
        decisions.WatchState(AUTO, 0, 29, rhythm=steady(Rhythm(), 0, 30)),
        Verdict(state="unknown", summary=""),
    )
    cases = (busy, True), (busy, False), (HUNG, False)
    found = [state.on_verdict(40, seen, in_loop=in_loop)[1] for seen, in_loop in cases]
    assert found == ["report", "none", "report"]


def test_a_step_that_has_not_changed_is_overdue_after_three_timeouts_and_once():
    state = decisions.WatchState(AUTO, 0, 29, rhythm=steady(Rhythm(), 0, 30))
    assert state._replace(settings=Settings(timeout_s=10)).step_overdue_at() == 29 + 30
    assert state.step_overdue_at() == 29 + 300
    assert state.on_warning(HUNG).step_overdue_at() == float("inf")


RANK = StepSource("collectives", "node", 7)


def play_steps(timeout_s, last_call_at, check_s=1.0):
    """One rank steps every second, whatever the others do. Returns when the checks began, and the bundles were due."""
    state = decisions.WatchState(AUTO, 0, 0).on_collectives(0, timeout_s, None).on_check_of_all(0, check_s)
    calls, now, checks, bundles = FinishedCalls(), 0.0, [], []
    timed_out_at = last_call_at + timeout_s
    while (now := now + 1) < min(timed_out_at + 20, 5000):
        if now >= calls.counted_at + state.recount_s() or state.some_ranks_wait(now):
            count = int(min(now, last_call_at)) + (now >= timed_out_at)
            counts = {RANK: count} if now < timed_out_at + 2 else {}
            state = state.on_count_of_calls(now, calls.have_stopped(counts, now, state.warned))
        state = state.on_step(now, 1).on_progress(now)[0]
        if now < state.next_check(now):
            continue
        checks.append(now)
        now += check_s
        left_s = timed_out_at - now if now < timed_out_at else None
        state = state.on_check_of_all(now, check_s).on_collectives(now, timeout_s, left_s)
        if now >= state.last_chance_at():
            state = state.on_warning(HUNG)
            bundles.append(now)
    # A job that dies with no warning standing would get a second bundle.
    assert state.warned == bool(bundles)
    return checks, bundles


@given(st.integers(30, 1800), st.floats(1, 500), st.floats(0.5, 4))
def test_one_bundle_comes_before_the_timeout_of_ranks_that_wait_for_one_that_steps(timeout_s, last_call_at, check_s):
    _, (bundle_at,) = play_steps(timeout_s, last_call_at, check_s)
    assert timeout_s * 0.4 <= bundle_at - last_call_at < timeout_s - check_s / 2


@given(st.integers(30, 1800))
def test_a_job_that_steps_and_finishes_collectives_is_not_checked_for_their_timeout(timeout_s):
    assert play_steps(timeout_s, last_call_at=float("inf")) == ([], [])
