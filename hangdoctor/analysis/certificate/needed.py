"""Part of the premise `owed`: where something else explains a quiet job, the blocked member is seen to be needed.

A blocked or stopped member explains a quiet job only if nothing else does. Where work comes from outside, its absence
explains the quiet as well, and the member may be a spare, a paused trial or a listener for one signal. A need shows in
the member itself (`parties/demand.py`), or in a waiter that awaits a result from it.
"""

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate.terms import Claim
from hangdoctor.analysis.certificate.wakers import Anyone, wakers_of
from hangdoctor.analysis.job import Job, TaskNode, ThreadNode, scheduler_roles
from hangdoctor.analysis.parties import callbacks, consumers, family, serving, standby
from hangdoctor.analysis.parties.demand import demand_for

_FILE_EVENTS = "anon_inode:inotify"
_FOR_AN_ITEM = ("queue", "channel", "pipe_read", "socket")
_RUNS_TASKS = frozenset({"executor", "pool_worker"})


def _watches_files(thread: ThreadNode) -> bool:
    """Return whether the kernel tells a thread of changes to files, or it looks for them in each round of a daemon."""
    if "file_follower" in thread.proc.roles or any(file.path == _FILE_EVENTS for file in thread.wait.files):
        return True
    if consumers.awaits_the_next_file(thread):
        return True
    loop = progress.enclosing_loop(thread) if standby.is_a_daemon(thread) else None
    return loop is not None and "outside" in loop.effects


def awaits_news(thread: ThreadNode) -> bool:
    """Return whether a thread waits for the next message from outside the job, or for a file to change."""
    return thread.has("subscribes") or _watches_files(thread) or consumers.reads_what_comes(thread)


def _takes_work_in(thread: ThreadNode) -> bool:
    return awaits_news(thread) or (serving.listens(thread) and not thread.has("internal"))


def _is_a_consumer(thread: ThreadNode) -> bool:
    """Return whether a thread takes items for as long as they come, as in `for item in iter(items.get, None)`."""
    if (loop := progress.enclosing_loop(thread)) is None:
        return False
    asks_in_the_header = loop.source.kind == "for" and loop.source.first in loop.lines
    return loop.runs_until_told or (asks_in_the_header and thread.mechanism == "queue")


def _may_supply(job: Job, waiter: ThreadNode) -> list[ThreadNode]:
    """Return the threads from which a waiter may get its next item: its peers', and a consumer's own process's."""
    peers = (party.proc for party in wakers_of(job, waiter).parties if isinstance(party, Anyone))
    mains = [peer.main for peer in peers if peer.record.in_job and peer is not waiter.proc]
    return [*mains, *waiter.proc.python_threads] if _is_a_consumer(waiter) else mains


def _serves_no_request(job: Job, first: ThreadNode) -> bool:
    return not job.requests and serving.is_parked(first)


def _may_await_work(job: Job, claim: Claim) -> bool:
    """Return whether those who wait for the chain's end may only wait for work, as an idle server or a daemon does."""
    first, waiters = claim.threads[0], claim.threads[:-1]
    if first in job.requests:
        return False
    if serving.is_parked(first) or any(standby.is_a_daemon(waiter) or awaits_news(waiter) for waiter in waiters):
        return True
    is_training = first.proc.group or progress.step_of(first.wait)
    return not is_training and any(map(_takes_work_in, _may_supply(job, first)))


def _goes_on_beside(claim: Claim) -> bool:
    """Return whether a waiter's loop may go on with the job's work, in the very process of the chain's last thread."""
    *waiters, end = claim.threads
    return any(waiter.proc is end.proc and waiter.may_be_working for waiter in waiters)


def _has_work_in_hand(job: Job, thread: ThreadNode) -> bool:
    """Return whether a thread is part of a rank, a loader, a scheduler's task, a request or a training step."""
    if thread.proc.group or "loader_worker" in thread.proc.roles or scheduler_roles.serves(thread):
        return True
    return thread in job.requests or "request" in thread.roles or progress.step_of(thread.wait) is not None


def _takes_the_next_item(thread: ThreadNode) -> bool:
    awaits_an_item = thread.mechanism in _FOR_AN_ITEM or thread.has("turn")
    return awaits_an_item and consumers.is_at_its_input(thread)


def _is_fed_by_news(job: Job, thread: ThreadNode) -> bool:
    """Return whether a consumer's next item may come from a thread that itself waits for news."""
    if not (_takes_the_next_item(thread) and _is_a_consumer(thread)):
        return False
    senders = (party.proc for party in wakers_of(job, thread).parties if isinstance(party, Anyone))
    return any(awaits_news(peer) for proc in senders if proc.record.in_job for peer in proc.python_threads)


def _awaits_a_result(job: Job, waiter: ThreadNode, end: ThreadNode) -> bool:
    """Return whether a waiter needs something. One that is parked, joins, or takes whatever comes may not."""
    if _has_work_in_hand(job, waiter):
        return True
    if waiter.mechanism in ("join", "child", "sleep") or waiter.has("event"):
        return False
    if waiter.has("awaits_work") and (isinstance(end, TaskNode) or end.roles & _RUNS_TASKS):
        return not standby.may_never_end(end)
    return not (_takes_the_next_item(waiter) or serving.is_parked(waiter))


def _is_awaited(job: Job, claim: Claim) -> bool:
    *waiters, end = claim.threads
    return any(_awaits_a_result(job, waiter, end) for waiter in waiters)


def _is_needed(job: Job, claim: Claim) -> bool:
    return _has_work_in_hand(job, claim.threads[-1]) or _is_awaited(job, claim)


def may_await_a_signal(job: Job, claim: Claim) -> bool:
    """Return whether the chain ends in a wait that a signal's handler may feed, and nobody is seen to need that."""
    end = claim.threads[-1]
    # Nearly every framework handles SIGTERM, so that explains only the wait with which the job itself has parked.
    is_parked = len(claim.threads) == 1 and callbacks.may_await_its_stop(end)
    return (is_parked or callbacks.may_take_signals(end)) and not _is_needed(job, claim)


def _may_await_a_callback(job: Job, claim: Claim) -> bool:
    """Return whether the job may have subscribed to a server, and has nothing to do until a message comes."""
    if claim.threads[-1].mechanism == "join":
        # The chain is a cycle of joins, which no message ends.
        return False
    procs = {thread.proc for thread in claim.threads}
    threads = (thread for proc in procs for thread in (*proc.python_threads, *proc.typical_tasks))
    subscribers = set(filter(callbacks.may_call_back, threads))
    if not subscribers or any(map(family.has_a_failure, procs)):
        return False
    first, *others = claim.threads
    waiters = [first, *(other for other in others if other not in subscribers)]
    return all(callbacks.needs_no_result(waiter) and not _has_work_in_hand(job, waiter) for waiter in waiters)


def may_have_no_news(job: Job, claim: Claim) -> bool:
    """Return whether the chain ends in a wait for whatever comes, and nobody is seen to need what would."""
    if may_await_a_signal(job, claim) or _may_await_a_callback(job, claim):
        return True
    end = claim.threads[-1]
    takes_news = consumers.reads_what_comes(end) or _watches_files(end) or _is_fed_by_news(job, end)
    return takes_news and not _is_needed(job, claim)


def is_shown(job: Job, claim: Claim) -> bool:
    """Return whether the chain's last thread is needed, where it is not known who waits for whom."""
    if len(claim.threads) < 2:
        return True
    demand = demand_for(job, claim.threads[-1])
    if _may_await_work(job, claim):
        return demand == "needed"
    return demand != "spare" or not _goes_on_beside(claim)


def may_be_spare(job: Job, claim: Claim, has_a_worker: bool) -> bool:
    """Return whether the chain's last thread may wait on purpose, where all who could wake the waiters are stuck.

    `has_a_worker`: a thread off the chain may go on with the job's work.
    """
    demand = demand_for(job, claim.threads[-1]) if len(claim.threads) > 1 else "needed"
    if demand == "unclear":
        return claim.has_a_guess and _serves_no_request(job, claim.threads[0])
    if demand == "needed":
        return False
    if not claim.has_a_guess and _is_awaited(job, claim):
        return False
    return has_a_worker or not is_shown(job, claim)
