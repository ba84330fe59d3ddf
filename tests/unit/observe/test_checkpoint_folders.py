"""A run is not credited with the checkpoint of another run that was started in the same folder."""

import os
import time

import pytest

from hangdoctor.model import Process
from hangdoctor.observe.files import checkpoints

OURS, THEIRS = "runs/a/step_5.pt", "runs/b/step_900.pt"


@pytest.fixture
def newest(tmp_path, monkeypatch):
    """Return a search of this process's folder, in which the other run has saved last."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpoints, "_MOST_S", 600)
    for path, ahead_s in ((OURS, 10), (THEIRS, 20)):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text("weights")
        os.utime(path, (time.time() + ahead_s,) * 2)

    def search(arguments):
        command = ("python", "train.py", *arguments.replace("HERE", str(tmp_path)).split())
        wanted = checkpoints.search_for([Process(os.getpid(), command=command, python="3.12")])
        _, *found = checkpoints.find_newest(wanted)
        return os.path.relpath(found[0].path) if found else None

    return search


@pytest.mark.parametrize(
    "arguments",
    [
        "--output_dir runs/a",
        "--save-dir=runs/a/",
        "--outdir HERE/runs/a --resume HERE/runs/b",
        "--trainer.default_root_dir ./runs/a",
        "+train.ckpt_dir=runs/a",
    ],
)
def test_only_the_folder_that_the_job_saves_in_is_searched(newest, arguments):
    assert newest(arguments) == OURS


def test_a_run_that_has_not_saved_yet_has_no_checkpoint(newest):
    assert newest("--output_dir runs/c") is None


@pytest.mark.parametrize("arguments", ["", "--data_dir runs/a", "--layout_dir runs/a", "workdir runs/a", "--save_dir"])
def test_otherwise_the_working_folder_is_searched(newest, arguments):
    assert newest(arguments) == THEIRS
