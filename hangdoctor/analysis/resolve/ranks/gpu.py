"""Waits for the GPU. With NCCL a collective returns at once, and its wait shows only here."""

import functools
from collections import Counter

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Group, Job, ProcessNode, RecordedGroup, RecordedRank, ThreadNode, gpu_load
from hangdoctor.analysis.job.communicators import communicators_of
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import native
from hangdoctor.analysis.parties.ranks import autograd_thread, communicating, held_by_callback
from hangdoctor.analysis.records.communicators import within_one_process
from hangdoctor.analysis.records.signatures import differing_calls
from hangdoctor.analysis.resolve import candidates, native_pools
from hangdoctor.analysis.resolve.base import guesses, leads_on, resolves, stuck, unclear, unexplained
from hangdoctor.analysis.resolve.ranks import odd_call
from hangdoctor.model import Culprit

# Each of those ranks is an entry of its own, so a few edges lose nothing and keep the graph linear.
_MOST_AWAITED = 8


def _blocking_groups(rank: RecordedRank, thread: ThreadNode) -> list[RecordedGroup]:
    """Return the groups whose pending call the thread is inside. Only a call on the CPU blocks where it is made."""
    on_cpu = {group: call.stack for group, call in rank.pending.items() if not group.on_gpu and call.stack}
    lines = {(frame.file, frame.line) for frame in thread.wait.stack} if on_cpu else set()
    return [group for group, stack in on_cpu.items() if {(file, line) for _, file, line in stack} <= lines]


def recorded_wait(job: Job, thread: ThreadNode) -> Need | None:
    """Return the wait for a collective that the rank has on record as pending."""
    rank = job.recorded.get(thread.proc)
    if rank is None or not rank.pending or thread.mechanism == "rendezvous":
        return None
    # The records are of one instant, which says nothing of where a thread that advances spends its time.
    if thread.motion == "advancing":
        return None
    blocking = _blocking_groups(rank, thread) if thread.has("collective") else []
    groups = blocking[-1:] or rank.awaited
    # gloo records no send or receive (torch 2.13), and the GPU does not wait for gloo.
    is_transfer = "send" in thread.wait.operation or "recv" in thread.wait.operation
    if not groups[0].on_gpu and (is_transfer or thread.has("cuda")):
        return None
    return leads_on(map(Edge, groups), any_of=len(groups) > 1)


@resolves("backward")
def backward(job: Job, thread: ThreadNode) -> Need:
    if worker := autograd_thread(thread):
        return leads_on([Edge(worker, inferred=fact("inferred.autograd"))])
    return device(job, thread)


def _in_kernel(ranking: Ranking, key: str, thread: ThreadNode, inferred: Fact | None = None) -> Need:
    gpu = thread.proc.gpu
    thing = fact("thing.gpu", index=gpu.index, gpu=gpu) if gpu else None
    # The kernel of a process with peers may be one that only waits for them, and its GPU is then sound.
    has_peers = thread.proc.group or communicators_of(thread.proc)
    now = fact("now.name_the_kernel") if has_peers and ranking == Ranking.STUCK else None
    return Need(End(ranking, "gpu_kernel", fact(key, who=thread), thing, inferred=inferred, now=now))


@functools.lru_cache(maxsize=1)  # every late rank of a world asks
def _outside_communication(job: Job, group: Group) -> list[ThreadNode]:
    """Return the main threads of the ranks that wait for no other rank, the halted ones first."""
    free = (proc for proc in group.members if not (proc in job.recorded and job.recorded[proc].pending))
    outside = [proc.main for proc in free if not communicating(proc) and not proc.main.is_idle]
    return sorted(outside, key=lambda thread: not thread.has("halted"))[:_MOST_AWAITED]


@functools.lru_cache(maxsize=1)  # every late rank of a job asks
def _ends_of_late_ranks(job: Job) -> dict[ProcessNode | None, End]:
    """Return an end for each late rank that its group's records do not show to be stuck in a kernel of its own."""
    ends: dict[ProcessNode | None, End] = {}
    for group in (group for group in job.recorded_groups if group.absent):
        if end := odd_call.skipped(group) or _one_of_several(group):
            ends |= {rank.proc: end for rank in group.absent if rank.proc not in ends}
    return ends


def _one_of_several(group: RecordedGroup) -> End | None:
    """Return the end for several late ranks that wait for their GPUs. All but one may only wait for that one."""
    late = [rank for rank in group.absent if not rank.pending and rank.proc and _waits_for_a_kernel(rank.proc.main)]
    if len(late) < 2:
        return None
    reason = fact("end.never_queued", group=group, ranks=[rank.rank for rank in late])
    why, now = fact("inferred.nothing_pending"), fact("now.name_the_kernel")
    return End(Ranking.STUCK, "gpu_kernel", reason, blame=Culprit(), inferred=why, now=now)


def _waits_for_a_kernel(thread: ThreadNode) -> bool:
    return thread.has("cuda") and gpu_load.load_under(thread) not in ("idle", "working")


def _late_with_nothing_pending(job: Job, thread: ThreadNode) -> Need:
    """Return the wait of a late rank for its GPU: for a kernel of its own, or for a call that left no record."""
    if outside := _outside_communication(job, thread.proc.group) if thread.proc.group else []:
        why = fact("inferred.unrecorded_call", who=thread)
        return leads_on(Edge(main, inferred=why) for main in outside)
    if end := _ends_of_late_ranks(job).get(thread.proc):
        return Need(end)
    return _in_kernel(Ranking.STUCK, "end.gpu_kernel", thread, fact("inferred.nothing_pending"))


def _for_peers(thread: ThreadNode) -> Need | None:
    """Return the wait for a collective of all ranks, which is assumed wherever a rank with peers waits for its GPU."""
    group = thread.proc.group
    size = max(len(group.members), group.size or 1) if group else 0
    if group is None or (size == 1 and not thread.proc.rank):
        return None
    why = fact("inferred.executor_is_collective" if native.awaits_executor(thread) else "inferred.gpu_is_collective")
    return leads_on([Edge(group, inferred=None if thread.mechanism == "backward" else why)])


def _has_peers_elsewhere(proc: ProcessNode) -> bool:
    own = Counter((part.name, part.size) for part in communicators_of(proc))
    return any(count < size for (_, size), count in own.items())


def _among_own_gpus(thread: ThreadNode) -> End | None:
    """Return the end for a process that drives several GPUs, if some have launched other calls than the rest."""
    for group in within_one_process(thread.proc):
        sides = [[rank for rank, _ in side] for side in differing_calls(group)] or [group.absent, group.waiting]
        if odd := sorted(rank.rank for rank in min(sides, key=len)):
            reason = fact("end.gpus_differ", who=thread.proc, odd=odd, name=group.name)
            # Another thread may drive that GPU, and be stuck for a reason of its own.
            return End(Ranking.WAITING, "rank_mismatch", reason, inferred=fact("inferred.from_launches"))
    return None


def _without_peers(thread: ThreadNode, load: gpu_load.Load | None) -> Need:
    proc = thread.proc
    if end := _among_own_gpus(thread):
        return Need(end, guesses(candidates.other_threads(thread), "possible", "inferred.may_owe_input"))
    frames = (frame for sibling in proc.threads for frame in proc.host.stack(sibling.wait.sample.native))
    has_nccl_frames = any("nccl" in f"{frame.function} {frame.library}".lower() for frame in frames)
    # A paste of one rank does not say that there are others, but its frames may.
    is_a_pasted_rank = "distributed" in thread.roles and not proc.coverage.family
    uses_nccl = has_nccl_frames or is_a_pasted_rank or _has_peers_elsewhere(proc)
    may_run_kernel = load != "idle" if load else thread.has("cuda")
    if may_run_kernel and not uses_nccl:
        inferred = fact("inferred.busy_is_endless" if load else "inferred.no_gpu_readings")
        return _in_kernel(Ranking.STUCK, "end.gpu_kernel", thread, inferred)
    edges = guesses(candidates.other_threads(thread), "possible", "inferred.may_owe_input")
    if native.awaits_executor(thread):
        edges += native_pools.awaited_by(thread)
    without_readings = "why.nccl_peers" if uses_nccl else "why.no_reason"
    return Need(unexplained(thread, "why.gpu_idle" if load else without_readings), edges)


@resolves("gpu")
def device(job: Job, thread: ThreadNode) -> Need:
    if helper := native.computing_for(thread):
        return Need(unclear(fact("end.gpu_beside_computing", who=thread, other=helper)))
    load = gpu_load.load_under(thread)
    if load == "working":
        return _in_kernel(Ranking.UNCLEAR, "end.gpu_works", thread)
    if held_by_callback(thread):
        return leads_on(native_pools.awaited_by(thread))
    if native.awaits_executor(thread) and (lost := native_pools.lost_at_fork(thread)):
        return Need(lost)
    if need := recorded_wait(job, thread):
        return need
    rank = job.recorded.get(thread.proc)
    has_none_pending = (
        rank is not None and not rank.pending and (rank.source == "memory" or communicators_of(thread.proc))
    )
    # A rank is in no collective if it has none pending, and its peers wait for its next call.
    is_only_late = rank and has_none_pending and rank.is_late
    if is_only_late and load != "idle" and thread.has("cuda"):
        return _late_with_nothing_pending(job, thread)
    return _for_peers(thread) or _without_peers(thread, load)


@resolves("driver")
def driver(job: Job, thread: ThreadNode) -> Need:
    return Need(stuck(thread, "driver_stall", "end.driver"))
