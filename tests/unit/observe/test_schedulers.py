"""Which of a shared cluster's processes are whose."""

import pytest

from hangdoctor.knowledge.scheduler_rows import place_of
from hangdoctor.model import PoolMember, Process
from hangdoctor.observe.job.scheduler_members import without_other_jobs

LOGS = "/tmp/ray/session_2026-01-02_03-04-05_678901_42/logs/"
ID = "5a" * 28
OF_A_WORKER = ["raylet.out", f"python-core-worker-{ID}_7.log", f"worker-{ID}-02000000-7.out"]


@pytest.mark.parametrize(
    ("command", "logs", "part", "job"),
    [
        ("python job.py", [f"python-core-driver-01000000{'f' * 48}_5.log"], "client", "01000000"),
        ("ray::Learner.update", OF_A_WORKER, "worker", "02000000"),
        ("ray::IDLE", [*OF_A_WORKER[:2], f"worker-{ID}-ffffffff-7.out"], "worker", None),
        ("/lib/ray/core/src/ray/raylet/raylet --port=0", ["raylet.out"], "node", None),
        ("python -u /lib/ray/_private/log_monitor.py", OF_A_WORKER, "daemon", None),
    ],
)
def test_a_process_is_placed_by_its_command_and_its_logs(command, logs, part, job):
    assert place_of(command.split(), [LOGS + log for log in logs]) == (PoolMember("ray", part, job), LOGS)


def test_reading_a_clusters_log_makes_no_member():
    assert place_of(["tail", "-f", "raylet.out"], [LOGS + "raylet.out"]) is None


CLUSTER = [
    Process(1, pool=PoolMember("ray", "node")),
    Process(2),
    Process(3, 2, pool=PoolMember("ray", "client", "01")),
    Process(4, 1, pool=PoolMember("ray", "worker", "01")),
    Process(5, pool=PoolMember("ray", "client", "02")),
    Process(6, 1, pool=PoolMember("ray", "worker", "02")),
    Process(7, 6),
    Process(8, 1, pool=PoolMember("ray", "worker")),
]


@pytest.mark.parametrize(
    ("target", "outsiders"),
    [(2, [5, 6, 7]), (3, [5, 6, 7]), (4, [5, 6, 7]), (6, [3, 4]), (7, [3, 4]), (1, []), (8, [])],
)
def test_other_jobs_are_outsiders(target, outsiders):
    assert [process.pid for process in without_other_jobs(CLUSTER, [target]) if not process.in_job] == outsiders
