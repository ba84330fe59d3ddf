"""A checkpoint is the job's own only on evidence, and a constant is not its step."""

import os
import time

import pytest

from hangdoctor.knowledge.names import is_step_counter
from hangdoctor.model import Process
from hangdoctor.observe.files import checkpoints
from hangdoctor.observe.files.checkpoint_owners import Traces, paths_in

HERE = "/home/ann/repo"
SAVED = "runs/a/checkpoint-500/model.safetensors"


def is_tied(path, arguments="", log="", writing=()):
    being_written = frozenset(f"{HERE}/{file}" for file in writing)
    traces = Traces(HERE, paths_in(arguments.split(), HERE), paths_in([log], HERE), being_written)
    return traces.lead_to(f"{HERE}/{path}")


@pytest.mark.parametrize(
    ("path", "own", "anothers"),
    [
        (SAVED, {"arguments": "--output_dir runs/a"}, {"arguments": "--output_dir runs/b"}),
        (SAVED, {"arguments": f"out={HERE}/runs/a/"}, {"arguments": f"out={HERE}/runs"}),
        (SAVED, {"log": "Saving to ./runs/a/checkpoint-500."}, {"log": "Saving to ./runs/a/checkpoint-50."}),
        (SAVED, {"writing": ["runs/a/tb/events"]}, {"writing": ["runs/ab/tb/events", "runs/all.log"]}),
        ("v_3/checkpoints/step=5.ckpt", {"log": "saved 'v_3/checkpoints/step=5.ckpt'"}, {"writing": ["v_2/events"]}),
        ("checkpoints/last.pt", {"arguments": "--save checkpoints"}, {"writing": ["train.log"]}),
        ("last.pt", {"arguments": "--save=last.pt"}, {"arguments": f". .. {HERE}", "writing": ["train.log"]}),
    ],
)
def test_what_ties_a_checkpoint_to_a_job(path, own, anothers):
    assert (is_tied(path, **own), is_tied(path, **anothers), is_tied(path)) == (True, False, False)


OURS, ONLY_THE_NEWEST = ("runs/a/step_5.pt", True), ("runs/b/step_900.pt", False)


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ("--output_dir runs/a", OURS),
        ("+train.ckpt_dir=runs/a/", OURS),
        ("--resume runs/b --outdir runs/a", OURS),
        ("--init-from=runs/b/step_900.pt runs/a", OURS),
        ("--data_dir runs/a", ONLY_THE_NEWEST),
        ("--output_dir runs/c", ONLY_THE_NEWEST),
        ("--output_dir runs", ONLY_THE_NEWEST),
        ("", ONLY_THE_NEWEST),
    ],
)
def test_the_search_where_another_run_has_saved_last(tmp_path, monkeypatch, arguments, found):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpoints, "_MOST_S", 600)
    monkeypatch.setattr(checkpoints, "traces_of_others", lambda job, owner: {})
    for (path, _), ahead_s in ((OURS, 10), (ONLY_THE_NEWEST, 20)):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text("weights")
        os.utime(path, (time.time() + ahead_s,) * 2)
    job = [Process(os.getpid(), command=("python", "train.py", *arguments.split()), python="3.12")]
    *_, last = checkpoints.find_newest(checkpoints.search_for(job, ()))
    assert (os.path.relpath(last.path), last.is_own) == found


@pytest.mark.parametrize(
    ("counter", "constant"),
    [
        ("step", "READY_AT_STEP"),
        ("GLOBAL_STEP", "STEPS"),
        ("self.step", "self.HANG_STEP"),
        ("TRAINER.global_step", "fail_at_step"),
        ("format_step", "stop_step"),
        ("epoch", "unfreeze_after_epoch"),
    ],
)
def test_a_constant_is_no_step(counter, constant):
    assert (is_step_counter(counter), is_step_counter(constant)) == (True, False)
