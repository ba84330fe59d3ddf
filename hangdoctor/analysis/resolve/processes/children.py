"""Waits between processes: pools, multiprocessing's queues and the DataLoader."""

from dataclasses import replace

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family, holders, serving
from hangdoctor.analysis.resolve import base
from hangdoctor.analysis.resolve.base import guesses, leads_on, resolves, stuck, unexplained
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.rows import Role


def _workers(proc: ProcessNode, role: Role) -> list[ProcessNode]:
    """Return the children with that role. A paste seldom names parents, so there any process of the rank may be one."""
    children = family.live_children(proc)
    if not proc.coverage.family:
        children += [loose for loose in proc.host.procs if loose.parent is None and loose.rank in (None, proc.rank)]
    return [worker for worker in children if role in worker.roles and worker is not proc]


def _edges_to_busy(workers: list[ThreadNode]) -> tuple[Edge, ...]:
    busy = [worker for worker in workers if not worker.is_idle]
    why = fact("inferred.only_busy_worker") if len(busy) == 1 < len(workers) else None
    return tuple(Edge(worker, "firm", why) for worker in busy)


def _edges_to_carriers(thread: ThreadNode, workers: list[ProcessNode]) -> tuple[Edge, ...]:
    """Return edges to the feeder, handler and pin-memory threads, which a result passes through."""
    helpers = (helper for proc in (thread.proc, *workers) for helper in proc.python_threads if helper is not proc.main)
    busy = (helper for helper in helpers if helper is not thread and not helper.is_idle)
    return guesses(busy, "possible", "inferred.may_carry")


def _may_be_starting(parent: ProcessNode, workers: list[ProcessNode]) -> list[ThreadNode]:
    """Return the main threads of the children that are not yet recognisable as workers."""
    return [proc.main for proc in family.live_children(parent) if proc not in workers]


@resolves("pool")
def pool(job: Job, thread: ThreadNode) -> Need:
    proc, workers = thread.proc, _workers(thread.proc, "pool_worker")
    pooled = [worker for worker in proc.python_threads if "pool_worker" in worker.roles and worker is not proc.main]
    if edges := _edges_to_busy([*(worker.main for worker in workers), *pooled]):
        return leads_on(edges)
    if handler := holders.busy_result_handler(proc):
        return base.waits_for("relation.callback", handler)
    starting = _may_be_starting(proc, workers)
    edges = _edges_to_carriers(thread, workers) + guesses(starting, "possible", "inferred.may_be_starting")
    some_are_unread = any(main.mechanism == "unseen" or main.proc.coverage.gaps for main in starting)
    if some_are_unread or not (workers or pooled):
        return Need(base.child_died(thread) or unexplained(thread, "why.workers_unseen"), edges)
    if failure := family.logged_failure(proc, family.OF_A_THREAD):
        reason = fact("end.pool_thread_failed", who=thread)
        return Need(End(Ranking.WAITING, "queue_starved", reason, seen=failure), edges)
    why = fact("inferred.task_lost", oom=fact("word.oom_kill") if proc.record.oom_kills else None)
    lost = stuck(thread, "child_died", "end.task_lost", fact("thing.lost_task"), inferred=why)
    return Need(base.child_died(thread) or lost, edges)


def _lost_batch(thread: ThreadNode) -> End:
    readings = (proc.record.shm_free_bytes for proc in thread.proc.host.procs)
    free = min((reading for reading in readings if reading is not None), default=None)
    reason, why = fact("end.batch_lost", who=thread), fact("inferred.batch_lost")
    end = End(Ranking.WAITING, "queue_starved", reason, inferred=why, guess=not thread.proc.coverage.family)
    if free is not None and free < thresholds.SHM_FULL_BYTES:
        return replace(end, seen=fact("seen.shm_full", free=free), now=fact("now.more_shm"))
    return replace(end, seen=family.logged_failure(thread.proc, family.TRACEBACK))


@resolves("dataloader")
def loader(job: Job, thread: ThreadNode) -> Need:
    workers = _workers(thread.proc, "loader_worker")
    if edges := _edges_to_busy([worker.main for worker in workers]):
        return leads_on(edges)
    starting = _may_be_starting(thread.proc, workers)
    edges = _edges_to_carriers(thread, workers)
    edges += guesses(starting, "possible" if workers else "likely", "inferred.may_be_starting")
    if not workers or any(main.mechanism == "unseen" for main in starting):
        return Need(base.child_died(thread) or unexplained(thread, "why.loader_workers_unseen"), edges)
    return Need(base.child_died(thread) or _lost_batch(thread), edges)


def _channel_peers(thread: ThreadNode) -> list[ProcessNode]:
    proc = thread.proc
    # ZeroMQ waits on an eventfd, which has no other end.
    if any(file.kind != "other" for file in thread.wait.files):
        return [peer for file in thread.wait.files for peer in far_ends(proc, file)]
    peers = family.live_children(proc)
    if proc.parent:
        peers += [proc.parent, *family.live_children(proc.parent)]
    if not proc.coverage.family and not proc.group:
        peers += [rank for rank in proc.host.procs if rank.group]
    return [peer for peer in peers if peer is not proc]


def _dead_peer(thread: ThreadNode) -> End | None:
    """Return an end for a dead child or sibling. Workers share a log, so a traceback in a worker's is a sibling's."""
    proc = thread.proc
    if not proc.parent:
        return base.child_died(thread)
    dead_child = base.child_died(thread) if proc.children or proc.record.ended_children else None
    return dead_child or base.child_died(thread, proc.parent)


@resolves("channel")
def channel(job: Job, thread: ThreadNode) -> Need:
    """Guess who would send. That cannot be observed, since after a fork nearly every relative holds both ends."""
    proc, peers = thread.proc, _channel_peers(thread)
    senders = [peer.main for peer in peers if "launcher" not in peer.roles and not peer.main.is_idle]
    if failure := _dead_peer(thread):
        # A dead peer is the likelier cause, so skip peers that wait in the same place, or for this process.
        elsewhere = (sender for sender in senders if sender.wait.place != thread.wait.place)
        senders = [sender for sender in elsewhere if sender.proc is not proc.parent or sender.mechanism != "child"]
    edges = guesses(senders, "likely", "inferred.could_send") + _edges_to_carriers(thread, peers)
    servers = serving.listeners(proc.parent or proc)
    if servers and not family.failed_children(proc):
        return Need(base.awaits_request(servers[0]), edges, any_of=True)
    if senders or proc.coverage.family:
        starved = base.starved(thread, "inferred.senders_wait" if senders else "inferred.no_sender")
    else:
        starved = unexplained(thread, "why.other_side_unseen")
    return Need(failure or starved, edges, any_of=True)
