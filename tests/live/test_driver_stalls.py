"""A driver is blamed only while it does not answer. Each watchdog has its own PIDs, so a wrong kill stays inside."""

import json
import signal
import sys
from pathlib import Path

import pytest

from hangdoctor.system import procfs
from tests.support import needs
from tests.support.harness import HANGDOCTOR, wait_for
from tests.support.watching import verdicts

FREEZER = Path("/sys/fs/cgroup/freezer")
CALL = "nvmlDeviceGetUtilizationRates"
OWN_PIDS = "unshare", "-npf", "--mount-proc", "--kill-child"
pytestmark = [needs.root, needs.cgroup_v1]

# It waits for one long kernel at nearly full power, so only the GPU's readings show that it is healthy.
HEALTHY = """
import ctypes, os
cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuInit(0)
cuda.cuCtxSetFlags(4)
with open("holder", "w") as holder:
    holder.write(f"process pid={os.getpid()} gpu=0 used=30000\\n")
cuda.standinLaunch(ctypes.c_double(10_000))
ready()
cuda.cuStreamSynchronize(None)
"""
WATCHED = """
"$0" train.py & job=$!
until [ -e go ]; do sleep 0.1; done
"$@" $job > verdicts 2> watch.log
status=$?
grep -qs '^State:.[RS]' /proc/$job/status && touch survived
exit $status
"""


def set_driver(lab, fault=""):
    gpu = "gpu name=A100 util=100 memutil=60 watts=370 limit=400 total=81920"
    (lab.folder / "next").write_text(f"driver version=570.86.15 {fault}\n{gpu}\n{lab.text('holder')}")
    (lab.folder / "next").rename(lab.folder / "devices")


@pytest.fixture
def freezer(gpu_lab):
    """A frozen control group. A query that joins it cannot be killed."""
    group = FREEZER / f"hangdoctor-{gpu_lab.mark[:8]}"
    group.mkdir()
    (group / "freezer.state").write_text("FROZEN")
    yield group
    (group / "freezer.state").write_text("THAWED")
    gpu_lab.close()
    wait_for(lambda: not (group / "tasks").read_text(), "the queries to end")
    group.rmdir()


def block(freezer, is_killable):
    return f"block={CALL}" if is_killable else f"block={CALL} freezer={freezer}/cgroup.procs"


def queries(lab):
    return {pid for pid, name in lab.own_processes().items() if name == "hangdoctor-nvml"}


def await_sigkill(lab, pid):
    wait_for(lambda: procfs.is_pending(int(pid), signal.SIGKILL), lambda: f"the query's SIGKILL:\n{lab.text()}")


def beside_the_job(lab, fault, script, *command):
    lab.write(HEALTHY)
    box = lab.start(*OWN_PIDS, "sh", "-c", script, sys.executable, *command)
    lab.wait_until_ready(still=False)
    set_driver(lab, fault)
    (lab.folder / "go").touch()
    return box


def watch_with_kill(lab, fault, timeout_s):
    watch = HANGDOCTOR, "watch", "--kill", "--once", "--json", "--timeout", timeout_s
    return beside_the_job(lab, fault, WATCHED, *watch)


@pytest.mark.parametrize("is_killable", [True, False])
def test_a_healthy_job_survives_a_driver_that_has_recovered(gpu_lab, freezer, is_killable):
    box = watch_with_kill(gpu_lab, block(freezer, is_killable), 30)
    first = wait_for(lambda: queries(gpu_lab), "the first query")
    if is_killable:
        wait_for(lambda: not first & queries(gpu_lab), "the query to be abandoned")
    else:
        await_sigkill(gpu_lab, min(first))
    set_driver(gpu_lab)
    (freezer / "freezer.state").write_text("THAWED")
    assert box.wait(150) == 5, gpu_lab.text("watch.log")
    (verdict,) = verdicts(gpu_lab)
    assert (verdict["state"], verdict["cause"]) == ("unknown", "gpu_kernel") and "92% of power" in str(verdict)
    assert (gpu_lab.folder / "survived").exists()


@pytest.mark.parametrize("is_killable", [True, False])
def test_a_driver_that_stays_stuck_is_reported_and_gets_no_pile_of_queries(gpu_lab, freezer, is_killable):
    watch_with_kill(gpu_lab, block(freezer, is_killable), 15)
    wait_for(lambda: gpu_lab.text("verdicts").endswith("\n"), lambda: gpu_lab.text("watch.log"), 150)
    verdict = verdicts(gpu_lab)[0]
    assert (verdict["state"], verdict["cause"]) == ("hung", "driver_stall") and CALL in verdict["summary"]
    gpu_lab.wait_for_text("SIGTERM to pid", "watch.log")
    assert len((freezer / "tasks").read_text().split()) == (0 if is_killable else 1)


def test_one_slow_call_is_a_gap_even_in_the_capture_that_met_it(gpu_lab, freezer):
    script = '"$0" train.py & until [ -e go ]; do sleep 0.1; done; "$@" $! > verdict'
    attach = HANGDOCTOR, "attach", "--window", 1, "--timeout", 0, "--json"
    box = beside_the_job(gpu_lab, block(freezer, is_killable=False), script, *attach)
    query = wait_for(lambda: (freezer / "tasks").read_text().strip(), "the query")
    set_driver(gpu_lab)
    await_sigkill(gpu_lab, query)
    (freezer / "freezer.state").write_text("THAWED")
    assert box.wait(60) == 5
    assert CALL in gpu_lab.text("verdict") and "driver_stall" not in gpu_lab.text("verdict")


def test_a_query_that_another_command_left_in_the_driver_is_named_and_not_joined(gpu_lab, freezer):
    set_driver(gpu_lab, block(freezer, is_killable=False))
    gpu_lab.start(*OWN_PIDS, "sh", "-c", '"$0" scan --json > first; "$0" scan --json > second; touch done', HANGDOCTOR)
    wait_for((gpu_lab.folder / "done").exists, gpu_lab.text)
    assert f"{CALL} never returned" in gpu_lab.text("first") and "an earlier query (pid" in gpu_lab.text("second")
    assert len((freezer / "tasks").read_text().split()) == 1
    set_driver(gpu_lab)
    assert json.loads(gpu_lab.run("scan", "--json").stdout)["notes"] == [], "outside, the driver itself is asked"
