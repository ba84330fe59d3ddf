"""The job's own timeouts, which end it and take the evidence with them."""

from typing import NamedTuple

from hangdoctor.analysis.findings.logs import log_lines
from hangdoctor.analysis.job import Job

# A call that is further past its timeout has been survived.
_JUST_PAST_S = -2


class CollectiveTimeouts(NamedTuple):
    shortest_s: float | None
    left_s: float | None
    """The time left to the pending call that will time out first."""


def collective_timeouts(job: Job) -> CollectiveTimeouts:
    records = (record for host in job.hosts for record in host.snapshot.flight_records)
    timeouts = (entry.timeout_s for record in records for entry in record.entries if entry.timeout_s)
    pending = (group.calls[rank] for group in job.recorded_groups for rank in group.waiting)
    left = (call.timeout_s - call.age_s for call in pending if call.timeout_s and call.age_s is not None)
    soonest = min((seconds for seconds in left if seconds > _JUST_PAST_S), default=None)
    return CollectiveTimeouts(min(timeouts, default=None), soonest)


def logs_its_end(job: Job) -> bool:
    """Return whether a log has a line with which a timeout or a framework's own watchdog ends a job."""
    fatal = {row.name for row in job.rules.log if row.fatal}
    return any(finding.rule in fatal for finding in log_lines.find(job))
