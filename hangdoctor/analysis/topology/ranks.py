"""Which processes are ranks, which serve them, and in which groups they wait for each other."""

from collections.abc import Collection

from hangdoctor.analysis.job import Group, Job, ProcessNode
from hangdoctor.analysis.job.communicators import communicators_of
from hangdoctor.analysis.job.gpu_load import gpu_by_environment
from hangdoctor.analysis.topology.claims import HELPER_ROLES, Claim, claim_of, is_wrapper, number, title_parts
from hangdoctor.analysis.topology.nccl_ranks import ranks_in_nccl
from hangdoctor.knowledge.ranks import local_rank_variables, standard
from hangdoctor.model import Gpu
from hangdoctor.phrases import grouped

_Claims = dict[ProcessNode, Claim]
_Ranks = dict[ProcessNode, int | None]
"""The rank of every process. A worker has the rank that it serves, but no claim."""


def _by_title(job: Job) -> dict[tuple[int, ...], int]:
    """Return the rank that the numbers in each process title stand for."""
    titles = sorted(set(filter(None, map(title_parts, job.members))))
    if all(len(parts) == 1 for parts in titles):
        return {parts: parts[0] for parts in titles}
    # Several numbers give a rank only by their place among the other titles, which a paste may have left out.
    return {parts: rank for rank, parts in enumerate(titles)} if job.watched or not any(titles[0]) else {}


def _numbered_ranks(job: Job) -> tuple[_Claims, _Ranks]:
    titles, in_nccl = _by_title(job), ranks_in_nccl(job)
    claims: _Claims = {}
    ranks: _Ranks = dict.fromkeys(job.members)
    parents_first = (proc for root in job.members if root.parent is None for proc in (root, *root.descendants()))
    for proc in parents_first:
        ranks[proc] = ranks[proc.parent] if proc.parent else None
        is_helper = bool(proc.roles & HELPER_ROLES)
        if is_wrapper(proc) or (is_helper and proc.parent):
            continue
        claim = claim_of(proc, titles, in_nccl.get(proc))
        if claim and claim[0] != ranks[proc]:
            ranks[proc] = claim[0]
            if not is_helper:
                claims[proc] = claim
    for proc in _false_claimants(claims):
        ranks[proc] = None
        del claims[proc]
    return claims, ranks


def _false_claimants(claims: _Claims) -> list[ProcessNode]:
    """Return the processes that claim a real rank's number without having its variable.

    Under srun and torchrun, a daemon that the job has started is left with the number of its node's launcher.
    """
    taken = {rank for proc, (rank, _) in claims.items() if standard().rank in proc.variables}
    doubtful = (proc for proc in claims if proc.coverage.family and standard().rank not in proc.variables)
    return [proc for proc in doubtful if claims[proc][0] in taken]


def _dead_ranks(launcher: ProcessNode, numbered: _Claims, ranks: _Ranks) -> _Claims:
    """Return a launcher's dead children as its missing ranks, if the counts fit. A zombie's environment is gone."""
    living = [child for child in launcher.children if child in numbered]
    dead = [child for child in launcher.children if child.record.exit and ranks[child] is None]
    rank, size = numbered[living[0]]
    count = number(living[0], standard().local_size) or size
    if not dead or count != len(living) + len(dead):
        return {}
    first = 0 if count == size else rank - (number(living[0], standard().local_rank) or 0)
    missing = sorted(set(range(first, first + count)) - {ranks[child] for child in living})
    if len(missing) != len(dead):
        return {}
    return {child: (missing_rank, size) for child, missing_rank in zip(dead, missing, strict=True)}


def _latecomers(numbered: _Claims) -> tuple[list[ProcessNode], list[int]]:
    """Return the processes that may be the ranks missing from a rendezvous, and the missing ranks.

    A library that keeps the rank in its own state, as JAX does, has none there before `initialize()`. Nor has a
    process a rank in NCCL before it makes its first communicator, or after it has destroyed its last.
    """
    may_be_forming = (proc for proc in numbered if proc.main.mechanism == "rendezvous" or not proc.main.wait.stack)
    joined = [proc for proc in may_be_forming if proc.record.rank_state]
    joined += [proc for proc in numbered if communicators_of(proc) and standard().rank not in proc.variables]
    size = max((numbered[proc][1] or 0 for proc in joined), default=0)
    missing = sorted(set(range(size)) - {rank for rank, _ in numbered.values()})
    return (_unnumbered_relatives(joined, numbered) if missing else []), missing


def _unnumbered_relatives(procs: list[ProcessNode], numbered: _Claims) -> list[ProcessNode]:
    """Return the children and siblings of the processes that are Python programs with no rank."""
    parents = dict.fromkeys(parent for proc in procs for parent in (proc, proc.parent) if parent)
    near = (proc for parent in parents for proc in parent.children if proc not in numbered and proc not in parents)
    return [proc for proc in near if proc.record.python and not proc.dead and not proc.roles & HELPER_ROLES]


def _is_listed_among(proc: ProcessNode, ranks: Collection[ProcessNode]) -> bool:
    """Return whether a row of ps fits the ranks, which have one parent and start together, before their workers."""
    parents = {rank.record.parent for rank in ranks}
    if proc.record.parent and None not in parents:
        return proc.record.parent in parents
    pids = [rank.record.pid for rank in ranks if rank.record.pid]
    return bool(pids) and proc.record.parent not in pids and min(pids) - 1 <= (proc.record.pid or 0) <= max(pids) + 1


def _is_in_a_collective(proc: ProcessNode) -> bool:
    return any(thread.has("collective") for thread in proc.threads)


def _is_launched(proc: ProcessNode) -> bool:
    return proc.parent is not None and "launcher" in proc.parent.roles and not proc.dead


def _further_ranks(job: Job, candidates: list[ProcessNode], numbered: _Claims) -> list[ProcessNode]:
    """Return the candidates that are ranks too, in a job where some ranks have numbers. One may come twice."""
    dead = (proc for proc in candidates if proc.dead and not proc.coverage.family)
    ranks = [proc for proc in dead if _is_listed_among(proc, numbered)]
    ranks += filter(_is_in_a_collective, candidates)
    if not job.watched:
        ranks += [proc for proc in candidates if proc.main.has("communicates")]
    return ranks + [proc for proc in candidates if _is_launched(proc) and proc.record.environment is None]


def _ranks_by_waits(job: Job, candidates: list[ProcessNode]) -> list[ProcessNode]:
    """Return the candidates that wait for peers, and their siblings, in a job where nothing gives a rank's number."""
    in_collectives = set(filter(_is_in_a_collective, candidates))
    communicating = [proc for proc in candidates if proc.main.has("communicates")]
    if not in_collectives and (len(communicating) < 2 or job.watched):
        launched = list(filter(_is_launched, candidates))
        return launched if len(launched) > 1 else []
    parents = {proc.parent for proc in (*in_collectives, *communicating)}
    siblings = (proc for proc in candidates if proc.parent in parents and proc not in parents)
    return [proc for proc in siblings if proc.python_threads or proc in in_collectives or not proc.coverage.family]


def _groups(numbered: _Claims, unnumbered: list[ProcessNode], ranks: _Ranks) -> list[Group]:
    """Return one group, unless living ranks share a number, as the ranks of several jobs under one script do."""
    living = [ranks[proc] for proc in numbered if proc.coverage.family and not proc.dead]
    are_several_jobs = len(set(living)) < len(living)
    launches = {proc: proc.variables.get(standard().port) or proc.parent for proc in (*numbered, *unnumbered)}
    by_job = grouped((launch if are_several_jobs else None, proc) for proc, launch in launches.items())
    groups = []
    for members in by_job.values():
        size = max((numbered[proc][1] or 0 for proc in members if proc in numbered), default=0)
        groups.append(Group(sorted(members, key=lambda proc: (ranks[proc] is None, ranks[proc] or 0)), size or None))
    return groups


def gpu_of(proc: ProcessNode) -> Gpu | None:
    """Return the GPU that the process holds, or else, for a rank, the GPU that its environment selects."""
    is_a_rank = proc.group is not None or proc.alone
    if proc.held_gpu or not is_a_rank or not proc.uses_cuda:
        return proc.held_gpu
    local_ranks = (number(proc, name) for name in local_rank_variables())
    return gpu_by_environment(proc, next((local for local in local_ranks if local is not None), proc.rank or 0))


def arrange(job: Job) -> tuple[list[Group], _Ranks]:
    numbered, ranks = _numbered_ranks(job)
    for launcher in dict.fromkeys(proc.parent for proc in numbered if proc.coverage.family and proc.parent):
        numbered |= _dead_ranks(launcher, numbered, ranks)
    late, missing = _latecomers(numbered)
    if len(late) == len(missing) == 1:
        numbered[late[0]] = missing[0], None
    ranks |= dict.fromkeys(late) | {proc: rank for proc, (rank, _) in numbered.items()}
    rankless = (proc for proc in job.members if ranks[proc] is None)
    candidates = [proc for proc in rankless if not proc.roles & HELPER_ROLES and not is_wrapper(proc)]
    unnumbered = _further_ranks(job, candidates, numbered) if numbered else _ranks_by_waits(job, candidates)
    return _groups(numbered, late + unnumbered, ranks), ranks
