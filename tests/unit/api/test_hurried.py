"""A capture that had no time for some variables can show that a job is healthy, and nothing else."""

from dataclasses import dataclass

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.api import hurried
from hangdoctor.api.diagnosis import Outlook
from hangdoctor.api.patience import Patience, Source, next_gap_s, watch_until_known
from hangdoctor.errors import JobEndedError
from hangdoctor.model import FrameState, Party
from hangdoctor.observe.recorder import Options
from tests.support import recordings
from tests.unit.builder import RISING, SAME, SAMPLES, capture, thread

TRAINS = "for step in range(10**9):\n    train(samples)\n    time.sleep(0.1)"
FILLS = "while True:\n    results.append(next_result())\n    time.sleep(0.1)"
POLLS = "while not state.is_ready:\n    time.sleep(0.1)"
COUNTS_ITS_POLLS = "while worker.is_alive():\n    total += 1\n    time.sleep(0.1)"
SPINS = "while not state.is_ready:\n    side = 1 - side"


@dataclass
class in_a_hurry(thread):
    samples: range = range(SAMPLES)

    def state(self, index):
        whole = super().state(index)
        if index not in self.samples:
            return whole
        return replace(whole, unread="the rest of its many variables", hurried=True, instructions=(), parties=())


def aged(whole):
    """Captures are joined only where a process has its age."""
    (host,) = whole.snapshots
    return replace(whole, snapshots=(replace(host, processes=(replace(host.processes[0], age_s=100),)),))


def with_each_sample(whole, change):
    (host,) = whole.snapshots
    (process,) = host.processes
    threads = tuple(replace(old, samples=tuple(map(change, old.samples))) for old in process.threads)
    return replace(whole, snapshots=(replace(host, processes=(replace(process, threads=threads),)),))


def watched(first, again):
    """The state, and the options of each further capture. `again` is that capture, or the error that comes instead."""
    asked = []

    def capture_again(options):
        asked.append(options)
        if isinstance(again, BaseException):
            raise again
        return aged(again)

    patience = Patience(timeout_s=0)
    result = watch_until_known(aged(first), Source(capture_again), patience.first_options(Options(3)), patience)
    return hangdoctor.diagnose(result).state, [(options.window_s, options.hurried) for options in asked]


def test_a_rising_step_needs_no_other_variable():
    first = capture(TRAINS, in_a_hurry([2], {"step": RISING}, doing="running"))
    assert watched(first, AssertionError()) == ("progressing", [])


def test_progress_that_is_only_in_a_container_is_found_by_a_capture_that_takes_its_time():
    state, asked = watched(capture(FILLS, in_a_hurry([3])), capture(FILLS, thread([3], {"results": RISING})))
    assert state in ("progressing", "slow") and asked == [(3, False)]


def test_a_hang_is_found_by_a_capture_that_takes_its_time():
    first, again = (capture(POLLS, kind([2], {"state.is_ready": SAME})) for kind in (in_a_hurry, thread))
    assert watched(first, again) == ("hung", [(3, False)])


def test_a_proven_deadlock_is_not_read_again():
    whole = recordings.load("locks.two_locks")
    partial = (FrameState(0, "work", unread="the rest of its many variables", hurried=True),)
    first = with_each_sample(whole, lambda sample: replace(sample, frame_states=partial))
    assert hurried.lacks_evidence(first)
    assert watched(first, AssertionError()) == ("hung", [])


@pytest.mark.parametrize("instead", [KeyboardInterrupt(), JobEndedError("It has ended.", "Stop.")])
def test_no_hang_rests_on_what_was_read_in_a_hurry(instead):
    assert watched(capture(POLLS, in_a_hurry([2], {"state.is_ready": SAME})), instead)[0] == "unknown"


@pytest.mark.parametrize(
    ("source", "main"),
    [
        (COUNTS_ITS_POLLS, in_a_hurry([3], {"total": RISING}, parties=(Party("process", 7),))),
        (SPINS, in_a_hurry([1, 2], {"side": [0, 0, 0, 1, 1]}, doing="running")),
    ],
)
def test_a_change_that_may_belong_to_a_wait_does_not_pass_for_progress(source, main):
    def state_of(capture):
        return hangdoctor.diagnose(capture).state

    first = capture(source, main)
    assert state_of(first) in ("progressing", "slow")
    assert not hurried.is_healthy_regardless(first, state_of)


@pytest.mark.parametrize(
    ("samples", "wakes", "lacks"),
    [(range(1), True, False), (range(3), True, True), (range(4), False, False), (range(5), False, True)],
)
def test_later_samples_make_up_for_hurried_ones(samples, wakes, lacks):
    assert hurried.lacks_evidence(capture(POLLS, in_a_hurry([2], wakes=wakes, samples=samples))) is lacks


@pytest.mark.parametrize(
    ("patience", "options", "hurries"),
    [
        (Patience(), Options(), True),
        (Patience(watches_on=False), Options(), False),
        (Patience(), Options(deadline_s=10), False),
        (Patience(), Options(pause=True), False),
    ],
)
def test_only_a_capture_that_can_be_made_again_hurries(patience, options, hurries):
    assert patience.first_options(options).hurried is hurries


@pytest.mark.parametrize(
    ("outlook", "notices_wakeups", "gaps"),
    [
        (Outlook(50, False, False, ((1, 1),)), True, [12, 36, 36]),
        (Outlook(50, False, False, ((1, 1),)), False, [8, 16, 16]),
        (Outlook(50, False, False, ()), True, [8, 16, 16]),
        (Outlook(None, False, False, ((1, 1),)), True, [8, 16, 16]),
    ],
)
def test_captures_are_rarest_where_a_wakeup_would_be_noticed(outlook, notices_wakeups, gaps):
    assert [next_gap_s(gap_s, outlook, notices_wakeups) for gap_s in (4, *gaps[:-1])] == gaps
