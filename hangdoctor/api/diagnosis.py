"""Verdicts from captures."""

import functools
from typing import NamedTuple

from hangdoctor.analysis import progress
from hangdoctor.analysis.impact import deadlines, kill_scope, unsaved_work
from hangdoctor.analysis.impact.kill_scope import ElasticRank, OtherWork
from hangdoctor.analysis.pipeline import analyse, survey
from hangdoctor.analysis.topology import separate_jobs
from hangdoctor.analysis.watchdog.work import StepReading, WorkSources, find_work, idles_by_design, read_step
from hangdoctor.model import CAPTURE_FORMAT, Capture, Log, Scan, Snapshot, StackGroup, StepSource, Verdict
from hangdoctor.report.render import explain, scan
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
        self.verdict = quoted_verdict(capture.quoted) if capture.quoted else verdict_of(self._analysis)

    @functools.cached_property
    def stack_groups(self) -> list[StackGroup]:
        job = self._analysis.job
        return explain.stack_groups(job if job.capture is self.capture else survey(self.capture))

    @functools.cached_property
    def work(self) -> WorkSources | None:
        """Return the thread that does the job's work, or None unless the job advances."""
        return find_work(self._analysis.job, self._analysis.chain)

    @property
    def outlook(self) -> Outlook | None:
        """Return what watching on could show. None means that there is an answer, or that time cannot give one."""
        objections = [objection for objection in self._analysis.judgement.objections if objection.time_may_tell]
        if not objections:
            return None
        first = objections[0]
        still = (thread for thread in self._analysis.chain.threads if progress.has_not_run(thread))
        sleepers = tuple((thread.proc.record.pid or 0, thread.record.tid or 0) for thread in still)
        is_pause = first.premise == "no way out" and first.due_s is not None and not first.is_timer
        return Outlook(first.due_s, first.is_timer, is_pause, sleepers)

    @property
    def collective_timeouts(self) -> deadlines.CollectiveTimeouts:
        return deadlines.collective_timeouts(self._analysis.job)

    @property
    def involved_hosts(self) -> set[str | None]:
        """Return the chain's hosts and all that are tied to them; or every host, if declared progress has stopped."""
        job, on_chain = self._analysis.job, {thread.proc.host for thread in self._analysis.chain.threads}
        parts = (
            part for part in separate_jobs.separate_parts(job) if job.capture.silence or on_chain.intersection(part)
        )
        return {host.snapshot.host for part in parts for host in part}

    @property
    def window_s(self) -> float:
        return self._analysis.job.window_s or 0

    @property
    def other_work(self) -> list[OtherWork]:
        return list(kill_scope.other_work(self._analysis.job, self._analysis.chain))

    @property
    def elastic_ranks(self) -> list[ElasticRank]:
        return kill_scope.elastic_ranks(self._analysis.job, self._analysis.chain)

    @property
    def stalled_step(self) -> int | None:
        return unsaved_work.stalled_step(self._analysis.job, self._analysis.chain)

    def read_step(self, source: StepSource) -> StepReading | None:
        return read_step(self._analysis.job, source)

    def idles_by_design(self, source: StepSource | None) -> bool:
        return self.verdict.state == "idle" and idles_by_design(self._analysis.job, source)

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


def logs_its_end(logs: list[Log], rules: tuple[str, ...]) -> bool:
    return deadlines.logs_its_end(survey(Capture(CAPTURE_FORMAT, (Snapshot(logs=tuple(logs)),), rules=rules)))


def scan_of(capture: Capture) -> Scan:
    return scan.scan_of(survey(capture))
