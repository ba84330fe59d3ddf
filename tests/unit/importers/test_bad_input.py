"""Input that is no report at all is refused, by its name and with a reason."""

import gzip
import json
import os
import pickle

import pytest

import hangdoctor
from tests.support.pastes import zipped
from tests.support.recordings import SAMPLES


def sample():
    return (SAMPLES / "locks-two-locks.zip").read_bytes()


MANIFEST = {"manifest.json": [b'{"format": 1}']}
BAD = {
    "empty": (lambda: b" \n", "empty"),
    "binary": (lambda: bytes(range(256)) * 9, "binary"),
    "UTF-16 with no byte order mark": (lambda: "step 1\n".encode("utf-16-le"), "binary"),
    "cut JSON": (lambda: b'[{"thread_id": 1, "frames": [{"na', "cut short"),
    "cut bundle": (lambda: sample()[:2000], "cut short"),
    "cut gzip": (lambda: gzip.compress(b"x" * 999)[:20], "cut short"),
    "a zip of nothing to read": (lambda: zipped({"a.bin": [bytes(range(256))]}), "a.bin (it is binary)"),
    "half a bundle": (lambda: zipped(MANIFEST), "no capture.json"),
    "newer": (lambda: zipped({"manifest.json": [b'{"format": 99}']}), "Upgrade"),
    "wrong types": (
        lambda: zipped(MANIFEST | {"capture.json": [json.dumps({"format": 1, "snapshots": [7]}).encode()]}),
        "damaged",
    ),
}


def refusal(path):
    with pytest.raises(hangdoctor.HangdoctorError) as caught:
        hangdoctor.load(path)
    return str(caught.value)


@pytest.mark.parametrize("name", BAD)
def test_input_that_cannot_be_read(tmp_path, name):
    make, says = BAD[name]
    (tmp_path / "given").write_bytes(make())
    said = refusal(tmp_path / "given")
    assert says in said and "given" in said


def test_paths_that_cannot_be_read(tmp_path):
    assert "No such file" in refusal(tmp_path / "missing.txt")
    assert "no files" in refusal(tmp_path)


def test_a_pickle_that_names_a_class_is_not_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps({"version": "2.10", "pg_config": {}, "entries": [Marker()]}))
    assert "pickle" in refusal(tmp_path / "trace_0").replace(str(tmp_path), "") and not (tmp_path / "ran").exists()
