"""The rank that a log leaves out. The ranks that complain are the victims."""

from collections.abc import Collection

from hangdoctor.analysis.job import Job
from hangdoctor.knowledge.log_signs import FOLDED

# With fewer, a gap is as likely to be where the paste was cut.
_LEAST_PRESENT = 3


def folds_ranks(job: Job) -> bool:
    """One line stands for like lines of other ranks, so a rank's silence shows nothing."""
    return bool(job.log_search.matching(FOLDED.alternatives))


def only_absentee(job: Job, present: Collection[int], size: int = 0, known: Collection[int] = ()) -> int | None:
    """Without the size, only a gap below the highest rank shows. Something else shows that the `known` ranks exist."""
    size = max(size, max((*present, *known), default=0) + 1)
    if job.watched or not present or len(set(present)) != size - 1 or folds_ranks(job):
        return None
    (rank,) = set(range(size)) - set(present)
    return rank if rank in known or size > _LEAST_PRESENT else None
