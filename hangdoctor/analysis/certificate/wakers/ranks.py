"""The wakers of a wait for a collective or the GPU: the ranks that have not come, or else the GPUs and the network."""

import re
from dataclasses import dataclass

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate import stillness
from hangdoctor.analysis.certificate.terms import Objection
from hangdoctor.analysis.certificate.wakers.base import Anyone, Wakers, party_unseen
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Group, Job, Node, ProcessNode, RecordedGroup, ThreadNode, gpu_load, ports
from hangdoctor.analysis.job.communicators import communicators_of, have_advanced
from hangdoctor.analysis.parties import calls, family, native
from hangdoctor.analysis.parties.idle_ranks import queued_ranks
from hangdoctor.analysis.parties.ranks import autograd_thread, awaits_every_rank, communicating, held_by_callback
from hangdoctor.analysis.progress import traffic
from hangdoctor.analysis.topology.entries import has_left

_REPLAY = re.compile("replay|graph_?launch", re.IGNORECASE)


@dataclass(frozen=True)
class Departed(Node):
    """A rank whose main code has ended."""

    proc: ProcessNode


def _spin_may_compute(procs: list[ProcessNode]) -> Objection | None:
    """Return an objection if a spin was only guessed to be a wait for the GPU, and nothing else shows that wait."""
    for proc in procs:
        main = proc.main
        is_seen_to_wait = not main.has("guessed") and (main.has("cuda") or main.has("collective"))
        guessed = next((thread for thread in proc.threads if thread.has("guessed")), None)
        if guessed and not is_seen_to_wait:
            return Objection("read", fact("objection.spin_may_compute", who=guessed))
    return None


def _gpu_may_work(proc: ProcessNode) -> Objection | None:
    """Return an objection if a process's GPU works, or was not read."""
    waits_for_it = any(thread.has("cuda") for thread in proc.threads)
    if waits_for_it and not proc.host.gpus:
        return Objection("read", fact("objection.gpu_unread", who=proc), fact("next.read_gpu"))
    # Where the driver does not say which GPU is the process's, any may be.
    unplaced = proc.host.gpus if waits_for_it else ()
    gpus = [proc.gpu] if proc.gpu else unplaced
    for gpu in gpus:
        # A GPU that has no readings, as under MIG, only leaves the wait open.
        if (load := gpu_load.load(gpu)) in ("working", "unclear"):
            key = "objection.gpu_works" if load == "working" else "objection.gpu_may_work"
            return Objection("still", fact(key, index=gpu.index, gpu=gpu))
    return None


def _data_may_move(procs: list[ProcessNode]) -> Objection | None:
    """Return an objection unless the GPUs, NCCL and shared memory of these processes are seen to carry no work."""
    if objection := next(filter(None, map(_gpu_may_work, procs)), None):
        return objection
    if launcher := next(filter(have_advanced, procs), None):
        return Objection("still", fact("objection.nccl_advances", who=launcher))
    # A spin in one call after another looks the same as a spin in one.
    if sender := next(filter(traffic.passes_messages, procs), None):
        return Objection("still", fact("objection.messages_pass", who=sender))
    return None


def _port_moves_data(procs: list[ProcessNode]) -> Objection | None:
    for host in dict.fromkeys(proc.host for proc in procs):
        if port := next(filter(ports.transferred_bytes, host.snapshot.ports), None):
            moved, name = ports.transferred_bytes(port), ports.name_of(port)
            return Objection("still", fact("objection.port_moves", bytes=moved, port=name, host=host.snapshot.host))
    return None


def _may_replay_unseen(proc: ProcessNode) -> Objection | None:
    """Return an objection if a rank waits in a loop that replays a CUDA graph, and whose iterations leave no trace."""
    thread = communicating(proc)
    loop = progress.enclosing_loop(thread) if thread and thread.has("cuda") else None
    if loop is None or loop.source.kind == "for" or not any(map(_REPLAY.search, loop.source.calls)):
        return None
    # On the network, NCCL counts each replay.
    is_counted = any(part.transfers for part in communicators_of(proc))
    if loop.source.counters or is_counted:
        return None
    return Objection("still", fact("objection.replays_unseen", who=proc), time_may_tell=False)


def _of_ranks_inside(job: Job, procs: list[ProcessNode]) -> Wakers:
    """Return the wakers of a call in which every rank that was seen already waits."""
    threads = [thread for proc in procs if (thread := communicating(proc))]
    objection = _spin_may_compute(procs) or _data_may_move(procs)
    operations = {thread.wait.operation for thread in threads}
    are_collectives = all(name and "send" not in name and "recv" not in name for name in operations)
    # A port also carries storage and other jobs. No transfer is under way between calls of different kinds.
    if not (are_collectives and len(operations) > 1):
        objection = objection or _port_moves_data(procs)
    # A process that could not be read may be a rank that has not come.
    unread = (Anyone(proc) for proc in family.unread_processes(job) if proc.group is None)
    return Wakers((*threads, *unread), outside=fact("outside.network"), objection=objection)


def _late_party(proc: ProcessNode) -> Node:
    """Return what keeps a rank from a call."""
    if proc.main.has("halted"):
        return proc.main
    return Departed(proc) if has_left(proc) else communicating(proc) or proc.main


def of_departed(job: Job, node: Departed) -> Wakers:
    """Return the wait of a rank's shutdown. A thread that still runs, as a heartbeat does, leaves the wait open."""
    if any(thread.may_be_working for thread in node.proc.threads):
        return Wakers(outside=fact("outside.other_threads", who=node.proc))
    return Wakers((node.proc.main,))


def of_group(job: Job, group: Group) -> Wakers:
    """Return the ranks that are outside a collective with no record. The collective is taken to need them all."""
    inside = [proc for proc in group.members if not proc.main.has("halted") and communicating(proc)]
    late = [proc for proc in group.members if proc.main.has("halted") or not communicating(proc)]
    queued = dict.fromkeys(queued_ranks(group))
    late = [proc for proc in late if proc not in queued]
    if not late:
        unseen = next(filter(None, map(_may_replay_unseen, inside)), None)
        return Wakers(objection=unseen) if unseen else _of_ranks_inside(job, [*inside, *queued])
    parties, is_assumed = tuple(map(_late_party, late)), not awaits_every_rank(group)
    # A subgroup's call needs neither a rank that has finished, nor a rank that is stuck.
    have_finished = all(proc.dead and not (proc.record.exit and proc.record.exit.status) for proc in late)
    outside = fact("outside.network") if is_assumed and have_finished else None
    return Wakers(parties, "all", outside, is_named=not is_assumed, objection=_spin_may_compute(inside))


def of_recorded_group(job: Job, group: RecordedGroup) -> Wakers:
    inside = [rank.proc for rank in group.waiting if rank.proc]
    if calls.do_differ(group):
        return Wakers(is_named=group.source != "counters")
    late = [rank.proc for rank in group.absent if rank.proc]
    late += [rank.proc for rank in group.unread if rank.proc and not communicating(rank.proc)]
    late += [proc for proc in inside if proc.main.has("halted")]
    if not late:
        return _of_ranks_inside(job, [*inside, *(rank.proc for rank in group.unread if rank.proc)])
    # On a GPU a call may end on one rank long before the others reach it, so there the records prove nothing.
    return Wakers(tuple(map(_late_party, late)), "all", is_named=not group.on_gpu, objection=_spin_may_compute(inside))


def _awaited_calls(job: Job, thread: ThreadNode) -> list[Node]:
    rank = job.recorded.get(thread.proc)
    if rank is None or thread.mechanism == "rendezvous":
        return []
    # gloo records no send or receive (torch 2.13), and the GPU does not wait for gloo.
    is_transfer = any(word in thread.wait.operation for word in ("send", "recv"))
    if is_transfer or thread.has("cuda"):
        return [group for group in rank.pending if group.on_gpu]
    return [*rank.pending]


def of_collective(job: Job, thread: ThreadNode) -> Wakers:
    proc = thread.proc
    if gpu_load.load_under(thread) == "working":
        return Wakers(objection=_gpu_may_work(proc))
    if awaited := _awaited_calls(job, thread):
        return Wakers(tuple(awaited), "all" if thread.has("cuda") else "maybe all", is_named=True)
    if proc.group:
        return Wakers((proc.group,), is_named=True)
    objection = _spin_may_compute([proc]) or _data_may_move([proc]) or _port_moves_data([proc])
    return Wakers(outside=fact("outside.network"), objection=objection)


def of_gpu(job: Job, thread: ThreadNode) -> Wakers:
    proc = thread.proc
    if worker := autograd_thread(thread):
        return Wakers((worker,), is_named=True)
    if helper := native.computing_for(thread):
        return Wakers(objection=stillness.at_work(helper))
    if held_by_callback(thread):
        return Wakers(tuple(native.callbacks(thread)))
    wakers = of_collective(job, thread)
    if proc.group or gpu_load.load(proc.gpu) == "waiting":
        return wakers
    # With no GPU work under way, the thread may be waiting for input from another thread.
    return wakers._replace(parties=(Anyone(proc),))


def of_finalize(job: Job, thread: ThreadNode) -> Wakers:
    members = thread.proc.group.members if thread.proc.group else []
    if staying := [proc.main for proc in members if not (proc.dead or proc.main.has("leaves"))]:
        return Wakers(tuple(staying), "all", is_named=True)
    return party_unseen(thread)
