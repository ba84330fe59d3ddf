"""Waits between processes: children, pools, multiprocessing's queues and the DataLoader."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family, holders, serving
from hangdoctor.analysis.resolve import candidates, failed_parties
from hangdoctor.analysis.resolve.candidates import guesses, unexplained
from hangdoctor.analysis.resolve.processes import shutdown
from hangdoctor.analysis.resolve.registry import resolves
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.rules import Role


@resolves("child")
def child(job: Job, thread: ThreadNode) -> Need:
    children, exact = family.live_children(thread.proc), holders.awaited_children(thread)
    why = None if exact or len(children) == 1 else fact("inferred.any_child")
    edges = tuple(
        Edge(each.main, "firm", why, end_if_target_idles=shutdown.blocked_by(thread, each.main))
        for each in dict.fromkeys(exact or children)
    )
    if "exiting" in thread.roles:
        reason = fact("end.exit_awaits_a_child", who=thread)
        return Need(End(Ranking.STUCK, "exit_blocked", reason, inferred=fact("why.child_unseen")), edges)
    return Need(End(Ranking.UNCLEAR, "unknown", fact("end.child_unseen", who=thread)), edges)


def _workers(thread: ThreadNode, role: Role) -> list[ProcessNode]:
    """A paste seldom says whose child a worker is."""
    proc = thread.proc
    others = () if proc.coverage.family else proc.host.procs
    loose = (each for each in others if each.parent is None and each.rank in (None, proc.rank))
    return [each for each in (*family.live_children(proc), *loose) if role in each.roles and each is not proc]


def _owing(workers: list[ThreadNode]) -> tuple[Edge, ...]:
    busy = [each for each in workers if not each.is_idle]
    why = fact("inferred.only_busy_worker") if len(busy) == 1 < len(workers) else None
    return tuple(Edge(each, "firm", why) for each in busy)


def _carriers(thread: ThreadNode, workers: list[ProcessNode]) -> tuple[Edge, ...]:
    """Feeder, handler and pin-memory threads, which a result passes through."""
    helpers = (each for proc in (thread.proc, *workers) for each in proc.python_threads if each is not proc.main)
    return guesses(
        (each for each in helpers if each is not thread and not each.is_idle), "possible", "inferred.may_carry"
    )


@resolves("pool")
def pool(job: Job, thread: ThreadNode) -> Need:
    proc, workers = thread.proc, _workers(thread, "pool_worker")
    pooled = [each for each in proc.python_threads if "pool_worker" in each.roles and each is not proc.main]
    if edges := _owing([*(each.main for each in workers), *pooled]):
        return Need(unexplained(thread), edges)
    if handler := holders.in_a_callback(proc):
        return candidates.waits_for(thread, handler, fact("relation.callback"))
    starting = [each.main for each in family.live_children(proc) if each not in workers]
    edges = _carriers(thread, workers) + guesses(starting, "possible", "inferred.may_be_starting")
    if not (workers or pooled) or any(each.mechanism == "unseen" or each.proc.coverage.gaps for each in starting):
        return Need(failed_parties.died(thread) or unexplained(thread, "why.workers_unseen"), edges)
    if failure := family.logged_failure(proc, family.OF_A_THREAD):
        return Need(
            End(Ranking.WAITING, "queue_starved", fact("end.pool_thread_failed", who=thread), seen=failure), edges
        )
    why = fact("inferred.task_lost", oom=fact("word.oom_kill") if proc.record.oom_kills else None)
    lost = End(Ranking.STUCK, "child_died", fact("end.task_lost", who=thread), fact("thing.lost_task"), inferred=why)
    return Need(failed_parties.died(thread) or lost, edges)


@resolves("dataloader")
def loader(job: Job, thread: ThreadNode) -> Need:
    proc, workers = thread.proc, _workers(thread, "loader_worker")
    if edges := _owing([each.main for each in workers]):
        return Need(unexplained(thread), edges)
    starting = [each.main for each in family.live_children(proc) if each not in workers]
    edges = _carriers(thread, workers) + guesses(
        starting, "possible" if workers else "likely", "inferred.may_be_starting"
    )
    if not workers or any(each.mechanism == "unseen" for each in starting):
        return Need(failed_parties.died(thread) or unexplained(thread, "why.loader_workers_unseen"), edges)
    free = min(
        (each.record.shm_free_bytes for each in proc.host.procs if each.record.shm_free_bytes is not None), default=None
    )
    full = fact("seen.shm_full", free=free) if free is not None and free < thresholds.SHM_FULL_BYTES else None
    lost = End(
        Ranking.WAITING,
        "queue_starved",
        fact("end.batch_lost", who=thread),
        seen=full or family.logged_failure(proc, family.TRACEBACK),
        inferred=fact("inferred.batch_lost"),
        now=fact("now.more_shm") if full else None,
        guess=not proc.coverage.family,
    )
    return Need(failed_parties.died(thread) or lost, edges)


def _channel_peers(thread: ThreadNode) -> list[ProcessNode]:
    proc = thread.proc
    # ZeroMQ waits on an eventfd, which has no other end.
    if any(file.kind != "other" for file in thread.wait.files):
        return [each for file in thread.wait.files for each in far_ends(proc, file)]
    peers = [
        *family.live_children(proc),
        *((proc.parent, *family.live_children(proc.parent)) if proc.parent else ()),
    ]
    peers += [each for each in proc.host.procs if each.group] if not proc.coverage.family and not proc.group else []
    return [each for each in peers if each is not proc]


def _failed_party(thread: ThreadNode) -> End | None:
    """A worker's peers are its siblings, as at a barrier. They share its log, so a traceback there is a sibling's."""
    proc = thread.proc
    own = failed_parties.died(thread) if proc.children or proc.record.ended_children or not proc.parent else None
    return own or (failed_parties.died(thread, proc.parent) if proc.parent else None)


def _waits_along(thread: ThreadNode, other: ThreadNode) -> bool:
    return other.wait.place == thread.wait.place or (other.proc is thread.proc.parent and other.mechanism == "child")


@resolves("channel")
def channel(job: Job, thread: ThreadNode) -> Need:
    """After a fork nearly every relative holds both ends, so who would send is always a guess."""
    proc, peers = thread.proc, _channel_peers(thread)
    senders = [each.main for each in peers if "launcher" not in each.roles and not each.main.is_idle]
    if failure := _failed_party(thread):
        # Those that wait with it, or for it, explain less than that.
        senders = [each for each in senders if not _waits_along(thread, each)]
    edges = guesses(senders, "likely", "inferred.could_send") + _carriers(thread, peers)
    if (servers := serving.listeners(proc.parent or proc)) and not family.failed_children(proc):
        return Need(candidates.awaits_request(servers[0]), edges, any_of=True)
    if senders or proc.coverage.family:
        why = fact("inferred.senders_wait" if senders else "inferred.no_sender")
        starved = End(Ranking.WAITING, "queue_starved", candidates.starved(thread), inferred=why)
    else:
        starved = unexplained(thread, "why.other_side_unseen")
    return Need(failure or starved, edges, any_of=True)
