"""Lines up the ranks' records of their collectives, from whichever source has them."""

from hangdoctor.analysis.job import Job, ProcessNode
from hangdoctor.analysis.job.nodes import RecordedGroup, RecordedRank
from hangdoctor.analysis.records import ras_counts, sources
from hangdoctor.analysis.records.lining_up import line_up


def arrange(job: Job) -> tuple[list[RecordedGroup], dict[ProcessNode, RecordedRank]]:
    """Return the groups that have a collective pending, and the records of each process that is a rank."""
    groups: list[RecordedGroup] = []
    by_process: dict[ProcessNode, RecordedRank] = {}
    is_only_world = len(job.groups) <= 1
    for world in (*job.groups,) or (None,):
        ranks = sources.read_from_memory(world)
        # Dumps, logs and RAS replies name no process, so with several worlds it is not known whose they are.
        if is_only_world:
            sources.add_dumps_and_logs(job, world, ranks)
        pending = line_up(ranks)
        if is_only_world and not any(group.source in ("memory", "dump") for group in pending):
            pending = ras_counts.line_up(job, ranks) or pending
        groups += pending
        by_process |= {rank.proc: rank for rank in ranks.values() if rank.proc}
    return groups, by_process
