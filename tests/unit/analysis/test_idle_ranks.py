"""A server's worker that waits for its next batch, while another waits for the GPU."""

import re

import pytest

import hangdoctor
from tests.support import recordings
from tests.support.logs import loaded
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


_EXECUTOR = "vllm/v1/executor/multiproc_executor.py"
_IDLE_WORKER = (
    'Process {0}: VLLM::Worker_TP{1}\nThread {0} (idle): "MainThread"\n'
    f"    dequeue (vllm/distributed/device_communicators/shm_broadcast.py:9)\n    worker_busy_loop ({_EXECUTOR}:9)\n"
)
_OUTPUT_THREAD = (
    'Thread 99 (idle): "WorkerAsyncOutputCopy"\n    synchronize (torch/cuda/streams.py:9)\n'
    f"    enqueue_output ({_EXECUTOR}:7)\n    async_output_busy_loop ({_EXECUTOR}:8)\n"
)


@pytest.mark.parametrize(("thread", "state", "cause"), [(_OUTPUT_THREAD, "unknown", "unknown"), ("", "idle", None)])
def test_in_pasted_stacks_an_idle_worker_is_not_blamed(tmp_path, thread, state, cause):
    verdict = hangdoctor.diagnose(loaded(tmp_path, _IDLE_WORKER.format(10, 0) + thread + _IDLE_WORKER.format(11, 1)))
    assert (verdict.state, verdict.cause, verdict.culprit.rank) == (state, cause, None)


def test_the_postable_bundle_still_names_the_rank_that_raised():
    check_verdict_survives(recordings.load(RAISED))
