"""A probe is bounded by whether it gets on, and not by the clock."""

import contextlib
import time

import pytest

from hangdoctor.system.child import Child
from hangdoctor.system.spawn import Program
from tests.support import slow_start


@pytest.fixture
def run(monkeypatch):
    def run(variable, seconds, deadline_s):
        monkeypatch.setenv(variable, str(seconds))
        program = Program("hangdoctor-test", slow_start.__name__)
        with contextlib.closing(Child(program, 0.6, time.monotonic() + deadline_s)) as child:
            return child.run(slow_start.probe)

    return run


def test_one_that_computes_is_waited_for(run):
    assert run("START_COMPUTES_S", 2, 90).values == ["answered"]


def test_one_that_is_blocked_is_abandoned(run):
    assert run("START_SLEEPS_S", 600, 90).stalled


def test_the_deadline_still_holds(run):
    assert run("START_COMPUTES_S", 600, 2.5).cut_short


@pytest.mark.parametrize(("cpu_s", "rivals", "stalls"), [(0.3, 5, False), (600, 0, True)])
def test_an_operation_is_not_charged_for_its_time_in_the_queue_for_a_cpu(cpu_s, rivals, stalls):
    with contextlib.closing(Child(Program("hangdoctor-test", slow_start.__name__), 1, time.monotonic() + 90)) as child:
        outcome = child.run(slow_start.computes, cpu_s, rivals)
    assert (outcome.stalled, outcome.values) == (stalls, [] if stalls else ["answered"])
