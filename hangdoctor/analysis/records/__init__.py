"""Lines up the ranks' records of their collectives, from whichever source has them."""

from hangdoctor.analysis.job import Job, ProcessNode
from hangdoctor.analysis.job.recorded import RecordedGroup, RecordedRank
from hangdoctor.analysis.records import ras_counts, sources
from hangdoctor.analysis.records.lining_up import line_up

__all__ = ["arrange"]


def arrange(job: Job) -> tuple[list[RecordedGroup], dict[ProcessNode, RecordedRank]]:
    """The groups that have a collective pending, and the records of each process that is a rank."""
    groups: list[RecordedGroup] = []
    by_process: dict[ProcessNode, RecordedRank] = {}
    is_only = len(job.groups) <= 1
    for world in (*job.groups,) or (None,):
        ranks = sources.recorded_ranks(job, world, is_only)
        found = line_up(ranks)
        if is_only and not any(group.source in ("memory", "dump") for group in found):
            found = ras_counts.line_up(job, ranks) or found
        groups += found
        by_process |= {each.proc: each for each in ranks.values() if each.proc}
    return groups, by_process
