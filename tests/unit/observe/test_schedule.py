"""A window's samples keep to its end, and its workers to their time."""

from types import SimpleNamespace

import pytest

from hangdoctor.observe.cpython.state.allowance import Allowance
from hangdoctor.observe.cpython.tasks import thinning
from hangdoctor.observe.recorder import Options, schedule
from hangdoctor.observe.recorder.kept_workers import KeptWorkers

TIMES = Options(3).sample_times()


def starts(takes_s, hurried=True):
    """Of each sample that is taken, if each takes that long."""
    now_s, taken = 0, []
    for index in range(len(TIMES)):
        start_s = schedule.start_of(index, TIMES, now_s, takes_s if hurried and index else 0)
        if start_s is not None:
            taken.append(max(now_s, start_s))
            now_s = taken[-1] + takes_s
    return taken


@pytest.mark.parametrize("hurried", [True, False])
def test_a_small_job_gets_every_sample_at_its_time(hurried):
    assert starts(0.05, hurried) == TIMES


@pytest.mark.parametrize("takes_s", [0.15, 0.3, 0.45, 0.6, 0.8, 1.0])
def test_the_last_of_slow_samples_ends_with_a_hurried_window(takes_s):
    assert 3 <= starts(takes_s)[-1] + takes_s <= 3.21


@pytest.mark.parametrize("takes_s", [0.3, 1.0, 5.0])
def test_a_named_window_is_watched_to_its_end(takes_s):
    assert starts(takes_s, hurried=False)[-1] >= 3


def test_three_samples_are_taken_however_slow():
    assert starts(5.0) == [0, 5, 10]


def test_a_capture_that_joins_others_takes_three_samples():
    assert Options(1, watched_s=8).sample_times() == [0, 0.25, 1]


def test_an_allowance_counts_only_the_time_inside_it_even_of_a_read_that_fails():
    allowance = Allowance(3, clock=iter([0, 2, 100, 101]).__next__)
    with allowance.spending():
        pass
    assert not allowance.is_spent
    with pytest.raises(OSError), allowance.spending():
        raise OSError
    assert allowance.is_spent


def test_only_tasks_that_repeat_many_others_are_left_out():
    assert not thinning.left_out(dict.fromkeys(range(1999), "waits"))
    assert thinning.left_out(dict.fromkeys(range(5000), "waits") | {5000: "works"}) == set(range(256, 5000))


class FakeWorker:
    def __init__(self):
        self.child, self.is_closed = SimpleNamespace(deadline=0), False

    def close(self):
        self.is_closed = True


def test_workers_are_lent_again_with_the_new_deadline_until_they_are_closed():
    kept = KeptWorkers()
    with kept.lent(FakeWorker, 10) as first, kept.lent(FakeWorker, 10) as second:
        assert first is not second
    with kept.lent(FakeWorker, 20) as third, kept.lent(FakeWorker, 20) as fourth:
        assert (third, fourth, third.child.deadline, third.is_closed) == (first, second, 20, False)
    kept.close()
    assert first.is_closed and second.is_closed


def test_an_interrupted_worker_is_not_lent_again():
    kept = KeptWorkers()
    with pytest.raises(KeyboardInterrupt), kept.lent(FakeWorker, 10) as first:
        raise KeyboardInterrupt
    with kept.lent(FakeWorker, 10) as second:
        assert first.is_closed and second is not first
