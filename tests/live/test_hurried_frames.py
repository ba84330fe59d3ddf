"""A frame that there is no time for gives the numbers that it names, and a later sample makes up for it."""

import math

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
