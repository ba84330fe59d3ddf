"""The ranks that NCCL's RAS service cannot reach, or that report an error."""

from collections.abc import Iterator

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.findings.finding import GPU_SYMPTOMS, Finding
from hangdoctor.analysis.job import Job
from hangdoctor.analysis.records.ras_counts import largest_communicator
from hangdoctor.model import Culprit

_MOST_RANKS = 3


def find(job: Job) -> Iterator[Finding]:
    replies = largest_communicator(job)
    troubled = [rank for reply in replies[-1:] for rank in reply.ranks if rank.missing or rank.error]
    for rank in sorted(troubled, key=lambda rank: not rank.missing)[:_MOST_RANKS]:
        where = fact("word.process_on", pid=rank.pid, host=rank.host) if rank.host else None
        yield Finding(
            fact("finding.ras_silent" if rank.missing else "finding.ras_error", rank=rank.rank, where=where),
            "rank_exited" if rank.missing else "transport",
            "collective",
            Culprit(rank.host, rank.rank, rank.pid),
            replaces=GPU_SYMPTOMS,
            observed=not rank.missing,
        )
