"""Waits of a thread or task to be given something: queues, events and futures."""

from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, TaskNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family, holders, native, serving
from hangdoctor.analysis.resolve import base, candidates, scheduled_work
from hangdoctor.analysis.resolve.base import guesses, leads_on, resolves, stuck
from hangdoctor.analysis.resolve.io import files
from hangdoctor.analysis.resolve.processes import helpers
from hangdoctor.analysis.resolve.threads import locks, tasks

_KEYS_FOR_A_PUT = {
    "end.starved": "end.undrained",
    "end.feeder_unseen": "end.consumer_unseen",
    "inferred.can_feed": "inferred.can_drain",
    "inferred.may_feed": "inferred.may_drain",
    "inferred.could_send": "inferred.may_drain",
    "inferred.feeders_wait": "inferred.consumers_wait",
    "inferred.senders_wait": "inferred.consumers_wait",
    "inferred.no_feeder": "inferred.no_consumer",
    "inferred.no_feeder_seen": "inferred.no_consumer",
    "inferred.no_sender": "inferred.no_consumer",
}


def _for_a_put(sentence: Fact) -> Fact:
    return sentence._replace(key=_KEYS_FOR_A_PUT.get(sentence.key, sentence.key))


def as_a_put(need: Need) -> Need:
    """Return the need reworded for a put() on a full queue, which is resolved as a get() but lacks a consumer."""
    why = need.end.inferred and _for_a_put(need.end.inferred)
    end = replace(need.end, reason=_for_a_put(need.end.reason), inferred=why)
    edges = tuple(edge._replace(inferred=edge.inferred and _for_a_put(edge.inferred)) for edge in need.edges)
    return need._replace(end=end, edges=edges)


def _feeders(waiter: ThreadNode) -> tuple[list[ThreadNode], list[ThreadNode]]:
    """Return the threads and tasks whose code can feed the waiter, and the ones whose code was not searched."""
    if isinstance(waiter, TaskNode):
        feeders, unsearched = tasks.wakers_among(waiter, tasks.peers_of(waiter))
        return [*feeders, *tasks.living(waiter, waiter.awaits.started)], unsearched
    address, call = holders.awaited_object(waiter)
    others = candidates.other_threads(waiter)
    if not address:
        return [], others
    others = [thread for thread in others if holders.awaited_object(thread) != (address, call)]
    feeders = [peer for peer in (*others, *waiter.proc.typical_tasks) if address in (peer.wait.sample.serves or ())]
    return feeders, [thread for thread in others if thread.wait.sample.serves is None]


def _may_be_parked(thread: ThreadNode) -> bool:
    """Return whether the wait is of the kind in which a main thread or task often stays while others do the work."""
    return thread.has("event") or (isinstance(thread, TaskNode) and thread.mechanism == "future")


def _unfed_thread(thread: ThreadNode, feeders: list[ThreadNode], worker: ThreadNode | None) -> End:
    if worker and worker not in feeders:
        return End(Ranking.UNCLEAR, "queue_starved", fact("end.waits_beside_work", who=thread, other=worker))
    address, _ = holders.awaited_object(thread)
    failure = family.logged_failure(thread.proc, family.OF_A_THREAD)
    if not failure:
        for server in serving.listeners(thread.proc):
            serves = server.wait.sample.serves
            may_feed = not address or serves is None or address in serves
            if may_feed or _may_be_parked(thread):
                return base.awaits_request(server)
    if thread.has("proxy") and (dead := base.child_died(thread)):
        return dead
    no_feeder = "inferred.no_feeder" if address else "inferred.no_feeder_seen"
    end = base.starved(thread, "inferred.feeders_wait" if feeders else no_feeder, failure)
    return replace(end, guess=not thread.proc.coverage.threads)


def _failed_feeder(waiter: TaskNode) -> End | None:
    failed = [task for task in waiter.proc.tasks if task.task.failure and progress.runs_user_code(task)]
    feeders, unsearched = tasks.wakers_among(waiter, failed)
    if not (feeders or unsearched):
        return None
    feeder = (feeders or unsearched)[0]
    reason = fact("end.task_died", who=waiter, other=feeder, exception=feeder.task.failure)
    thing = fact("thing.failed_task", who=feeder, exception=feeder.task.failure, place=feeder.wait.place)
    why = fact("inferred.would_have_fed" if feeders else "inferred.might_have_fed", who=feeder)
    return End(Ranking.STUCK, "queue_starved", reason, thing, inferred=why)


def _fed_by_loop(job: Job, waiter: TaskNode, may_be_callback: bool) -> Need | None:
    """Return a task's wait for what its event loop watches: a connection, a pipe or a timer."""
    if may_be_callback and (watched := files.watched_by_loop(job, waiter, waiter.loop.wait.files)):
        return watched
    same_loop = (task for task in waiter.proc.typical_tasks if task.record.tid == waiter.record.tid)
    if waiter.loop.wait.timed is not False and not any(task.wait.timed for task in same_loop):
        return Need(End(Ranking.UNCLEAR, "queue_starved", fact("end.timer_pending", who=waiter)))
    return None


def _fed_from_outside(job: Job, task: TaskNode, feeders: list[ThreadNode]) -> Need | None:
    """Return a task's wait for something other than the job's code: a client, its event loop or a library."""
    line = task.proc.host.source(task.wait.place)
    loop = line.loop if line else None
    loops_for_ever = loop is not None and (loop.kind == "endless" or loop.until_stopped)
    if (_may_be_parked(task) or loops_for_ever) and serving.listeners(task.proc):
        return Need(base.awaits_request(task))
    may_be_library = loops_for_ever or not holders.is_called_by_the_job(task)
    if not feeders and (need := _fed_by_loop(job, task, may_be_callback=may_be_library or not task.awaits.subject)):
        return need
    return base.party_unseen(task, "why.nobody_named") if task.mechanism == "future" and may_be_library else None


def _unfed_task(job: Job, task: TaskNode, feeders: list[ThreadNode]) -> Need:
    if failed := _failed_feeder(task):
        return Need(failed)
    failure = family.logged_failure(task.proc, family.OF_A_TASK) or family.logged_failure(task.proc, family.OF_A_THREAD)
    if not failure and (need := _fed_from_outside(job, task, feeders)):
        return need
    if not task.awaits.subject and (dead := base.child_died(task)):
        return Need(dead)
    return Need(base.starved(task, "inferred.feeders_wait" if feeders else "inferred.no_task_feeds", failure))


@resolves("queue")
def queue(job: Job, thread: ThreadNode) -> Need:
    """Return the need of a wait on a queue, an event or a plain future."""
    if thread.has("spent"):
        return Need(stuck(thread, "queue_starved", "end.spent_body"))
    if thread.has("counted") and (held := locks.of_semaphore(thread)):
        return held
    feeders, unsearched = _feeders(thread)
    worker = candidates.worker_below(thread)
    if worker and _may_be_parked(thread) and not feeders:
        return base.waits_for("relation.waits_beside", worker)
    stall = None
    if isinstance(thread, TaskNode):
        need = _unfed_task(job, thread, feeders)
        if need.end.ranking == Ranking.STUCK:
            stall = need.end
            # The workers that are left wait on the same queue, for want of work.
            feeders = [peer for peer in feeders if not tasks.awaits_the_same(thread, peer) or peer.motion != "still"]
    else:
        need = Need(_unfed_thread(thread, feeders, worker))
    edges = tuple(edge._replace(end_if_target_idles=stall) for edge in guesses(feeders, "likely", "inferred.can_feed"))
    if not thread.proc.coverage.threads:
        # A paste does not show what these threads wait for, so nothing says that they have given up.
        unread = (peer for peer in unsearched if peer.mechanism in ("unseen", "running"))
        edges += guesses((peer for peer in unread if not progress.is_heartbeat(peer)), "likely", "inferred.may_feed")
    edges += guesses(unsearched + candidates.main_threads_of_children(thread.proc), "possible", "inferred.may_feed")
    return Need(need.end, need.edges + edges, any_of=True)


def _pool_threads(waiter: ThreadNode) -> list[ThreadNode]:
    """Return the threads that may run a future: a pool's, and an event loop's unless a task awaits an executor."""
    roles = {"executor"} if isinstance(waiter, TaskNode) and waiter.awaits.pooled else {"executor", "event_loop"}
    return [thread for thread in waiter.proc.python_threads if thread.roles & roles or thread.mechanism == "pool"]


def _busy_pool_threads(waiter: ThreadNode) -> tuple[Edge, ...]:
    busy = (thread for thread in _pool_threads(waiter) if not thread.is_idle)
    return guesses(busy, "firm", "inferred.would_run_future")


def pooled_future(thread: ThreadNode) -> Need | None:
    """Return the wait for the busy threads and helpers that may have a future which no thread was seen to run."""
    edges = _busy_pool_threads(thread)
    edges += guesses(native.busy_helpers(thread.proc), "firm", "inferred.may_owe_future")
    edges += helpers.owing_compilers(thread.proc)
    return leads_on(edges, any_of=True) if edges else None


def _future_of_task(job: Job, task: TaskNode) -> Need:
    if runners := tasks.running_threads(task):
        return base.waits_for("relation.future", *runners)
    if task.awaits.pooled and (edges := _busy_pool_threads(task)):
        return leads_on(edges, any_of=True)
    # A reference to a remote result is awaited through an executor's future (Ray 2.61, object_ref.pxi).
    return scheduled_work.cluster(job, task) if task.awaits.pooled and task.proc.record.pool else queue(job, task)


@resolves("future")
def future(job: Job, thread: ThreadNode) -> Need:
    """Return the wait for whoever runs a future. With no runner, the future is fed as a queue is."""
    if isinstance(thread, TaskNode):
        return _future_of_task(job, thread)
    proc = thread.proc
    futures = {value.address for name in ("result", "exception") for value in thread.wait.values_in(name, "self")}
    if runners := holders.runners_of(proc, futures - {None}):
        return base.waits_for("relation.future", runners[0])
    if pooled := pooled_future(thread):
        return pooled
    # Only a row of a --rules file has this trait.
    if thread.has("remote"):
        return base.party_unseen(thread, "why.runner_unseen")
    if (proc.record.forked or "child_start" in proc.roles) and not _pool_threads(thread):
        return Need(stuck(thread, "lock_abandoned", "end.pool_left_at_fork", inferred=fact("inferred.no_pool_thread")))
    return queue(job, thread)
