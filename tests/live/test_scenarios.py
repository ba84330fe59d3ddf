"""Every sample job gets its verdict, and its bundle gives the same one."""

import os
from pathlib import Path

import msgspec
import pytest

import hangdoctor
from tests.support import scenarios
from tests.support.harness import marked_lines, members


@pytest.mark.parametrize("name", scenarios.EXPECTED)
def test_verdict(request, name):
    lab, expected = request.getfixturevalue("gpu_lab" if name.startswith("gpus.") else "lab"), scenarios.EXPECTED[name]
    verdict = lab.attach(scenarios.start(lab, name), "-o", "bundle.zip", window=1.5)
    report, culprit = members(lab.folder / "bundle.zip")["report.md"], verdict["culprit"]

    assert verdict["state"] in expected["state"], report
    for key in expected.keys() & {"cause", "waits_in", "proven", "confidence"}:
        assert verdict[key] == expected[key], report
    assert culprit["rank"] == expected.get("rank", culprit["rank"]), report
    assert expected.get("says", "") in " ".join(report.partition("<details>")[0].split()), report
    if blamed := lab.text("blamed"):
        assert culprit["pid"] == int(blamed), report
    elif (
        "cause" in expected
        and expected["cause"] not in ("zombie", "gpu_context", "gpu_exclusive", "child_died", "rank_exited")
        and os.path.isfile(culprit["file"] or "")
    ):
        assert Path(culprit["file"]).stem == name.partition(".")[0], report
        assert culprit["line"] in marked_lines(culprit["file"]), report

    replayed = hangdoctor.diagnose(hangdoctor.load(lab.folder / "bundle.zip"))
    assert msgspec.json.decode(msgspec.json.encode(replayed)) == verdict | {"bundle": None}
