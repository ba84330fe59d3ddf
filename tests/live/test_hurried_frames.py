"""What a default attach has no time for is left out in a way that can be compared, and is made up for if need be."""

import math
import signal

import pytest

import hangdoctor
from hangdoctor.observe.cpython.pyspy import find_py_spy
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.probe import sampling
from hangdoctor.observe.probe.messages import Request, Update, joined
from hangdoctor.system import procfs

JOB = """
import time
epoch = 2
class Trainer:
    def __init__(self):
        self.step, self.samples, self.text = 5, [{"id": at} for at in range(500)], "x" * 5000
    def fit(self, loss=0.5):
        while self.samples and self.text and self.step + epoch + loss:
            ready()
            time.sleep(600)
Trainer().fit()
"""


def sampled(pid, number, began, seconds):
    request = Request(
        Member(pid, procfs.stat(pid).started), number, began, True, frozenset(), find_py_spy(), b"", True, {}
    )
    parts = sampling.sample_process(request._replace(loop_state_s=seconds))
    return joined([part for part in parts if isinstance(part, Update)])


def test_a_hurried_frame_has_the_same_digests_and_is_read_in_full_once_there_is_time(lab, monkeypatch):
    monkeypatch.setattr(sampling, "_probes", {})
    pid = lab.script(JOB).pid
    hurried, whole = (
        sampled(pid, *sample).threads[0].sample.frame_states[0] for sample in ((0, 0, 0), (1, 0, math.inf))
    )
    assert hurried.hurried and hurried.unread and not whole.hurried
    assert {part.name for part in hurried.parts} == {"loss", "epoch", "self.step"}
    assert set(hurried.parts) < set(whole.parts)


def test_a_kept_worker_sends_the_environment_to_each_capture_so_that_its_secrets_are_removed(lab, monkeypatch):
    monkeypatch.setattr(sampling, "_probes", {})
    pid = lab.script(JOB, env={"HF_TOKEN": "made-up-secret"}).pid
    for began in (0, 10):
        assert ("HF_TOKEN", "made-up-secret") in sampled(pid, 0, began, math.inf).variables


WAKES = """
import signal
signal.signal(signal.SIGUSR1, lambda *_: None)
for step in range(10):
    print("step", step, flush=True)
    ready()
    signal.pause()
"""


def test_a_kept_worker_reads_a_sleepers_variables_again_only_once_it_has_run(lab, monkeypatch):
    monkeypatch.setattr(sampling, "_probes", {})
    job = lab.script(WAKES)
    first, asleep = (sampled(job.pid, 0, began, math.inf).threads[0].sample.frame_states for began in (0, 10))
    job.send_signal(signal.SIGUSR1)
    lab.wait_for_text("step 1")
    woken = sampled(job.pid, 0, 20, math.inf).threads[0].sample.frame_states
    assert asleep == first and woken != first


MANY_TASKS = """
import asyncio, sys
async def handle(event):
    await event.wait()
async def main():
    event = asyncio.Event()
    tasks = [asyncio.create_task(handle(event)) for _ in range(2000)]
    await asyncio.sleep(0)
    for step in range(10**9):
        ready()
        await (asyncio.sleep(0.05) if sys.argv[1] == "works" else event.wait())
asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("how", "states", "tasks"), [("works", ("progressing", "slow"), 257), ("waits", ("hung",), 2001)]
)
def test_of_very_many_tasks_a_few_show_progress_but_a_hang_needs_all(lab, how, states, tasks):
    job = lab.script(MANY_TASKS, how, still=how == "waits")
    verdict = lab.verdict("attach", job.pid, "--timeout", 0, "--full")
    (snapshot,) = hangdoctor.load(lab.folder / verdict["bundle"]).snapshots
    assert verdict["state"] in states and len(snapshot.processes[0].tasks) == tasks
