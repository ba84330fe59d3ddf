"""Notes on which part of a pasted log the verdict is about."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.findings.finding import Finding, note
from hangdoctor.analysis.findings.logs.progress_lines import logs_of
from hangdoctor.analysis.job import Job


def find(job: Job) -> Iterator[Finding]:
    if files := [file for file in job.capture.inputs if file.earlier_runs]:
        yield note(fact("finding.earlier_runs", name=files[0].name, runs=files[0].earlier_runs + 1))
    if late := next((log for log in logs_of(job) if log.late_from is not None), None):
        yield note(fact("finding.late_lines", name=late.name))
