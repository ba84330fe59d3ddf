"""What a watchdog is given is checked where it is given, and what it hands on fits."""

import json
import os
from pathlib import Path

import pytest

from hangdoctor import HangdoctorError, Watchdog
from hangdoctor.model import Culprit, Evidence, Verdict
from hangdoctor.watch.actions import command
from hangdoctor.watch.jobs import heartbeats
from hangdoctor.watch.policy.settings import Settings
from tests.support.harness import wait_for


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kill", "perhaps"),
        ("kill", None),
        ("exec", ["echo"]),
        ("exec", Path("a.sh")),
        ("keep", 1.5),
        ("keep", 0),
        ("kill_grace", "long"),
    ],
)
def test_a_wrong_argument_is_named_at_once(name, value):
    with pytest.raises(HangdoctorError) as raised:
        Watchdog(**{name: value})
    assert name in raised.value.problem


@pytest.mark.parametrize(("given", "kill"), [(1, True), (0, False), ("0", False), ("false", False), (True, True)])
def test_an_argument_from_a_variable_keeps_its_meaning(given, kill):
    settings = Watchdog(kill=given, keep="3").__getstate__()
    assert settings.kill is kill and settings.keep == 3


@pytest.mark.parametrize("option", ["heartbeat", "log"])
def test_a_silent_file_is_told_from_a_wrong_path(tmp_path, option):
    path = tmp_path / "progress"
    settings = Settings(**{option: str(path)}, progress="step" if option == "log" else None, timeout_s=1.6)
    (sign,) = heartbeats.signs(settings, None)
    wait_for(lambda: os.strerror(2) in sign.what, "the missing file to be named")
    path.write_text("step 1\n")
    wait_for(lambda: sign.count() and "cannot be read" not in sign.what, "the file to count")


def test_a_long_verdict_keeps_its_keys_in_a_variable():
    evidence = (Evidence("seen", "a" * 200_000),)
    verdict = Verdict(state="hung", summary="b " * 99_999, culprit=Culprit(rank=3), evidence=evidence, ended=True)
    variables = command.variables(verdict)
    keys = json.loads(variables["HANGDOCTOR_VERDICT"])
    assert max(map(len, variables.values())) < 2000
    assert (keys["state"], keys["culprit"]["rank"], keys["ended"], keys["evidence"]) == ("hung", 3, True, [])
