"""A job whose wait is going to end is never called hung, and its stuck twin is: a sample of the generated waits."""

import pytest

from tests.benchmarks.waits import EXPECTED, KINDS, diagnose, label_error
from tests.support import needs, wait_programs

SEED = 1426  # its first twelve have a wide variety of parts
SAMPLE = range(12)
MISSED_TWINS = {1: "unknown: its poll reads the clock, and the loop around it has no counter"}


def _pair(index):
    return wait_programs.pair(SEED, index, period=5 + index % 3 / 2)


@pytest.mark.parametrize("index", SAMPLE)
@needs.time
def test_generated_healthy_wait(lab, index):
    program, _ = _pair(index)
    verdict = diagnose(lab, program)
    assert verdict["state"] in EXPECTED["healthy"], (program.parts, verdict["summary"])


@pytest.mark.parametrize("index", SAMPLE)
@needs.time
def test_generated_twin(lab, index):
    _, program = _pair(index)
    verdict = diagnose(lab, program, "--timeout", 3)
    if index in MISSED_TWINS and verdict["state"] == "unknown":
        pytest.xfail(MISSED_TWINS[index])
    assert verdict["state"] == "hung", (program.parts, verdict["summary"])


@pytest.mark.parametrize("index", [220, 278], ids=["a selector only times out", "an asyncio Event gets new waiters"])
@needs.time
def test_a_wait_that_is_only_begun_again_is_hung(lab, index):
    _, program = wait_programs.pair(1231, index, period=5)
    verdict = diagnose(lab, program, "--timeout", 3)
    assert verdict["state"] == "hung", (program.parts, verdict["summary"])


SUPERVISES = """
import logging, multiprocessing, threading, time
def note():
    while True:
        time.sleep(0.5)
        logging.warning("still alive")
threading.Thread(target=note, daemon=True).start()
fork, step = multiprocessing.get_context("fork"), 0
stop = fork.Event()
while step < 10**6:
    trial = fork.Process(target=stop.wait)
    trial.start()
    ready()
    trial.join(4)
    if trial.is_alive():
        trial.kill()
        trial.join()
    step += 1
"""


def test_a_parent_that_awaits_a_new_child_in_each_step_is_not_hung(lab):
    verdict = lab.attach(lab.script(SUPERVISES, still=False), window=6)
    assert verdict["state"] in ("unknown", "progressing", "slow"), verdict["summary"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("index", SAMPLE[:6])
def test_healthy_programs_step_and_twins_do_not(desk, index, kind):
    assert label_error(desk, SEED, index, kind) is None


def test_a_seed_and_an_index_give_one_pair_of_valid_programs():
    for index in range(100):
        healthy, twin = wait_programs.pair(SEED, index)
        assert (healthy, twin) == wait_programs.pair(SEED, index)
        assert (healthy.source, healthy.helper) != (twin.source, twin.helper), twin.parts
        for source in (healthy.source, healthy.helper, twin.source, twin.helper):
            compile(source, "job.py", "exec")
