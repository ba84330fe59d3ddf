"""A hang's fingerprint is the same on another host, rank or folder, and tells different hangs apart."""

import collections
import re

import msgspec
import pytest

import hangdoctor
from tests.support import recordings
from tests.unit import changes

VERDICTS = recordings.read_verdicts()
HUNG = [name for name, verdict in VERDICTS.items() if verdict["state"] == "hung"]


def fingerprint(capture):
    return hangdoctor.diagnose(capture).fingerprint


def elsewhere(capture):
    """Yield the capture as on another host, with the job's files in another folder."""
    text = msgspec.json.encode(capture).decode().replace("/jobs/", "/other/place/")
    yield msgspec.json.decode(re.sub(r'"host":"([^"]*)"', r'"host":"\1-b"', text), type=type(capture))


@pytest.mark.parametrize("change", [elsewhere, changes.renumbered, changes.reversed_input])
@pytest.mark.parametrize("name", sorted({*HUNG[::12], *(name for name in HUNG if name.startswith("training."))}))
def test_a_fingerprint_survives_the_change(name, change):
    capture = recordings.load(name)
    assert {*map(fingerprint, change(capture))} <= {fingerprint(capture)} != {None}


def test_two_hangs_share_one_only_if_they_share_their_cause_and_file():
    alike = collections.defaultdict(set)
    for name in (name for name in HUNG if name.startswith(("locks.", "threads."))):
        culprit = VERDICTS[name]["culprit"]
        alike[fingerprint(recordings.load(name))].add((VERDICTS[name]["cause"], culprit["file"], culprit["function"]))
    assert len(alike) > 20 and all(len(hangs) == 1 for hangs in alike.values())


def test_a_healthy_job_has_none():
    assert fingerprint(recordings.load("locks.holder_computes")) is None
