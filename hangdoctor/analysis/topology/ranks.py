"""Which processes are ranks, which serve them, and in which groups they wait for each other."""

from collections import Counter, defaultdict
from collections.abc import Collection

from hangdoctor.analysis.job import Group, Job, Placement, ProcessNode
from hangdoctor.analysis.job.gpu_load import gpu_by_environment
from hangdoctor.analysis.topology.claims import (
    HELPER_ROLES,
    Claim,
    claim_of,
    is_wrapper,
    number,
    title_parts,
)
from hangdoctor.knowledge.ranks import local_rank_variables, standard

_Claims = dict[ProcessNode, Claim]
_Ranks = dict[ProcessNode, int | None]
"""A worker has the rank that it serves."""


def _by_title(job: Job) -> dict[tuple[int, ...], int]:
    """A title with several numbers gives a rank only by its place among the others, which a paste may have left out."""
    titles = sorted(set(filter(None, map(title_parts, job.members))))
    if all(len(parts) == 1 for parts in titles):
        return {parts: parts[0] for parts in titles}
    return {parts: at for at, parts in enumerate(titles)} if job.watched or not any(titles[0]) else {}


def _numbered_ranks(job: Job) -> tuple[_Claims, _Ranks]:
    titles = _by_title(job)
    claims: _Claims = {}
    ranks: _Ranks = dict.fromkeys(job.members)
    for root in (proc for proc in job.members if proc.parent is None):
        for proc in (root, *root.descendants()):
            ranks[proc] = ranks[proc.parent] if proc.parent else None
            claim = None if is_wrapper(proc) else claim_of(proc, titles)
            if claim and claim[0] != ranks[proc] and not (proc.parent and proc.roles & HELPER_ROLES):
                ranks[proc] = claim[0]
                if not proc.roles & HELPER_ROLES:
                    claims[proc] = claim
    # Under srun and torchrun, a daemon that the job has started is left with the number of its node's launcher.
    taken = {claim[0] for proc, claim in claims.items() if standard().rank in proc.variables}
    for proc in [each for each in claims if each.coverage.family and standard().rank not in each.variables]:
        if ranks[proc] in taken:
            ranks[proc] = None
            del claims[proc]
    return claims, ranks


def _dead_ranks(numbered: _Claims, ranks: _Ranks) -> _Claims:
    """A zombie's environment is gone. Where the count fits, a launcher's dead children are its missing ranks."""
    found: _Claims = {}
    for launcher in dict.fromkeys(proc.parent for proc in numbered if proc.coverage.family and proc.parent):
        living = [child for child in launcher.children if child in numbered]
        dead = [child for child in launcher.children if child.record.exit and ranks[child] is None]
        rank, size = numbered[living[0]]
        first, count = (
            rank - (number(living[0], standard().local_rank) or 0),
            number(living[0], standard().local_size) or size,
        )
        first = 0 if count == size else first
        if dead and count == len(living) + len(dead):
            missing = sorted(set(range(first, first + count)) - {ranks[child] for child in living})
            if len(missing) == len(dead):
                found |= {child: (each, size) for child, each in zip(dead, missing, strict=True)}
    return found


def _latecomers(numbered: _Claims) -> tuple[list[ProcessNode], list[int]]:
    """Processes that may be the missing ranks, and those ranks. A library's state has none until it is told."""
    may_be_forming = (proc for proc in numbered if proc.main.mechanism == "rendezvous" or not proc.main.wait.stack)
    told = [proc for proc in may_be_forming if proc.record.rank_state]
    size = max((numbered[proc][1] or 0 for proc in told), default=0)
    missing = sorted(set(range(size)) - {rank for rank, _ in numbered.values()})
    parents = dict.fromkeys(each for proc in told for each in (proc, proc.parent) if each) if missing else {}
    near = (proc for parent in parents for proc in parent.children if proc not in numbered and proc not in parents)
    return [proc for proc in near if proc.record.python and not proc.dead and not proc.roles & HELPER_ROLES], missing


def _stands_among(proc: ProcessNode, ranks: Collection[ProcessNode]) -> bool:
    """For a row of ps. Ranks have one parent, and are started together, before any of their workers."""
    parents, pids = {each.record.parent for each in ranks}, [each.record.pid for each in ranks if each.record.pid]
    if proc.record.parent and None not in parents:
        return proc.record.parent in parents
    return len(pids) > 0 and proc.record.parent not in pids and min(pids) - 1 <= (proc.record.pid or 0) <= max(pids) + 1


def _unnumbered_ranks(job: Job, numbered: _Claims, ranks: _Ranks) -> list[ProcessNode]:
    """Processes that wait for peers, and their like, although nothing gives their numbers."""
    others = [
        proc for proc in job.members if ranks[proc] is None and not proc.roles & HELPER_ROLES and not is_wrapper(proc)
    ]
    waiting = [proc for proc in others if any(thread.has("collective") for thread in proc.threads)]
    on_gpus = [proc for proc in others if proc.main.has("communicates")]
    launched = [proc for proc in others if proc.parent and "launcher" in proc.parent.roles and not proc.dead]
    if numbered:
        beside = [proc for proc in others if proc.dead and not proc.coverage.family and _stands_among(proc, numbered)]
        return [
            *beside,
            *waiting,
            *(() if job.watched else on_gpus),
            *(proc for proc in launched if proc.record.environment is None),
        ]
    if not waiting and (len(on_gpus) < 2 or job.watched):
        return launched if len(launched) > 1 else []
    parents = {proc.parent for proc in waiting + on_gpus}
    return [
        proc
        for proc in others
        if proc.parent in parents
        and proc not in parents
        and (proc.python_threads or proc in waiting or not proc.coverage.family)
    ]


def _groups(numbered: _Claims, unnumbered: list[ProcessNode], ranks: _Ranks) -> list[Group]:
    """One, unless living ranks share a number, as those of several jobs under one script do."""
    counts = Counter(ranks[proc] for proc in numbered if proc.coverage.family and not proc.dead)
    shared = any(count > 1 for count in counts.values())
    by_job: dict[object, list[ProcessNode]] = defaultdict(list)
    for proc in dict.fromkeys([*numbered, *unnumbered]):
        by_job[proc.variables.get(standard().port) or proc.parent if shared else None].append(proc)
    return [
        Group(
            sorted(members, key=lambda proc: (ranks[proc] is None, ranks[proc] or 0)),
            max((numbered[proc][1] or 0 for proc in members if proc in numbered), default=0) or None,
        )
        for members in by_job.values()
    ]


def _placement(proc: ProcessNode, rank: int | None, group: Group | None) -> Placement:
    if proc.held_gpu or not (proc.uses_cuda and (group or proc.alone)):
        return Placement(rank, group)
    local = next((found for name in local_rank_variables() if (found := number(proc, name)) is not None), rank or 0)
    return Placement(rank, group, gpu_by_environment(proc, local))


def arrange(job: Job) -> tuple[list[Group], dict[ProcessNode, Placement]]:
    numbered, ranks = _numbered_ranks(job)
    numbered |= _dead_ranks(numbered, ranks)
    late, missing = _latecomers(numbered)
    if len(late) == len(missing) == 1:
        numbered[late[0]] = missing[0], None
    ranks |= dict.fromkeys(late) | {proc: claim[0] for proc, claim in numbered.items()}
    groups = _groups(numbered, [*late, *_unnumbered_ranks(job, numbered, ranks)], ranks)
    group_of = {proc: group for group in groups for proc in group.members}
    return groups, {proc: _placement(proc, ranks[proc], group_of.get(proc)) for proc in job.members}
