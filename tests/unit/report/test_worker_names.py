"""What a job's workers are called."""

import pytest
from msgspec.structs import replace

import hangdoctor
from hangdoctor.postable import postable
from tests.unit.jobs import job, on, process, waiter

POOL, LOADER = "worker multiprocessing/pool.py", "_worker_loop torch/utils/data/_utils/worker.py"
PARENT = {"command": ("python", "train.py"), "worker_name": "Process-1"}


def stopped_child(*frames, name="python", **record):
    parent, parents_threads = process(1, waiter(call=on("wait4", child=2)), **PARENT)
    child, threads = process(2, waiter(*frames, state="T"), sample={"state": "T"}, parent=1, **PARENT | record)
    return job((replace(parent, name="python"), parents_threads), (replace(child, name=name), threads))


@pytest.mark.parametrize(
    ("frames", "record", "called"),
    [
        ([POOL], {"worker_name": "ForkPoolWorker-3"}, "pool worker 3 (pid 2)"),
        ([POOL], {"worker_name": "SpawnProcess-1:12"}, "pool worker 12 (pid 2)"),
        ([POOL], {"worker_name": "LokyProcess-4"}, "pool worker 4 (pid 2)"),
        ([POOL], {"worker_name": None}, "a pool worker (pid 2)"),
        ([LOADER], {"worker_name": "Process-1:4", "worker_number": 0}, "DataLoader worker 0"),
        ([LOADER], {}, "a DataLoader worker"),
        ([], {"worker_name": "writer"}, "process writer (pid 2)"),
        ([], {"worker_name": "Process-1:2"}, "Process-1:2 (pid 2)"),
        ([], {"name": "VLLM::Worker", "worker_name": "VllmWorker-0"}, "VLLM::Worker (pid 2)"),
        ([], {"name": "ray::Model"}, "ray::Model (pid 2)"),
        ([], {"command": ("python", "-u", "tools/encode.py")}, "encode.py (pid 2)"),
        pytest.param([], {}, "pid 2", id="a plain fork inherits its name and its script"),
    ],
)
def test_a_worker_is_called_by_its_role(frames, record, called):
    capture = stopped_child(*frames, **record)
    verdict = hangdoctor.diagnose(capture)
    assert verdict.summary == f"{called} was stopped by a signal"
    assert hangdoctor.diagnose(postable(capture, verdict)).summary == verdict.summary


def test_a_name_made_from_the_jobs_data_is_not_passed_on():
    capture = stopped_child(worker_name="scan-of-Ingeborg")
    assert "Ingeborg" in hangdoctor.diagnose(capture).summary
    assert "Ingeborg" not in repr(postable(capture, hangdoctor.diagnose(capture)))
