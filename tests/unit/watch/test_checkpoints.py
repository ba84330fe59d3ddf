"""A checkpoint is the job's own only on evidence, and a constant is not its step."""

import pytest

from hangdoctor.knowledge.names import is_step_counter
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
