"""Adds to a capture the variables that its verdict calls for. They are read afterwards, so other jobs pay nothing."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from hangdoctor.api.diagnosis import Diagnosis
from hangdoctor.model import Capture, Snapshot
from hangdoctor.model.variables import Decision, Inquiry, Inspection
from hangdoctor.observe.recorder import Options
from hangdoctor.observe.recorder.inquiry import inquire

_LIMIT_S = 20.0
# Less than this would not start a worker, and still leave time for the bundle.
_LEAST_S, _FOR_THE_BUNDLE_S = 1.5, 1.0


@dataclass(frozen=True)
class Inquirer:
    gather: Callable[[Options], Capture] | None = None
    """Captures the job, if that is on other hosts."""
    with_locals: bool = False
    until: float = math.inf
    """The caller's deadline, on the monotonic clock."""

    def completed(self, capture: Capture, diagnosis: Diagnosis | None = None) -> Capture:
        """Return the capture with the answers, or else itself. A diagnosis of it may have other names for its hosts."""
        limit_s = min(_LIMIT_S, self.until - time.monotonic() - _FOR_THE_BUNDLE_S)
        if capture.ended or limit_s < _LEAST_S:
            return capture
        # The verdict does not rest on the answers, so neither Ctrl-C nor a fault here may cost the capture.
        with contextlib.suppress(KeyboardInterrupt, Exception):
            diagnosis = diagnosis or Diagnosis(capture)
            if inquiry := diagnosis.inquiry(self.with_locals):
                return _with_answers(capture, self._answers(capture, inquiry, limit_s), diagnosis)
        return capture

    def _answers(self, capture: Capture, inquiry: Inquiry, limit_s: float) -> list[Inspection | None]:
        """Return the answer of each of the capture's hosts."""
        if self.gather:
            answers = self.gather(Options(0, limit_s, inquiry=inquiry)).snapshots
            by_host = {snapshot.host: snapshot.inspection for snapshot in answers}
            return [by_host.get(snapshot.host) for snapshot in capture.snapshots]
        (snapshot,) = capture.snapshots
        job = [process.pid for process in snapshot.processes if process.pid and process.in_job]
        return [inquire(job, inquiry, limit_s).inspection]


def _with_answers(capture: Capture, answers: list[Inspection | None], diagnosis: Diagnosis) -> Capture:
    """Return the capture with what is of use in the answers: each decision once, and the variables that differ."""
    values: dict[object, set[object]] = {}
    for variable in (variable for answer in answers if answer for variable in answer.variables):
        values.setdefault(variable.key, set()).update((one.measure, one.value) for one in variable.holdings)
    known: set[Decision] = set()
    snapshots: list[Snapshot] = []
    for snapshot, diagnosed, answer in zip(capture.snapshots, diagnosis.capture.snapshots, answers, strict=True):
        if answer:
            decisions = tuple(decision for decision in answer.decisions if decision not in known)
            known.update(decisions)
            variables = tuple(variable for variable in answer.variables if len(values[variable.key]) > 1)
            # Another host may have a process with the culprit's PID.
            is_the_culprits = diagnosed.host == diagnosis.verdict.culprit.host
            own = replace(answer, decisions=decisions, variables=variables)
            snapshot = replace(snapshot, inspection=own if is_the_culprits else Inspection(decisions, variables))
        snapshots.append(snapshot)
    return replace(capture, snapshots=tuple(snapshots))
