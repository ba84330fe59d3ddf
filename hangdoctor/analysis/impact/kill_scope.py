"""What ending a hung job would cost, and whether its launcher would start its ranks again."""

from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate import activity
from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode, scheduler_roles
from hangdoctor.analysis.progress.changes import value_histories
from hangdoctor.analysis.topology.claims import number
from hangdoctor.knowledge.names import is_step_counter

_SERVES_ITS_PARENT = {"launcher", "loader_worker", "helper", "compile_pool"}
# Waits that end by themselves, so that a thread in one may be in the middle of a slow step.
_PASSING_WAITS = ("sleep", "gpu", "backward", "collective", "mpi", "dataloader", "socket", "storage")


class OtherWork(NamedTuple):
    """A process that does not depend on the hung one."""

    host: str | None
    pid: int
    advances: bool
    """False where the process was not seen to advance, and only a longer check can show that it does not."""


class ElasticRank(NamedTuple):
    """A rank that torchrun starts again if it fails."""

    pid: int
    launcher: int
    restarts_left: int


def _counts_steps(thread: ThreadNode) -> bool:
    histories = value_histories(thread).items()
    steps = (values for (_, _, name), values in histories if is_step_counter(name))
    return progress.runs_user_code(thread) and any(len({value.number for value in values}) > 1 for values in steps)


def _advances(thread: ThreadNode) -> bool:
    if thread.is_working or _counts_steps(thread):
        return True
    return thread.may_be_working and thread.motion == "busy"


def _may_advance(thread: ThreadNode) -> bool:
    if not progress.runs_user_code(thread) or activity.is_periodic(thread):
        return False
    return thread.may_be_working or thread.mechanism in _PASSING_WAITS


def _goes_on_by_itself(proc: ProcessNode, threads: list[ThreadNode]) -> bool:
    """Return whether a hung process or its fellow rank has work that does not need the hung thread.

    A sweep may run its trials on threads, and the ranks of a batch job may never talk to each other. Any other thread
    beside a hung one is only its helper.
    """
    if proc.group:
        return proc.main in threads and (proc.main.is_working or _counts_steps(proc.main))
    return any(map(_counts_steps, threads))


def other_work(job: Job, chain: Chain) -> Iterator[OtherWork]:
    """Yield the processes that advance, or may, and do not depend on the hung one: the other trials of a sweep."""
    hung = {thread.proc for thread in chain.threads}
    fellow_ranks = {rank for proc in hung if proc.group for rank in proc.group.members}
    dependent = hung.union(fellow_ranks, *(rank.descendants() for rank in fellow_ranks))
    for proc in job.members:
        if proc.dead or proc.roles & _SERVES_ITS_PARENT or scheduler_roles.is_daemon(proc):
            continue
        threads = [thread for thread in activity.activities(proc) if thread not in chain.threads]
        host, pid = proc.host.snapshot.host, proc.record.pid or 0
        if proc in dependent:
            if _goes_on_by_itself(proc, threads):
                yield OtherWork(host, pid, advances=True)
        elif any(map(_advances, threads)):
            yield OtherWork(host, pid, advances=True)
        elif proc.coverage.denied or any(map(_may_advance, threads)):
            yield OtherWork(host, pid, advances=False)


def _restarts_left(proc: ProcessNode) -> int:
    """Return the restarts allowed less those used. torchrun sets both (torch 2.13, local_elastic_agent.py)."""
    allowed, used = number(proc, "TORCHELASTIC_MAX_RESTARTS"), number(proc, "TORCHELASTIC_RESTART_COUNT")
    return 0 if allowed is None or used is None else allowed - used


def _launcher_of(proc: ProcessNode) -> ProcessNode | None:
    """Return the torchrun that started the process. What a rank starts in turn only inherits the variables."""
    parent = proc.parent
    if parent is None or "launcher" not in parent.roles:
        return None
    names = "TORCHELASTIC_RUN_ID", "LOCAL_RANK"
    is_inherited = all(proc.variables.get(name) == parent.variables.get(name) for name in names)
    return None if is_inherited else parent


def elastic_ranks(job: Job, chain: Chain) -> list[ElasticRank]:
    """Return the ranks to end so that torchrun starts them again. Empty if the hang is not inside one of them."""
    launchers = {proc: _launcher_of(proc) for proc in job.members if _restarts_left(proc) > 0 and not proc.dead}
    ranks = {proc: launcher.record.pid or 0 for proc, launcher in launchers.items() if launcher}
    inside = {proc for rank in ranks for proc in (rank, *rank.descendants())}
    if not any(thread.proc in inside for thread in chain.threads):
        return []
    return [ElasticRank(proc.record.pid or 0, launcher, _restarts_left(proc)) for proc, launcher in ranks.items()]
