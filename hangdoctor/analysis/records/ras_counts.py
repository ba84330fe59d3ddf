"""NCCL's RAS counts as groups: for each kind of operation, the ranks that have launched the most wait for the rest."""

from hangdoctor.analysis.job import Job, RecordedGroup, RecordedRank
from hangdoctor.model import Collective, RasCommunicator, RasCount, RasRank
from hangdoctor.phrases import grouped

# A few pasted lines can claim any number of each. NCCL 2.30 counts five kinds of operation.
_MOST_RANKS, _MOST_OPERATIONS = 1 << 17, 8


def _replies(job: Job) -> list[list[RasCommunicator]]:
    """Return the replies about each communicator, those about the largest first."""
    replies = next((host.snapshot.ras for host in job.hosts if host.snapshot.ras), ())
    by_name = grouped((reply.name, reply) for reply in replies)
    return sorted(by_name.values(), key=lambda series: -(series[-1].size or 0))


class Numbering:
    """The job's number for a rank of any communicator. The largest is taken to number its ranks as the job does."""

    def __init__(self, job: Job) -> None:
        self.communicators = [series[-1] for series in _replies(job)]
        largest = self.communicators[0] if self.communicators else RasCommunicator("")
        self._size = largest.size
        processes = grouped(((rank.host, rank.pid), rank.rank) for rank in largest.ranks)
        self._by_process = {process: numbers[0] for process, numbers in processes.items() if len(numbers) == 1}
        self._by_process.pop((None, None), None)

    def in_job(self, communicator: RasCommunicator, rank: RasRank) -> int | None:
        as_large = rank.rank if communicator.size == self._size else None
        return self._by_process.get((rank.host, rank.pid), as_large)


def _launches_by_rank(counts: list[RasCount], everyone: set[int]) -> dict[int, int]:
    """Return each rank's count. The text lists only ranks that stand out, so a count with no list is the rest's."""
    launched = {rank: count.launched for count in counts for rank in count.ranks}
    unlisted = [count for count in counts if not count.ranks]
    if len(unlisted) == 1:
        launched |= dict.fromkeys(everyone - launched.keys(), unlisted[0].launched)
    return launched


def _members(
    job: Job, reply: RasCommunicator, numbering: Numbering, ranks: dict[int, RecordedRank]
) -> dict[int, RecordedRank]:
    """Return the ranks that answered, by their numbers in the communicator."""
    listed = {rank.rank: rank for rank in reply.ranks}
    everyone = {*(range(min(reply.size or 0, _MOST_RANKS)) or ranks)} - {n for n in listed if listed[n].missing}
    everyone.update(number for count in reply.counts for number in count.ranks)
    members, world = {}, job.groups[0] if job.groups else None
    for number in sorted(everyone):
        in_job = numbering.in_job(reply, listed.get(number, RasRank(number)))
        if in_job is None:
            members[number] = RecordedRank(number, world, is_local=True)
        else:
            members[number] = ranks.setdefault(in_job, RecordedRank(in_job, world))
        members[number].in_ras = listed.get(number) or members[number].in_ras
    return members


def _groups(reply: RasCommunicator, members: dict[int, RecordedRank]) -> list[RecordedGroup]:
    groups = []
    by_operation = grouped((count.operation, count) for count in reply.counts)
    for operation, counts in list(by_operation.items())[:_MOST_OPERATIONS]:
        most = max(count.launched for count in counts)
        group = RecordedGroup(reply.name.partition(" ")[0], "", "nccl", "ras", sequence=most, has_members=True)
        launches = _launches_by_rank(counts, set(members))
        for launched, number in sorted(zip(launches.values(), launches, strict=True)):
            rank = members[number]
            if launched == most:
                group.calls[rank] = Collective(group.name, most, operation, backend="nccl")
                rank.add_pending(group, group.calls[rank])
            else:
                group.absent.append(rank)
        groups.append(group)
    return groups


def line_up(job: Job, ranks: dict[int, RecordedRank]) -> list[RecordedGroup]:
    """Return a group for each operation in which a communicator's ranks differ, and make those the pending calls.

    A rank that skips a call in one communicator looks right in the others, so all are compared.
    """
    replies = _replies(job)
    # The counts are of launches, which differ for a moment in any healthy job. Only counts that stay the same tell.
    differing = [series[-1] for series in replies if series[-1].counts and series[0].counts == series[-1].counts]
    if not differing:
        return []
    for rank in ranks.values():
        rank.pending = {}
    numbering, groups, left = Numbering(job), [], _MOST_RANKS
    for reply in differing:
        members = _members(job, reply, numbering, ranks)
        groups += _groups(reply, members)
        if (left := left - len(members)) <= 0:
            break
    return groups
