"""What is kept of a job that dies with its output in a pipe, whose checkpoint is named, and what a kill waits for."""

import contextlib
import subprocess
import sys
import time

import pytest

import hangdoctor
from hangdoctor.watch.actions.response import Responder
from hangdoctor.watch.follower import Follower
from hangdoctor.watch.jobs.kept_reader import READER
from hangdoctor.watch.jobs.local_job import LocalJob
from hangdoctor.watch.policy import deaths, decisions
from hangdoctor.watch.policy.settings import Settings
from tests.support import needs
from tests.support.harness import ROOT, wait_for
from tests.support.watching import boxed

WAITS_FOR_A_BATCH = """import os, queue, time
ready()
for step in range(10**9):
    if os.path.exists("stall"):
        queue.Queue().get(timeout=600)
    time.sleep(0.05)
"""


def test_a_job_that_dies_waiting_with_its_output_in_a_pipe_gets_a_bundle(lab, monkeypatch):
    for module in (deaths, decisions):
        monkeypatch.setattr(module, "LEAST_LIMIT_S", 0)
    job = lab.script(WAITS_FOR_A_BATCH, still=False, stderr=subprocess.PIPE)
    settings = Settings(output_dir=str(lab.folder))
    follower = Follower(LocalJob([job.pid], 0), settings, Responder(settings))
    tracker = follower.tracker

    def tick_until(condition, what):
        wait_for(lambda: follower.tick() or time.sleep(0.1) or condition(), what)

    with contextlib.closing(READER):
        tick_until(lambda: tracker.steps.is_settled and tracker.state.rhythm.changes, "its step")
        (lab.folder / "stall").touch()
        tick_until(lambda: tracker.stall and tracker.diagnose(tracker.stall).verdict.culprit.line == 6, "a check")
        job.kill()
        job.wait()
        follower.ended(has_failed=True, exit_status=-9)
    (bundle,) = lab.bundles()
    verdict = lab.verdict("analyze", bundle)
    assert (verdict["ended"], verdict["culprit"]["line"], hangdoctor.load(bundle).history.exit_status) == (True, 6, -9)


SAVES = """import os, sys, threading
os.makedirs(sys.argv[1], exist_ok=True)
with open(f"{sys.argv[1]}/{sys.argv[2]}.pt", "w") as file:
    file.write("weights")
open(f"ready.{sys.argv[2]}", "w")
threading.Event().wait()
"""


@pytest.mark.parametrize(("folder", "own"), [("runs/b", "runs/a/first.pt"), ("runs/a", None)], ids=["its own", "ours"])
def test_another_runs_newer_checkpoint_is_not_the_jobs(lab, folder, own):
    command = lab.write(SAVES)
    job = lab.start(*command, "runs/a", "first")
    lab.wait_until_ready(1)
    lab.start(*command, folder, "second")
    lab.wait_until_ready(2)
    checkpoint = lab.attach(job, window=0)["checkpoint"]
    assert (checkpoint and checkpoint["path"]) == (own and str(lab.folder / own))


@needs.root
@needs.programs("ip")
def test_a_kill_does_not_wait_for_a_busy_webhook_and_keeps_its_status_when_told_to_end(lab):
    script = f"""{sys.executable} {ROOT}/tests/support/chat_hook.py 3128 429:30 > posts &
until [ -e listening ]; do sleep .05; done
sleep infinity & job=$!
export http_proxy=http://127.0.0.1:3128 no_proxy=
hangdoctor watch $job --timeout 1 --kill --webhook http://hook.test/a & dog=$!
wait $job
until grep -q 'exits once' job.log; do sleep .05; done
kill $dog
wait $dog"""
    assert (boxed(lab, script).wait(90), len(lab.text("posts").splitlines())) == (124, 1), lab.text()
