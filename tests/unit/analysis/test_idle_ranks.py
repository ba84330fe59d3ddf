"""A server's worker that waits for its next batch, while another waits for the GPU."""

import re

import pytest

import hangdoctor
from tests.support import recordings
from tests.support.posting import check_verdict_survives
from tests.unit import worker_jobs
from tests.unit.worker_jobs import KERNEL, RAISED, with_log, with_second_gpu, without


def _from_another_namespace(lines):
    return [re.sub(r"pid=\d+", "pid=7", line) for line in lines]


def _on_both_ranks(lines):
    return [*lines, *(line.replace("Worker_TP1", "Worker_TP0") for line in _from_another_namespace(lines))]


CASES = {
    "its GPU is idle": (lambda: with_second_gpu(KERNEL, utilization=0), "hung", "rank_mismatch", 1),
    "its GPU works": (worker_jobs.with_a_working_gpu, "unknown", "gpu_kernel", 1),
    "no GPU was read": (worker_jobs.with_unread_gpus, "unknown", "unknown", None),
    "it raised, and its log is a pipe": (lambda: without(RAISED, logs=()), "hung", "rank_mismatch", 1),
    "it raised, and no GPU was read": (lambda: without(RAISED, driver=None), "unknown", "rank_exited", 1),
    "it raised, and queued a later step": (lambda: with_second_gpu(RAISED, utilization=100), "hung", "rank_exited", 1),
    "it raised in a container": (lambda: with_log(RAISED, _from_another_namespace), "hung", "rank_exited", 1),
    "both raised alike": (lambda: with_log(RAISED, _on_both_ranks), "hung", "rank_mismatch", 1),
}


@pytest.mark.parametrize("name", CASES)
def test_its_gpu_and_its_log_tell_whether_it_made_the_call(name):
    capture, *expected = CASES[name]
    verdict = hangdoctor.diagnose(capture())
    assert [verdict.state, verdict.cause, verdict.culprit.rank] == expected


def test_the_postable_bundle_still_names_the_rank_that_raised():
    check_verdict_survives(recordings.load(RAISED))
