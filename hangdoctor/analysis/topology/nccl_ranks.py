"""The ranks that NCCL's communicators give to processes which nothing else numbers."""

from collections.abc import Hashable, Iterator

from hangdoctor.analysis.job import Job, ProcessNode
from hangdoctor.analysis.job.communicators import communicators_of
from hangdoctor.model.communicators import Communicator
from hangdoctor.phrases import grouped

_Parts = dict[ProcessNode, tuple[Communicator, ...]]
_Numbers = dict[ProcessNode, tuple[int, int | None]]
"""Each process's rank, and the size of its world."""


def _key(communicator: Communicator) -> tuple[str, int]:
    # Ranks that were given different ids have different names, and still mean to meet.
    return "" if communicator.forming else communicator.name, communicator.size


def _ties(proc: ProcessNode, parts: _Parts) -> list[Hashable]:
    formed = [_key(communicator) for communicator in parts[proc] if not communicator.forming]
    launcher = proc.parent or proc
    return [*formed, launcher] if formed else [launcher, "forming"]


def _worlds(parts: _Parts) -> Iterator[list[ProcessNode]]:
    """Yield each set of processes that communicators or a common parent tie together."""
    tied = grouped((tie, proc) for proc in parts for tie in _ties(proc, parts))
    placed: set[ProcessNode] = set()
    for first in parts:
        if first in placed:
            continue
        placed.add(first)
        world = [first]
        for proc in world:
            for tie in _ties(proc, parts):
                new = [other for other in dict.fromkeys(tied.pop(tie, ())) if other not in placed]
                world += new
                placed.update(new)
        yield world


def _by_host_and_gpu(world: list[ProcessNode], parts: _Parts) -> _Numbers:
    def place(proc: ProcessNode) -> tuple[str, int, int]:
        return proc.host.snapshot.host or "", parts[proc][0].nvml_device or 0, proc.record.pid or 0

    return {proc: (rank, None) for rank, proc in enumerate(sorted(world, key=place))}


def _numbers(world: list[ProcessNode], parts: _Parts) -> _Numbers:
    """Return the numbers in the largest communicator. If that cannot hold all the processes, they are counted off."""
    members = grouped((_key(part), (proc, part.rank)) for proc in world for part in parts[proc])
    name, size = max(members, key=lambda key: (key[1], len(members[key]), key[0]))
    ranks = dict(members[name, size])
    if size < len(world) or len(set(ranks.values())) < len(ranks):
        return _by_host_and_gpu(world, parts)
    return {proc: (rank, size) for proc, rank in ranks.items()}


def _drives_one_gpu(communicators: tuple[Communicator, ...]) -> bool:
    """Return whether a process has communicators, and is one rank of each. One that drives several GPUs is no rank."""
    ranks = grouped((_key(part), part.rank) for part in communicators)
    return bool(ranks) and all(len(set(numbers)) == 1 for numbers in ranks.values())


def ranks_in_nccl(job: Job) -> _Numbers:
    everyone = ((proc, communicators_of(proc)) for proc in job.members if proc.communicator_readings)
    parts = {proc: communicators for proc, communicators in everyone if _drives_one_gpu(communicators)}
    return {proc: claim for world in _worlds(parts) for proc, claim in _numbers(world, parts).items()}
