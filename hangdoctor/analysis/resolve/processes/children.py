"""Waits between processes: pools, multiprocessing's queues and the DataLoader."""

import signal
from dataclasses import replace

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, Node, ProcessNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import absences, family, holders, serving
from hangdoctor.analysis.resolve import base
from hangdoctor.analysis.resolve.base import guesses, leads_on, resolves, stuck, unexplained
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.paths import package_of
from hangdoctor.knowledge.rows import Role
from hangdoctor.model import Culprit

_ON_WORKERS = ("pipe_write", "channel", "join")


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


def _may_have_remote_workers(thread: ThreadNode) -> bool:
    """Return whether the wait is a package's, such as joblib's, which may have given the work to a cluster."""
    is_a_packages = any(package_of(frame.file or "") for frame in thread.wait.stack)
    is_connected = any(file.socket and file.socket.protocol == "tcp" for file in thread.proc.record.files)
    return thread.proc.record.pool is not None or (is_a_packages and is_connected)


def _is_no_worker(child: ProcessNode) -> bool:
    """Return whether a child that has no worker's frames was read, and is not about to become one."""
    if child.coverage.gaps or child.children:
        return False
    return child.main.mechanism == "idle" if child.record.python else bool(child.record.command)


def _waits_for_workers(carrier: Node) -> bool:
    """Return whether a pool's own thread is in a wait that the loss of the workers explains."""
    return isinstance(carrier, ThreadNode) and (carrier.mechanism in _ON_WORKERS or carrier.has("shared"))


def _without_workers(thread: ThreadNode, edges: tuple[Edge, ...]) -> Need | None:
    """Return the need of a wait for workers of which none was found, if the process tree shows that there are none."""
    proc = thread.proc
    if not absences.has_whole_tree(proc) or proc.coverage.gaps or _may_have_remote_workers(thread):
        return None
    if not all(map(_is_no_worker, family.live_children(proc))):
        return None
    reason, seen = fact("end.no_workers", who=thread), fact("seen.no_workers", who=proc)
    gone = End(Ranking.STUCK, "child_died", reason, fact("thing.no_workers"), seen=seen)
    if proc.record.forked and proc.parent and _workers(proc.parent, "pool_worker"):
        gone = stuck(thread, "lock_abandoned", "end.pool_left_at_fork", inferred=fact("inferred.no_pool_thread"))
    elif any(ending.status != -signal.SIGTERM for ending in family.failed_children(proc)):
        # SIGTERM is how a pool ends its own workers.
        gone = base.child_died(thread) or gone
    return Need(gone, tuple(edge for edge in edges if not _waits_for_workers(edge.target)))


def _result_of_a_pool(thread: ThreadNode) -> Need:
    proc, workers = thread.proc, _workers(thread.proc, "pool_worker")
    pooled = [worker for worker in proc.python_threads if "pool_worker" in worker.roles and worker is not proc.main]
    if edges := _edges_to_busy([*(worker.main for worker in workers), *pooled]):
        return leads_on(edges)
    if handler := holders.busy_result_handler(proc):
        return base.waits_for("relation.callback", handler)
    starting = _may_be_starting(proc, workers)
    edges = _edges_to_carriers(thread, workers) + guesses(starting, "possible", "inferred.may_be_starting")
    if not (workers or pooled) and (gone := _without_workers(thread, edges)):
        return gone
    some_are_unread = any(main.mechanism == "unseen" or main.proc.coverage.gaps for main in starting)
    if some_are_unread or not (workers or pooled):
        return Need(base.child_died(thread) or unexplained(thread, "why.workers_unseen"), edges)
    if failure := family.logged_failure(proc, family.OF_A_THREAD):
        reason = fact("end.pool_thread_failed", who=thread)
        return Need(End(Ranking.WAITING, "queue_starved", reason, seen=failure), edges)
    why = fact("inferred.task_lost", oom=fact("word.oom_kill") if proc.record.oom_kills else None)
    lost = stuck(thread, "child_died", "end.task_lost", fact("thing.lost_task"), inferred=why)
    return Need(base.child_died(thread) or lost, edges)


@resolves("pool")
def pool(job: Job, thread: ThreadNode) -> Need:
    need = _result_of_a_pool(thread)
    if thread.has("internal") and need.end.ranking == Ranking.STUCK:
        # An executor's own thread waits alike with no task. Only a thread that awaits a result shows that one is lost.
        return need._replace(end=replace(need.end, ranking=Ranking.WAITING))
    return need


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
    if not workers and (gone := _without_workers(thread, edges)):
        return gone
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


def _lost_child(thread: ThreadNode) -> End | None:
    proc = thread.proc
    if not (lost := absences.lost_children(proc)):
        return None
    reason, thing = fact("end.child_lost", who=thread), fact("thing.lost_child", pid=lost[-1])
    blame = Culprit(proc.host.snapshot.host, proc.rank, lost[-1])
    return End(Ranking.STUCK, "child_died", reason, thing, blame, inferred=fact("inferred.lost_child"))


def _dead_peer(thread: ThreadNode) -> End | None:
    """Return an end for a dead child or sibling. Workers share a log, so a traceback in a worker's is a sibling's."""
    proc = thread.proc
    if not proc.parent:
        return base.child_died(thread) or _lost_child(thread)
    dead_child = base.child_died(thread) if proc.children or proc.record.ended_children else None
    return dead_child or _lost_child(thread) or base.child_died(thread, proc.parent)


def _shares_the_wait(thread: ThreadNode, peer: ThreadNode) -> bool:
    """Return whether a peer waits in the same place, for a message too, or for this process. A death explains more."""
    awaits_a_message = peer.mechanism == "channel" and peer.motion != "advancing"
    awaits_this_process = peer.proc is thread.proc.parent and peer.mechanism == "child"
    return peer.wait.place == thread.wait.place or awaits_a_message or awaits_this_process


@resolves("channel")
def channel(job: Job, thread: ThreadNode) -> Need:
    """Guess who would send. That cannot be observed, since after a fork nearly every relative holds both ends."""
    proc, peers = thread.proc, _channel_peers(thread)
    senders = [peer.main for peer in peers if "launcher" not in peer.roles and not peer.main.is_idle]
    # The reader whose turn it is stands for those that wait behind it.
    senders = [sender for sender in senders if not sender.has("turn")]
    if failure := _dead_peer(thread):
        senders = [sender for sender in senders if not _shares_the_wait(thread, sender)]
    edges = guesses(senders, "likely", "inferred.could_send") + _edges_to_carriers(thread, peers)
    servers = serving.listeners(proc.parent or proc)
    if servers and not family.failed_children(proc):
        return Need(base.awaits_request(servers[0]), edges, any_of=True)
    if senders or proc.coverage.family:
        starved = base.starved(thread, "inferred.senders_wait" if senders else "inferred.no_sender")
    else:
        starved = unexplained(thread, "why.other_side_unseen")
    return Need(failure or starved, edges, any_of=True)
