"""`--kill` gives a job the time to save its work. Each test has PIDs of its own."""

import pytest

from tests.support import needs
from tests.support.harness import wait_for
from tests.support.watching import boxed

pytestmark = [needs.root, needs.programs("ip", "bash")]

# `train.py HOW SECONDS` hangs, and on SIGTERM saves for that long. Only rank 0 does, as is usual.
SAVES = """
import os, signal, socket, subprocess, sys, threading, time
how, seconds = sys.argv[1], int(sys.argv[2])

def each_second():
    for second in range(seconds):
        yield second
        time.sleep(1)

def one_file():
    with open("checkpoint", "wb", buffering=0) as file:
        for _ in each_second(): file.write(b"x")

def shards():
    for second in each_second():
        with open(f"shard{second}", "wb") as file: file.write(bytes(100_000))

def upload():
    sink = subprocess.Popen("cat > /dev/null", shell=True, stdin=subprocess.PIPE)
    for _ in each_second(): os.write(sink.stdin.fileno(), bytes(1 << 20))

def thinks():
    time.sleep(seconds)

def logs():
    for second in each_second(): print("still here", flush=True)

def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK", "0")) == "0":
        globals()[how]()
        open("saved", "w").close()
    os._exit(1)

if "loader" in sys.argv:
    import torch
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
    next(batches)
if "dog" in sys.argv:
    import hangdoctor
    hangdoctor.Watchdog(2, kill=True, kill_grace="1s").start()
signal.signal(signal.SIGTERM, save)
open(f"ready.{os.getpid()}", "w").close()
threading.Event().wait()
"""


def kill(lab, job, flags="", ranks=1):
    lab.write(SAVES)
    ready = f"until [ $(ls | grep -c ^ready) = {ranks} ]; do sleep .05; done"
    assert boxed(lab, f"{job} &\n{ready}; hangdoctor watch $! --timeout 1 --kill {flags}").wait(150) == 124, lab.text()
    return (lab.folder / "saved").exists()


def test_the_default_grace_outlasts_a_save_that_writes_nothing_for_a_while(lab):
    assert kill(lab, "python train.py thinks 8") and "SIGKILL" not in lab.text(), lab.text()


@pytest.mark.parametrize("how", ["one_file", "shards", "upload"])
def test_a_job_that_is_still_writing_gets_more_than_its_grace(lab, how):
    assert kill(lab, f"python train.py {how} 8", "--kill-grace 2") and "still writing" in lab.text(), lab.text()


@pytest.mark.parametrize(("how", "grace"), [("thinks", 2), ("logs", 2), ("one_file", 0)])
def test_any_other_is_killed_after_its_grace(lab, how, grace):
    assert not kill(lab, f"python train.py {how} 100", f"--kill-grace {grace}")
    assert "SIGKILL" in lab.text() and "still writing" not in lab.text(), lab.text()


def test_a_job_that_writes_for_ever_is_killed_at_the_bound(lab):
    code = """import subprocess, sys, time, os
from hangdoctor.system import procfs
from hangdoctor.watch.jobs import killing
job = subprocess.Popen([sys.executable, "train.py", "one_file", "999"])
while not os.path.exists(f"ready.{job.pid}"): time.sleep(0.05)
killing.MOST_SAVING_S = 2
killing.end(lambda: [procfs.stat(job.pid)] if job.poll() is None else [], [], 1, print)
assert job.wait() == -9
"""
    lab.write(SAVES)
    lab.write(code, "kill.py")
    assert boxed(lab, "python kill.py").wait(60) == 0 and "still writing" in lab.text(), lab.text()


def test_a_watchdog_object_has_a_grace_too(lab):
    lab.write(SAVES)
    assert boxed(lab, "python train.py thinks 100 dog").wait(25) == 137, lab.text()


def test_a_dataloaders_worker_does_not_die_in_the_middle_of_the_save(lab):
    assert kill(lab, "python train.py thinks 3 loader") and "SIGKILL" not in lab.text(), lab.text()


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nproc-per-node 2 train.py one_file 35",
        pytest.param(
            "mpirun --allow-run-as-root --oversubscribe -n 2 python train.py one_file 6", marks=needs.programs("mpirun")
        ),
    ],
    ids=["torchrun", "mpirun"],
)
def test_a_launchers_own_sigkill_does_not_cut_the_save_short(lab, launcher):
    assert kill(lab, launcher, ranks=2) and "pausing the launcher" in lab.text(), lab.text()


@needs.programs("mpirun")
def test_a_paused_launcher_goes_on_if_the_watchdog_dies(lab):
    lab.write(SAVES)
    script = """mpirun --allow-run-as-root -n 1 python train.py one_file 999 & job=$!
until ls ready.* 2>/dev/null; do sleep .05; done
hangdoctor watch $job --timeout 1 --kill & dog=$!
until [ -e checkpoint ]; do sleep .05; done
kill -KILL $dog
while [ -e /proc/$job/exe ]; do sleep .05; done; echo the launcher has ended"""
    boxed(lab, script)
    wait_for(lambda: "the launcher has ended" in lab.text(), lab.text)
