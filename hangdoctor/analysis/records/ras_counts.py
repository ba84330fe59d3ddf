"""NCCL's RAS counts as groups: for each kind of operation, the ranks that have launched the most wait for the rest."""

from collections import defaultdict

from hangdoctor.analysis.job import Job
from hangdoctor.analysis.job.recorded import RecordedGroup, RecordedRank
from hangdoctor.model import Collective, RasCommunicator, RasCount

# A few pasted lines can claim any number of either. NCCL 2.30 counts five kinds of operation.
_MOST_RANKS, _MOST_OPERATIONS = 1 << 17, 8


def largest_communicator(job: Job) -> list[RasCommunicator]:
    """Each reply about it. Ranks are numbered within a communicator, and only there is that the job's numbering."""
    replies: dict[str, list[RasCommunicator]] = defaultdict(list)
    for reply in next((host.snapshot.ras for host in job.hosts if host.snapshot.ras), ()):
        replies[reply.name].append(reply)
    return max(replies.values(), key=lambda each: each[-1].size or 0, default=[])


def _members(counts: list[RasCount], everyone: set[int]) -> dict[int, int]:
    """Each rank's count. The text lists only ranks that stand out; where one count has no list, it is the rest's."""
    launched = {rank: each.launched for each in counts for rank in each.ranks}
    unlisted = [each for each in counts if not each.ranks]
    if len(unlisted) == 1:
        launched |= dict.fromkeys(everyone - launched.keys(), unlisted[0].launched)
    return launched


def line_up(job: Job, ranks: dict[int, RecordedRank]) -> list[RecordedGroup]:
    """Counts are of launches, and differ for a moment in any healthy job, so only those that stay the same count."""
    replies = largest_communicator(job)
    if not replies or replies[0].counts != replies[-1].counts:
        return []
    last = replies[-1]
    by_operation: dict[str, list[RasCount]] = defaultdict(list)
    for count in last.counts:
        by_operation[count.operation].append(count)
    listed = {each.rank: each for each in last.ranks}
    silent = {each.rank for each in last.ranks if each.missing}
    everyone = set(range(min(last.size or 0, _MOST_RANKS)) or ranks) - silent
    for rank in ranks.values() if by_operation else ():
        rank.pending = {}
    groups = []
    for operation, counts in list(by_operation.items())[:_MOST_OPERATIONS]:
        most = max(each.launched for each in counts)
        group = RecordedGroup(last.name.partition(" ")[0], "", "nccl", "ras", most, True)
        for number, launched in sorted(_members(counts, everyone).items(), key=lambda found: found[::-1]):
            rank = ranks.setdefault(number, RecordedRank(number, job.groups[0] if job.groups else None))
            rank.named = listed.get(number)
            if launched == most:
                group.calls[rank] = rank.pending[group] = Collective(group.name, most, operation, backend="nccl")
            else:
                group.absent.append(rank)
        groups.append(group)
    return groups
