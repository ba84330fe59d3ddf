"""What the ranks' variables say of a mismatch. This stage comes after the verdict's keys, which never depend on it."""

from typing import NamedTuple

from hangdoctor.analysis.facts import Fact
from hangdoctor.analysis.job import Job
from hangdoctor.analysis.variables import batches
from hangdoctor.analysis.variables.differences import Differing, most_telling
from hangdoctor.analysis.variables.partings import find_partings, have_parted
from hangdoctor.analysis.verdict import Conclusion


class Comparison(NamedTuple):
    differences: tuple[Differing, ...] = ()
    inferred: Fact | None = None
    fix: Fact | None = None
    """Advice that replaces the cause's own."""


def compare(job: Job, conclusion: Conclusion) -> Comparison:
    if not have_parted(conclusion) or not any(host.snapshot.inspection for host in job.hosts):
        return Comparison()
    partings = find_partings(job, conclusion.culprit)
    differences = most_telling(job, partings)
    return Comparison(differences, *batches.unequal_batches(partings, differences))
