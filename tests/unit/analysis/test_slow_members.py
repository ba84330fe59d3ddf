"""A member that takes slow steps keeps a job from being hung, whoever else in it is stopped."""

import pytest
from msgspec.structs import replace

from hangdoctor.model import SystemCall
from tests.unit import changes
from tests.unit.analysis.test_both_ends import IDLE, MEMBERS, WAITS_UNSEEN, connection, gist, job
from tests.unit.jobs import on, process, waiter


@pytest.mark.parametrize(("answers", "state"), [(1, "unknown"), (0, "hung")])
def test_a_thread_that_is_always_caught_in_the_same_request(answers, state):
    request = on("recvfrom", connection())
    worker = process(3, IDLE, waiter(line=3, call=request, wakes=True), parent=1)

    def seldom_answered(sample):
        return replace(sample, runs=min(sample.runs, 1 + answers)) if sample.call == request else sample

    capture = job(process(1, WAITS_UNSEEN), MEMBERS["stopped"], worker)
    assert gist(changes.each_sample(capture, seldom_answered))[0] == state


def test_the_pause_of_a_worker_with_none_of_the_users_code_is_awaited():
    pause = SystemCall("clock_nanosleep", timed=True, expires_s=40)
    worker = process(3, waiter("step site-packages/timetable.py", call=pause), parent=1)
    capture = job(process(1, WAITS_UNSEEN), MEMBERS["stopped"], worker)
    (host,) = capture.snapshots
    stacks = tuple(stack[:1] if stack[0].function == "step" else stack for stack in host.stacks)
    assert gist(replace(capture, snapshots=(replace(host, stacks=stacks),))) == ("unknown", "stopped", 2)
