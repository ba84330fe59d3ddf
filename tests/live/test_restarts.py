"""After a hang the run goes on: `run --restarts`, and torchrun's own restarts. Each test has PIDs of its own."""

import json
import os
import re
import sys

import pytest

from tests.support import needs, scenarios
from tests.support.harness import JOBS, members
from tests.support.watching import boxed

pytestmark = [needs.root, needs.programs("ip", "bash")]

# `train.py STEP...` hangs at the first of those steps in its first run, at the second in the next, and so on.
HANGS_AT = """
import os, sys, threading, time
with open("runs", "a") as runs:
    run = runs.tell()
    runs.write("x")
if os.path.exists("devices") and run == 0:
    import ctypes
    ctypes.CDLL("libcuda.so.1")
    with open("devices", "a") as devices:
        print(f"process pid={os.getpid()} gpu=0 used=30000", file=devices)
for step in range(20):
    time.sleep(0.05)
    if sys.argv[1 + run :][:1] == [str(step)]:
        threading.Event().wait()
sys.exit(int(os.environ.get("STATUS", 0)))
"""
RUN = "hangdoctor run --timeout 2 --kill --output-dir out"


def stored_verdicts(lab):
    return [json.loads(members(bundle)["verdict.json"]) for bundle in lab.bundles("out")]


@pytest.mark.parametrize(
    ("steps", "restarts", "status", "runs", "says"),
    [
        ("5 9", 2, 7, 3, "restart 2 of 2"),
        ("5 9 12", 1, 124, 2, "reached the limit of --restarts 1"),
        ("5 9 5 12", 9, 124, 3, "has happened again at step 5"),
    ],
    ids=["finishes", "used up", "same hang"],
)
def test_a_hung_job_is_started_again_with_a_bundle_for_each_hang(lab, steps, restarts, status, runs, says):
    lab.write(HANGS_AT)
    assert boxed(lab, f"STATUS=7 {RUN} --restarts {restarts} -- python train.py {steps}").wait(90) == status, lab.text()
    assert len(lab.text("runs")) == runs and says in lab.text(), lab.text()
    fingerprints = [verdict["fingerprint"] for verdict in stored_verdicts(lab)]
    assert len(fingerprints) == runs - (status != 124) and len(set(fingerprints)) == 1


def test_a_job_that_fails_by_itself_is_not_started_again(lab):
    lab.write(HANGS_AT)
    assert boxed(lab, f"STATUS=3 {RUN} --restarts 2 -- python train.py").wait(60) == 3 and lab.text("runs") == "x"


GPU = "driver version=570.86.15\ngpu util=0 memutil=0 watts=60 limit=400\n"


def test_the_restart_waits_until_the_gpus_memory_is_free(gpu_lab):
    gpu_lab.write(HANGS_AT)
    (gpu_lab.folder / "devices").write_text(GPU)
    box = boxed(gpu_lab, f"{RUN} --restarts 1 -- python train.py 5")
    gpu_lab.wait_for_text("GPU 0 still lists the job's pid")
    assert gpu_lab.text("runs") == "x"
    (gpu_lab.folder / "devices").write_text(GPU)
    assert box.wait(60) == 0 and gpu_lab.text("runs") == "xx", gpu_lab.text()


def test_sigterm_before_the_restart_calls_it_off(gpu_lab):
    gpu_lab.write(HANGS_AT)
    (gpu_lab.folder / "devices").write_text(GPU)
    waits = "until grep -q 'still lists' job.log; do sleep .05; done"
    script = f"{RUN} --restarts 1 -- python train.py 5 &\n{waits}; kill $!; wait $!"
    assert boxed(gpu_lab, script).wait(60) == 124 and gpu_lab.text("runs") == "x", gpu_lab.text()


def test_a_fault_of_the_hardware_is_not_tried_again(gpu_lab):
    script = f"{RUN} --restarts 3 -- python {JOBS}/gpus.py driver_does_not_answer"
    assert boxed(gpu_lab, script).wait(90) == 124, gpu_lab.text()
    assert "not started again: its cause, driver_stall" in gpu_lab.text(), gpu_lab.text()


# Rank 1 hangs at step 30 of the first run, or of every run. On SIGTERM it saves, and exits with the given status.
TWO_RANKS = """
import os, signal, sys, threading, time, torch, torch.distributed as dist
save_s, status, always = int(sys.argv[1]), int(sys.argv[2]), "always" in sys.argv
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
first = torch.load("checkpoint.pt")["step"] if os.path.exists("checkpoint.pt") else 0

def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with open("checkpoint.tmp", "wb") as file:
        time.sleep(save_s)
        torch.save({"step": step}, file)
    os.rename("checkpoint.tmp", "checkpoint.pt")
    os._exit(status)

if rank == 1:
    signal.signal(signal.SIGTERM, save)
    print("starting at step", first, flush=True)
for step in range(first, 60):
    if rank == 1 and step == 30 and (always or not first):
        threading.Event().wait()
    dist.all_reduce(torch.ones(1))
    time.sleep(0.05)
dist.destroy_process_group()
"""
TORCHRUN = "torchrun --nproc-per-node 2"


def starts(lab):
    return list(map(int, re.findall(r"(?m)^starting at step (\d+)", lab.text())))


def test_two_ranks_hang_save_for_12_s_and_finish_from_that_checkpoint(lab):
    lab.write(TWO_RANKS)
    box = boxed(lab, f"hangdoctor run --timeout 10 --kill --output-dir out --restarts 1 -- {TORCHRUN} train.py 12 0")
    assert box.wait(180) == 0 and starts(lab) == [0, 30], lab.text()
    (verdict,) = stored_verdicts(lab)
    assert (verdict["cause"], verdict["culprit"]["rank"]) == ("queue_starved", 1) and "SIGKILL" not in lab.text()


@pytest.mark.parametrize(
    "line",
    ["hangdoctor run {} -- {}", "{1} & job=$!; hangdoctor watch $job {0} && wait $job"],
    ids=["run", "watch"],
)
def test_torchrun_with_restarts_left_loses_only_its_ranks(lab, line):
    lab.write(TWO_RANKS)
    script = line.format("--timeout 10 --kill --output-dir out", f"{TORCHRUN} --max-restarts 1 train.py 1 1")
    assert boxed(lab, script).wait(180) == 0 and starts(lab) == [0, 30], lab.text()
    assert len(re.findall("SIGTERM to pid", lab.text())) == 2 and len(lab.bundles("out")) == 1, lab.text()


def test_the_watch_goes_on_after_torchruns_restart_and_gives_up_on_the_same_hang(lab):
    lab.write(TWO_RANKS)
    script = f"hangdoctor run --timeout 10 --kill --output-dir out -- {TORCHRUN} --max-restarts 5 train.py 1 1 always"
    assert boxed(lab, script).wait(180) == 124 and starts(lab) == [0, 30], lab.text()
    assert "torchrun's own restarts are not used, since the same hang" in lab.text() and len(lab.bundles("out")) == 2


def test_ranks_that_all_save_and_exit_with_0_do_not_pass_for_a_finished_job(lab):
    lab.write("import signal, sys, threading\nsignal.signal(15, lambda *_: sys.exit(0))\nthreading.Event().wait()")
    box = boxed(lab, f"hangdoctor run --timeout 10 --kill -- {TORCHRUN} --max-restarts 1 train.py")
    assert box.wait(120) == 124 and "torchrun has not started its ranks again" in lab.text(), lab.text()


SAVES_THEN_HANGS = """
import os, sys, threading, time
os.makedirs(os.path.dirname(sys.argv[1]))
for step in range(10**9):
    time.sleep(0.1)
    if step == 60:
        open(sys.argv[1], "w").write("weights")
    if step == 100:
        ready()
        threading.Event().wait()
"""


def test_a_watchdog_knows_the_steps_since_a_checkpoint_that_has_none_in_its_name(lab):
    lab.write(SAVES_THEN_HANGS)
    assert boxed(lab, f"{RUN} -- python train.py runs/a/last.ckpt").wait(90) == 124
    checkpoint = stored_verdicts(lab)[0]["checkpoint"]
    assert checkpoint["path"].endswith("runs/a/last.ckpt") and checkpoint["age_s"] > 5
    assert 30 <= checkpoint["steps_since"] <= 50 and "last checkpoint" in lab.text()


@pytest.mark.parametrize(
    ("path", "steps"),
    [("out/checkpoint-60/model.safetensors", 40), ("../elsewhere/step_60.pt", 40), ("out/epoch_3.pt", None)],
)
def test_attach_takes_the_step_from_a_checkpoints_name(lab, path, steps):
    (work := lab.folder / "work").mkdir()
    code = SAVES_THEN_HANGS.replace("time.sleep(0.1)", "").replace("ready()", "open('../ready.0', 'w')")
    lab.write(code)
    job = lab.start(sys.executable, "../train.py", path, f"--out={(work / path).parent}", cwd=work)
    lab.wait_until_ready()
    checkpoint = lab.attach(job)["checkpoint"]
    assert (checkpoint["path"], checkpoint["steps_since"]) == (os.path.normpath(work / path), steps)


def test_a_checkpoint_from_before_the_job_is_not_its_own(lab):
    (lab.folder / "last.ckpt").write_text("weights")
    os.utime(lab.folder / "last.ckpt", (1e9, 1e9))
    assert lab.attach(lab.script("import threading\nready()\nthreading.Event().wait()"))["checkpoint"] is None


@pytest.mark.parametrize("name", ["locks.two_locks", "threads.search_that_never_narrows", "threads.retries_for_ever"])
def test_two_runs_of_one_hang_have_one_fingerprint(lab, name):
    fingerprints = set()
    for _ in range(2):
        job = scenarios.start(lab, name)
        fingerprints.add(lab.attach(job)["fingerprint"])
        job.kill()
        for marker in lab.folder.glob("ready.*"):
            marker.unlink()
    assert len(fingerprints) == 1 and None not in fingerprints
