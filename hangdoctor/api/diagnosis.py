"""Verdicts from captures."""

import functools

from hangdoctor.analysis.pipeline import analyse, survey
from hangdoctor.model import Capture, Scan, StackGroup, Verdict
from hangdoctor.report import explain, scan
from hangdoctor.report.verdict import verdict_of


class Diagnosis:
    """One run of the analysis, and all that is worded from it."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self._analysis = analyse(capture)
        self.verdict = verdict_of(self._analysis)

    @functools.cached_property
    def stack_groups(self) -> list[StackGroup]:
        return explain.stack_groups(self._analysis.job)

    @property
    def explanation(self) -> list[str]:
        return list(explain.explain(self._analysis))


def diagnose(capture: Capture) -> Verdict:
    """The same capture gives the same verdict on any machine."""
    return Diagnosis(capture).verdict


def is_proven(capture: Capture) -> bool:
    """Asked while sampling, where a fault of the analysis must not cost the capture."""
    try:
        return analyse(capture).conclusion.proven
    except Exception:
        return False


def main_pids(capture: Capture) -> list[int]:
    """The ranks, or the program itself."""
    return [thread.proc.record.pid for thread in survey(capture).entries if thread.proc.record.pid]


def scan_of(capture: Capture) -> Scan:
    return scan.scan_of(survey(capture))
