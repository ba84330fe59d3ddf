"""NCCL's RAS counts as groups: for each kind of operation, the ranks that have launched the most wait for the rest."""

from hangdoctor.analysis.job import Job
from hangdoctor.analysis.job.nodes import RecordedGroup, RecordedRank
from hangdoctor.model import Collective, RasCommunicator, RasCount
from hangdoctor.phrases import grouped

# A few pasted lines can claim any number of either. NCCL 2.30 counts five kinds of operation.
_MOST_RANKS, _MOST_OPERATIONS = 1 << 17, 8


def largest_communicator(job: Job) -> list[RasCommunicator]:
    """Return each reply about the largest communicator. Only that one numbers the ranks as the job does."""
    replies = next((host.snapshot.ras for host in job.hosts if host.snapshot.ras), ())
    by_name = grouped((reply.name, reply) for reply in replies)
    return max(by_name.values(), key=lambda series: series[-1].size or 0, default=[])


def _launches_by_rank(counts: list[RasCount], everyone: set[int]) -> dict[int, int]:
    """Return each rank's count. The text lists only ranks that stand out, so a count with no list is the rest's."""
    launched = {rank: count.launched for count in counts for rank in count.ranks}
    unlisted = [count for count in counts if not count.ranks]
    if len(unlisted) == 1:
        launched |= dict.fromkeys(everyone - launched.keys(), unlisted[0].launched)
    return launched


def line_up(job: Job, ranks: dict[int, RecordedRank]) -> list[RecordedGroup]:
    """Return a group for each operation in which the ranks differ, and replace the ranks' pending calls by these."""
    replies = largest_communicator(job)
    # The counts are of launches, which differ for a moment in any healthy job. Only counts that stay the same tell.
    if not replies or not replies[-1].counts or replies[0].counts != replies[-1].counts:
        return []
    last = replies[-1]
    by_operation = grouped((count.operation, count) for count in last.counts)
    listed = {rank.rank: rank for rank in last.ranks}
    silent = {rank.rank for rank in last.ranks if rank.missing}
    everyone = set(range(min(last.size or 0, _MOST_RANKS)) or ranks) - silent
    for rank in ranks.values():
        rank.pending = {}
    groups = []
    for operation, counts in list(by_operation.items())[:_MOST_OPERATIONS]:
        most = max(count.launched for count in counts)
        group = RecordedGroup(last.name.partition(" ")[0], "", "nccl", "ras", sequence=most, has_members=True)
        launches = _launches_by_rank(counts, everyone)
        for launched, number in sorted(zip(launches.values(), launches, strict=True)):
            rank = ranks.setdefault(number, RecordedRank(number, job.groups[0] if job.groups else None))
            rank.in_ras = listed.get(number)
            if launched == most:
                group.calls[rank] = rank.pending[group] = Collective(group.name, most, operation, backend="nccl")
            else:
                group.absent.append(rank)
        groups.append(group)
    return groups
