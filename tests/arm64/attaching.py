"""Runs the real command in the emulated machine, and brings its verdict and bundle back."""

import json
import zipfile
from typing import NamedTuple

import hangdoctor
from hangdoctor.model import Capture
from tests.arm64.machine import PROGRAMS, Result
from tests.support import needs

NEEDS = [needs.root, needs.programs(*PROGRAMS)]
IN_DEBIAN_13 = "in_debian_13 python3"


class Look(NamedTuple):
    verdict: dict
    capture: Capture
    report: str
    result: Result

    @property
    def snapshot(self):
        (only,) = self.capture.snapshots
        return only


def look_at(result):
    bundles = list(result.folder.glob("*.zip"))
    assert len(bundles) == 1, result
    with zipfile.ZipFile(bundles[0]) as bundle:
        verdict, report = json.loads(bundle.read("verdict.json")), bundle.read("report.md").decode()
    return Look(verdict, hangdoctor.load(bundles[0]), report, result)


def attach(machine, job, ready=0, window=1.5, user="", python="python3"):
    """`job` is a script and its arguments. `user` is "$as_user" for one without rights."""
    start = f"{user} {python} {job} & wait_until_ready {ready}"
    return look_at(
        machine.run(f"{start}; {user} hangdoctor attach $! --window {window} --timeout 0 --full -o bundle.zip")
    )
