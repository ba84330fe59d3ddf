"""When a fall in pace is reported, played through step times with a reading each second."""

import bisect
import itertools
import random

import pytest

from hangdoctor.model import StepSource
from hangdoctor.watch.jobs.paces import Paces
from hangdoctor.watch.policy.pace import Pace

TRAINING = StepSource("counter", "host", 1, function="train", name="step")


def steps(every_s, for_s):
    return [every_s] * round(for_s / every_s)


def readings(gaps_s):
    """Yields the time and the value of each reading that finds the counter changed."""
    ends, before = list(itertools.accumulate(gaps_s)), 0
    for now in range(int(ends[-1])):
        if (value := bisect.bisect(ends, now)) != before:
            yield now, (before := value)


def events(gaps_s, pace=None):
    pace = pace or Pace()
    return [(event, now) for now, value in readings(gaps_s) if (event := pace.add(now, value))]


@pytest.mark.parametrize(
    ("usual_s", "slow_s", "after_s", "within_s"),
    [(0.1, 0.2, 30, 40), (0.1, 2, 30, 45), (1, 2, 60, 45), (20, 45, 600, 320), (0.5, 1, 3600, 315)],
)
def test_half_the_pace_is_reported_once(usual_s, slow_s, after_s, within_s):
    pace = Pace()
    ((event, at),) = events(steps(usual_s, after_s) + steps(slow_s, 1000), pace)
    assert event == "fallen" and 30 <= at - after_s <= within_s
    assert pace.slowdown.usual_steps_per_s == pytest.approx(1 / usual_s, rel=0.1)
    assert pace.slowdown.steps_per_s == pytest.approx(1 / slow_s, rel=0.1)


@pytest.mark.parametrize(
    "gaps_s",
    [
        pytest.param([*steps(0.5, 60), 600, *steps(0.5, 60)], id="a first evaluation"),
        pytest.param([*steps(0.5, 60), *[40, *steps(0.5, 20)] * 8], id="frequent checkpoints"),
        pytest.param([*steps(0.5, 60), 90, 0.5, 60, 0.5, 30, *steps(0.5, 60)], id="several pauses in a row"),
        pytest.param(steps(3, 60) + steps(0.5, 300), id="a slow warm-up"),
        pytest.param(steps(0.01, 10) + steps(0.5, 300), id="a quick start"),
        pytest.param(steps(0.5, 60) + steps(0.75, 600), id="two thirds of the pace"),
        pytest.param(steps(0.5, 60) + steps(2, 20) + steps(0.5, 60), id="a short dip"),
        pytest.param(steps(0.5, 1800) + steps(2, 200) + steps(0.5, 60), id="a dip in a long run"),
        pytest.param((steps(1, 60) + steps(0.25, 90)) * 4, id="two phases"),
        pytest.param([random.Random(seed).expovariate(1) for seed in range(2000)], id="uneven steps"),
    ],
)
def test_what_is_no_slowdown(gaps_s):
    assert events(gaps_s) == []


def test_a_recovery_arms_it_again():
    gaps_s = (steps(0.5, 400) + steps(2, 220)) + steps(0.5, 900) + steps(2, 400)
    assert [event for event, _ in events(gaps_s)] == ["fallen", "recovered", "fallen"]


def test_after_an_hour_the_slower_pace_is_the_usual_one():
    pace = Pace()
    assert [event for event, _ in events(steps(1, 60) + steps(4, 4000), pace)] == ["fallen", "accepted"]
    assert pace.usual_steps_per_s == 0.25


def test_a_counter_that_begins_anew_in_each_epoch():
    pace = Pace()
    seen = [pace.add(now, value % 40) for now, value in readings(steps(0.5, 120) + steps(1.5, 120))]
    assert list(filter(None, seen)) == ["fallen"] and pace.slowdown.usual_steps_per_s == 2


def test_time_in_which_the_job_was_suspended_does_not_count():
    pace, seen = Pace(), []
    for now, value in readings(steps(1, 60) + [30, 1] * 10):
        if now > 60:
            pace.hold()
        seen.append(pace.add(now, value))
    assert not any(seen)


@pytest.mark.parametrize(
    ("other", "is_reported"),
    [
        (TRAINING, True),
        (StepSource("counter", "host", 1, function="evaluate", name="batch_idx"), False),
        (StepSource("collectives", "host", 1), False),
        (None, False),
    ],
    ids=["the step itself", "an evaluation's counter", "collectives", "declared progress"],
)
def test_only_the_jobs_own_step_has_a_say(other, is_reported):
    paces = Paces()
    seen = [paces.add_step(TRAINING, now, now) for now in range(300)]
    for now, value in readings(steps(1, 30) + steps(4, 150)):
        seen.append(paces.add_step(other, 300 + value, 300 + now) if other else paces.add_declared(1, 300 + now))
    assert any(seen) == is_reported


def test_declared_progress_counts_where_no_step_was_found():
    paces = Paces()
    assert "fallen" in [paces.add_declared(1, now) for now, _ in readings(steps(1, 30) + steps(4, 90))]
