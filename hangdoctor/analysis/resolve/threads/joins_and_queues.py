"""Waits between the threads of one process: joins, queues, events and futures."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family, holders, native, serving
from hangdoctor.analysis.resolve import candidates, failed_parties, native_pools
from hangdoctor.analysis.resolve.candidates import guesses, unexplained
from hangdoctor.analysis.resolve.processes import compiles, shutdown
from hangdoctor.analysis.resolve.registry import resolves


@resolves("join")
def join(job: Job, thread: ThreadNode) -> Need:
    targets = holders.joined_threads(thread)
    others = targets or candidates.other_threads(thread)
    if not targets and any((frame.file or "").endswith("futures/thread.py") for frame in thread.wait.stack[:3]):
        others = [each for each in others if "executor" in each.roles] or others
    # A paste does not show a sleep, which has no frame.
    unseen = others and not thread.proc.coverage.threads and all(each.mechanism == "unseen" for each in others)
    if unseen and (blocked := shutdown.blocked_by(thread, others[0])):
        return Need(blocked)
    if (leftovers := [shutdown.outlived_by(thread, each) for each in others]) and all(leftovers) and leftovers[0]:
        return Need(leftovers[0])
    if "exiting" in thread.roles and not others:
        reason = fact("end.exit_awaits_a_thread", who=thread)
        return Need(End(Ranking.STUCK, "exit_blocked", reason, inferred=fact("why.thread_unseen")))
    edges = tuple(map(Edge, targets)) or guesses(others, "firm", "inferred.may_be_joined")
    return Need(
        unexplained(thread, "why.thread_unseen"),
        tuple(
            edge._replace(end_if_target_idles=shutdown.blocked_by(thread, edge.target))
            for edge in edges
            if isinstance(edge.target, ThreadNode)
        ),
    )


def _unfed(thread: ThreadNode, address: int | None, feeders: list[ThreadNode], worker: ThreadNode | None) -> End:
    if worker and worker not in feeders:
        return End(Ranking.UNCLEAR, "queue_starved", fact("end.waits_beside_work", who=thread, other=worker))
    failure = family.logged_failure(thread.proc, family.OF_A_THREAD)
    for server in () if failure else serving.listeners(thread.proc):
        serves = server.wait.sample.serves
        if thread.has("event") or not address or serves is None or address in serves:
            return candidates.awaits_request(server)
    if thread.has("proxy") and (dead := failed_parties.died(thread)):
        return dead
    why = fact("inferred.feeders_wait" if feeders else "inferred.no_feeder" if address else "inferred.no_feeder_seen")
    reason, guess = candidates.starved(thread), not thread.proc.coverage.threads
    return End(Ranking.WAITING, "queue_starved", reason, seen=failure, inferred=why, guess=guess)


@resolves("queue")
def queue(job: Job, thread: ThreadNode) -> Need:
    proc, (address, call) = thread.proc, holders.awaited_object(thread)
    others = [
        each
        for each in candidates.other_threads(thread)
        if not address or holders.awaited_object(each) != (address, call)
    ]
    feeders = [each for each in (*others, *proc.typical_tasks) if address in (each.wait.sample.serves or ())]
    unknown = [each for each in others if not address or each.wait.sample.serves is None]
    worker = candidates.worker_below(thread)
    # A main thread often parks on an event while the others do the work.
    if worker and thread.has("event") and not feeders:
        return candidates.waits_beside(thread, worker)
    # A paste does not show what these wait for, so nothing says that they have given up.
    unread = [each for each in unknown if each.mechanism in ("unseen", "running") and not progress.is_heartbeat(each)]
    edges = (
        *guesses(feeders, "likely", "inferred.can_feed"),
        *guesses(() if proc.coverage.threads else unread, "likely", "inferred.may_feed"),
        *guesses([*unknown, *candidates.main_threads_of_children(proc)], "possible", "inferred.may_feed"),
    )
    return Need(_unfed(thread, address, feeders, worker), edges, any_of=True)


def _pool_threads(proc: ProcessNode) -> list[ThreadNode]:
    return [each for each in proc.python_threads if each.roles & {"executor", "event_loop"} or each.mechanism == "pool"]


def pooled_future(thread: ThreadNode) -> Need | None:
    """For a future that no thread was seen to run."""
    busy = [each for each in _pool_threads(thread.proc) if not each.is_idle]
    edges = guesses(busy, "firm", "inferred.would_run_future")
    edges += guesses(native.busy_helpers(thread.proc), "firm", "inferred.may_owe_future")
    edges += compiles.owing_workers(thread.proc)
    return Need(unexplained(thread, "why.runner_unseen"), edges, any_of=True) if edges else None


@resolves("future")
def future(job: Job, thread: ThreadNode) -> Need:
    proc = thread.proc
    futures = {value.address for name in ("result", "exception") for value in thread.wait.values_in(name, "self")}
    if runners := holders.runners_of(proc, futures - {None}):
        return candidates.waits_for(thread, runners[0], fact("relation.future"))
    if pooled := pooled_future(thread):
        return pooled
    if thread.has("remote"):
        return Need(End(Ranking.UNCLEAR, "unknown", unexplained(thread, "why.runner_unseen").reason))
    if (proc.record.forked or "child_start" in proc.roles) and not _pool_threads(proc):
        reason = fact("end.pool_left_at_fork", who=thread)
        return Need(End(Ranking.STUCK, "lock_abandoned", reason, inferred=fact("inferred.no_pool_thread")))
    return queue(job, thread)


@resolves("futex", "unseen")
def native_wait(job: Job, thread: ThreadNode) -> Need:
    """A wait that no row knows, or one that could not be read."""
    proc = thread.proc
    if helper := native.working_thread(proc):
        return Need(End(Ranking.UNCLEAR, "unknown", fact("end.native_beside_computing", who=thread, other=helper)))
    if worker := candidates.worker_below(thread):
        return candidates.waits_beside(thread, worker)
    others = [
        each
        for each in proc.threads
        if each is not thread
        and not each.is_idle
        and (proc.coverage.threads or each.mechanism != "join")
        and (each.wait.stack or each.has("mutex") or not proc.coverage.threads)
    ]
    delegates = [each for each in others if each.has("communicates") or each.mechanism == "driver"]
    if delegates and not proc.coverage.threads:
        return Need(unexplained(thread), guesses(delegates, "firm", "inferred.does_its_waiting"), any_of=True)
    edges = guesses(delegates, "likely", "inferred.does_its_waiting")
    edges += guesses((each for each in others if each not in delegates), "possible", "inferred.may_be_awaited")
    if thread.mechanism == "futex" and (lost := native_pools.lost_at_fork(thread)):
        return Need(lost)
    if thread.mechanism == "futex" and proc.record.forked and len(proc.threads) == 1 and thread.wait.timed is False:
        reason = fact("end.native_lock_at_fork", who=thread)
        return Need(End(Ranking.STUCK, "lock_abandoned", reason, inferred=fact("inferred.no_other_thread")))
    if thread.mechanism == "futex" and "child_start" in proc.roles and not (proc.coverage.threads or others):
        reason = fact("end.broken_by_fork", who=thread)
        return Need(End(Ranking.STUCK, "lock_abandoned", reason, inferred=fact("inferred.forked"), guess=True))
    if thread.mechanism == "futex":
        return Need(unexplained(thread, "why.nobody_named"), edges)
    edges += guesses(candidates.main_threads_of_children(proc), "possible", "inferred.may_be_awaited")
    if thread.wait.sample.state == "D":
        reason = fact("end.uninterruptible", who=thread)
    elif thread.wait.stack and not proc.coverage.threads:
        reason = fact("end.no_known_wait", who=thread, place=thread.wait.stack[0])
    else:
        reason = fact("end.unread_wait", who=thread)
    return Need(End(Ranking.UNCLEAR, "unknown", reason), edges)
