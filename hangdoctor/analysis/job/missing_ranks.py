"""The rank that a log leaves out. The ranks that complain are the victims."""

from collections.abc import Collection

from hangdoctor.analysis.job import Job
from hangdoctor.knowledge.log_signs import FOLDED

# With fewer, a gap is as likely to be where the paste was cut.
_LEAST_PRESENT = 3


def folds_ranks(job: Job) -> bool:
    """Return whether a log prints one line for the same line of several ranks. A rank's silence then shows nothing."""
    return bool(job.log_search.matching(FOLDED.alternatives))


def only_missing_rank(job: Job, present: Collection[int], size: int = 0, known: Collection[int] = ()) -> int | None:
    """Return the one rank that is not `present` in a pasted log, if exactly one is not.

    Without the size, only a gap below the highest rank shows. The `known` ranks exist by other evidence.
    """
    if job.watched or not present:
        return None
    size = max(size, max((*present, *known)) + 1)
    if len(set(present)) != size - 1 or folds_ranks(job):
        return None
    (rank,) = set(range(size)) - set(present)
    return rank if rank in known or size > _LEAST_PRESENT else None
