"""The premise `owed` for an inferred link: in a job that may only await work, the member must be seen to be needed.

A blocked or stopped member explains a quiet job only if nothing else does. Where work comes from outside, its absence
explains the quiet as well, and the member may be a spare, a paused trial or a listener for one signal.
"""

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate.terms import Claim
from hangdoctor.analysis.certificate.wakers import Anyone, wakers_of
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends, is_listener
from hangdoctor.analysis.parties import blocked, family, serving, standby

_FILE_EVENTS = "anon_inode:inotify"


def awaits_news(thread: ThreadNode) -> bool:
    """Return whether a thread waits for a broker's next message, or for a file to change."""
    return thread.has("subscribes") or any(file.path == _FILE_EVENTS for file in thread.wait.files)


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


def _inlets(job: Job, claim: Claim) -> list[ThreadNode]:
    """Return the threads through which work would reach the chain's waiters. With none, the job has work in hand."""
    first, waiters = claim.threads[0], claim.threads[:-1]
    if not waiters or first in job.requests:
        return []
    inlets = [waiter for waiter in waiters if standby.is_a_daemon(waiter) or awaits_news(waiter)]
    if serving.is_parked(first):
        inlets += serving.listeners(first.proc) or [first]
    if not (first.proc.group or progress.step_of(first.wait)):
        inlets += filter(_takes_work_in, _may_supply(job, first))
    return inlets


def may_await_work(job: Job, claim: Claim) -> bool:
    """Return whether those who wait for the chain's end may only wait for work, as an idle server or a daemon does."""
    return bool(_inlets(job, claim))


def _should_accept(proc: ProcessNode) -> bool:
    """Return whether a process has a port to serve. A port that its parent serves may only have come with the fork."""
    parents_threads = proc.parent.threads if proc.parent else ()
    served = {file.path for thread in parents_threads for file in thread.wait.files}
    return any(is_listener(file) and file.path not in served for file in proc.record.files)


def _would_get_work(job: Job, proc: ProcessNode, inlets: list[ThreadNode]) -> bool:
    """Return whether a process is part of the service: it listens, or whoever takes the work in is connected to it."""
    if proc.group or not proc.record.in_job:
        return True
    if _should_accept(proc) or blocked.keeps_a_client_waiting(proc):
        return True
    for inlet in inlets:
        watched = (peer for file in inlet.wait.files for peer in far_ends(inlet.proc, file))
        if proc in (inlet.proc, *watched, *family.connected(job, inlet.proc)):
            return True
    return bool(proc.roles & {"pool_worker", "loader_worker"})


def is_needed(job: Job, claim: Claim) -> bool:
    """Return whether the chain's last thread is seen to leave something undone, even if no work has come."""
    end = claim.threads[-1]
    if end.mechanism == "stopped":
        return _would_get_work(job, end.proc, _inlets(job, claim))
    return blocked.holds_up_a_server(job, end) and not standby.is_a_sidecar(end)


def may_be_spare(job: Job, claim: Claim) -> bool:
    """Return whether programs leave a member by design as the chain's last is left, and nothing shows it is needed."""
    end = claim.threads[-1]
    may_be_meant = end.mechanism == "stopped" or standby.is_a_sidecar(end) or blocked.may_only_listen(end)
    is_in_doubt = standby.may_stand_by(end) or (claim.has_a_guess and may_be_meant)
    return is_in_doubt and not is_needed(job, claim)
