"""Verdicts from captures."""

import functools
from typing import NamedTuple

from hangdoctor.analysis import progress
from hangdoctor.analysis.impact import deadlines, kill_scope, unsaved_work
from hangdoctor.analysis.impact.kill_scope import ElasticRank, OtherWork
from hangdoctor.analysis.pipeline import analyse, survey
from hangdoctor.analysis.topology import separate_jobs
from hangdoctor.analysis.variables.inquiry import inquiry_for
from hangdoctor.analysis.watchdog.work import StepReading, WorkSources, find_work, idles_by_design, read_step
from hangdoctor.model import Capture, StackGroup, StepSource, Verdict
from hangdoctor.model.variables import Inquiry
from hangdoctor.report.render import explain
from hangdoctor.report.render.quoted import quoted_verdict
from hangdoctor.report.verdict import verdict_of


class Outlook(NamedTuple):
    """What watching for longer could show."""

    due_s: float | None
    """In how long a timer fires, a pause ends or the stall is old enough. None if nothing is due."""
    is_timer: bool
    is_pause: bool
    sleepers: tuple[tuple[int, int], ...]
    """The chain's threads that have not run, by PID and TID. If one does, there is something new to see."""


class Diagnosis:
    """One run of the analysis, and all that is worded from it."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self._analysis = analyse(capture)
        self._job, self._chain = self._analysis.job, self._analysis.chain
        self.verdict = quoted_verdict(capture.quoted) if capture.quoted else verdict_of(self._analysis)

    @functools.cached_property
    def stack_groups(self) -> list[StackGroup]:
        return explain.stack_groups(self._job if self._job.capture is self.capture else survey(self.capture))

    @functools.cached_property
    def work(self) -> WorkSources | None:
        """Return the thread that does the job's work, or None unless the job advances."""
        return find_work(self._job, self._chain)

    @property
    def outlook(self) -> Outlook | None:
        """Return what watching on could show. None means that there is an answer, or that time cannot give one."""
        objections = [objection for objection in self._analysis.judgement.objections if objection.time_may_tell]
        if not objections:
            return None
        first = objections[0]
        still = (thread for thread in self._chain.threads if progress.has_not_run(thread))
        sleepers = tuple((thread.proc.record.pid or 0, thread.record.tid or 0) for thread in still)
        is_pause = first.premise == "no way out" and first.due_s is not None and not first.is_timer
        return Outlook(first.due_s, first.is_timer, is_pause, sleepers)

    @property
    def collective_timeouts(self) -> deadlines.CollectiveTimeouts:
        return deadlines.collective_timeouts(self._job)

    @property
    def involved_hosts(self) -> set[str | None]:
        """Return the chain's hosts and all that are tied to them; or every host, if declared progress has stopped."""
        on_chain, is_silent = {thread.proc.host for thread in self._chain.threads}, self._job.capture.silence
        parts = (part for part in separate_jobs.separate_parts(self._job) if is_silent or on_chain.intersection(part))
        return {host.snapshot.host for part in parts for host in part}

    @property
    def window_s(self) -> float:
        return self._job.window_s or 0

    @property
    def other_work(self) -> list[OtherWork]:
        return list(kill_scope.other_work(self._job, self._chain))

    @property
    def elastic_ranks(self) -> list[ElasticRank]:
        return kill_scope.elastic_ranks(self._job, self._chain)

    @property
    def stalled_step(self) -> int | None:
        return unsaved_work.stalled_step(self._job, self._chain)

    def inquiry(self, with_locals: bool) -> Inquiry | None:
        """Return the variables that this verdict calls for, if any."""
        return inquiry_for(self._job, self._chain, self._analysis.conclusion, with_locals)

    def read_step(self, source: StepSource) -> StepReading | None:
        return read_step(self._job, source)

    def idles_by_design(self, source: StepSource | None) -> bool:
        return self.verdict.state == "idle" and idles_by_design(self._job, source)

    @property
    def explanation(self) -> list[str]:
        return list(explain.explain(self._analysis))


def diagnose(capture: Capture) -> Verdict:
    """Return the verdict. The same capture gives the same verdict on any machine."""
    return Diagnosis(capture).verdict


def is_proven(capture: Capture) -> bool:
    """Return whether two samples are enough. A fault of the analysis must not cost the capture."""
    try:
        found = analyse(capture).conclusion
    except Exception:
        return False
    # NCCL lets some calls that differ complete, and that takes more samples to see.
    return found.proven and found.cause != "rank_mismatch"


def main_pids(capture: Capture) -> list[int]:
    """Return the PIDs of the ranks, or of the program itself."""
    return [thread.proc.record.pid for thread in survey(capture).entries if thread.proc.record.pid]
