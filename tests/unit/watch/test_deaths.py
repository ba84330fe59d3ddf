"""Which jobs that have ended get a bundle although no log shows a timeout."""

import pytest

from hangdoctor.model import Verdict
from hangdoctor.watch.policy.deaths import Death
from hangdoctor.watch.policy.decisions import WatchState
from hangdoctor.watch.policy.settings import Settings


def death(state="unknown", cause="queue_starved", waits_in="threading", seen_s=1, **facts):
    """A job with its errors in a pipe, which failed 20 s into a timed wait in its training loop."""
    verdict = Verdict(state=state, cause=cause, waits_in=waits_in, stalled_s=seen_s, summary="")
    return Death(verdict, 20, has_failed=True, was_in_loop=True, errors_are_unread=True)._replace(**facts)


UNDER_WATCH = {"state": "hung", "stalled_s": 70, "has_failed": None}


@pytest.mark.parametrize(
    ("facts", "gets_one"),
    [
        ({}, True),
        ({"has_failed": False}, False),
        ({"errors_are_unread": False}, False),
        ({"stalled_s": 3}, False),
        ({"state": "idle"}, False),
        ({"cause": "sleeping"}, False),
        ({"cause": "unknown", "waits_in": "none"}, False),
        ({"was_in_loop": False}, False),
        ({"was_in_loop": False, "seen_s": 15}, True),
        ({"errors_are_unread": False, "state": "hung", "stalled_s": 70}, True),
        (UNDER_WATCH, True),
        (UNDER_WATCH | {"state": "unknown"}, False),
        (UNDER_WATCH | {"stalled_s": 20}, False),
        (UNDER_WATCH | {"was_in_loop": False}, False),
        (UNDER_WATCH | {"errors_are_unread": False}, False),
    ],
)
def test_a_bundle_needs_a_stall_that_lasted_to_the_end(facts, gets_one):
    assert death(**facts).deserves_a_bundle() == gets_one


@pytest.mark.parametrize(("errors_are_unread", "check_at"), [(True, 18), (False, 85)])
def test_a_late_step_is_checked_early_and_once_where_no_log_would_tell(errors_are_unread, check_at):
    state = WatchState(Settings(), 0, 10, errors_are_unread=errors_are_unread).on_step(9, 1).on_step(10, 1)
    assert (state.next_check(10), state.next_check(20)) == (check_at, 95)
