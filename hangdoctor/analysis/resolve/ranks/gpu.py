"""Waits for the GPU. With NCCL a collective returns at once, and its wait shows only here."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode, gpu_load
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import native
from hangdoctor.analysis.parties.ranks import autograd_thread, held_by_callback
from hangdoctor.analysis.resolve import candidates, native_pools
from hangdoctor.analysis.resolve.candidates import guesses, unexplained
from hangdoctor.analysis.resolve.registry import resolves


def has_peers(thread: ThreadNode) -> bool:
    group = thread.proc.group
    return group is not None and (len(group.members) > 1 or (group.size or 1) > 1 or bool(thread.proc.rank))


def recorded_wait(thread: ThreadNode) -> Need | None:
    """The wait for a collective that the rank has on record as pending."""
    rank = thread.proc.recorded
    # The records are of one instant, which says nothing of where a thread that advances spends its time.
    if rank is None or not rank.pending or thread.motion == "advancing" or thread.mechanism == "rendezvous":
        return None
    on_cpu = {group: call for group, call in rank.pending.items() if not group.on_gpu}
    frames = {(each.file, each.line) for each in thread.wait.stack} if on_cpu else ()
    # A call on the CPU blocks where it is made, unless it is asynchronous.
    blocking = [group for group, call in on_cpu.items() if call.stack and all(f[1:] in frames for f in call.stack)]
    groups = blocking[-1:] if blocking and thread.has("collective") else rank.awaited
    # gloo records no send or receive (torch 2.13), and the GPU does not wait for gloo.
    is_transfer = any(word in thread.wait.operation for word in ("send", "recv"))
    if not groups[0].on_gpu and (is_transfer or thread.has("cuda")):
        return None
    return Need(unexplained(thread), tuple(map(Edge, groups)), any_of=len(groups) > 1)


def _is_only_late(proc: ProcessNode) -> bool:
    """It has nothing pending, and its peers wait for a call that it has not made, so it is in no collective."""
    rank = proc.recorded
    return rank is not None and rank.source == "memory" and not rank.pending and rank.is_late


@resolves("backward")
def backward(job: Job, thread: ThreadNode) -> Need:
    if worker := autograd_thread(thread):
        return Need(unexplained(thread), (Edge(worker, inferred=fact("inferred.autograd")),))
    return device(job, thread)


def _uses_nccl(proc: ProcessNode) -> bool:
    frames = (frame for each in proc.threads for frame in proc.host.stack(each.wait.sample.native))
    return any("nccl" in f"{frame.function} {frame.library}".lower() for frame in frames)


@resolves("gpu")
def device(job: Job, thread: ThreadNode) -> Need:
    proc, load = thread.proc, gpu_load.load_under(thread)
    in_executor = thread.mechanism == "gpu" and not thread.has("cuda")
    if helper := native.computing_for(thread):
        return Need(End(Ranking.UNCLEAR, "unknown", fact("end.gpu_beside_computing", who=thread, other=helper)))
    unit = fact("thing.gpu", index=proc.gpu.index, gpu=proc.gpu) if proc.gpu else None
    if load == "working":
        return Need(End(Ranking.UNCLEAR, "gpu_kernel", fact("end.gpu_works", who=thread), unit))
    if held_by_callback(thread):
        return Need(unexplained(thread), native_pools.awaited_by(thread))
    if in_executor and (lost := native_pools.lost_at_fork(thread)):
        return Need(lost)
    if need := recorded_wait(thread):
        return need
    if load != "idle" and thread.has("cuda") and _is_only_late(proc):
        reason, why = fact("end.gpu_kernel", who=thread), fact("inferred.nothing_pending")
        return Need(End(Ranking.STUCK, "gpu_kernel", reason, unit, inferred=why))
    if has_peers(thread) and proc.group:
        why = fact("inferred.executor_is_collective" if in_executor else "inferred.gpu_is_collective")
        guess = None if thread.mechanism == "backward" else why
        return Need(unexplained(thread), (Edge(proc.group, inferred=guess),))
    # A paste of one rank does not say that there are others, but its frames may.
    uses_nccl = _uses_nccl(proc) or ("distributed" in thread.roles and not proc.coverage.family)
    if load == "idle" or uses_nccl or (load is None and not thread.has("cuda")):
        end = unexplained(thread, "why.gpu_idle" if load else "why.nccl_peers" if uses_nccl else "why.no_reason")
        edges = guesses(candidates.other_threads(thread), "possible", "inferred.may_owe_input")
        return Need(end, edges + (native_pools.awaited_by(thread) if in_executor else ()))
    inferred = fact("inferred.busy_is_endless" if load else "inferred.no_gpu_readings")
    return Need(End(Ranking.STUCK, "gpu_kernel", fact("end.gpu_kernel", who=thread), unit, inferred=inferred))


@resolves("driver")
def driver(job: Job, thread: ThreadNode) -> Need:
    return Need(End(Ranking.STUCK, "driver_stall", fact("end.driver", who=thread)))
