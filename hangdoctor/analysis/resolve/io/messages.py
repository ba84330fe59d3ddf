"""Waits for a message or a reply, on sockets that a library's own threads hold, as ZeroMQ's and gRPC's do."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.job.channels import is_accepted, is_listener, socket_peer
from hangdoctor.analysis.needs import End, Need, Ranking
from hangdoctor.analysis.parties import family, native
from hangdoctor.analysis.resolve import base, candidates
from hangdoctor.analysis.resolve.base import guesses, leads_on, resolves
from hangdoctor.analysis.resolve.io import files
from hangdoctor.model import OpenFile


def _outgoing(proc: ProcessNode) -> list[OpenFile]:
    return [file for file in files.tcp_connections(proc.record.files) if not is_accepted(proc, file)]


def _awaits_work(thread: ThreadNode) -> bool:
    """Return whether a receiver is a worker, whose loop begins with the receive. A client has sent something first."""
    line, is_bound = thread.proc.host.source(thread.wait.place), any(map(is_listener, thread.proc.record.files))
    if line and line.loop and line.loop.kind != "for":
        only_receives = not line.loop.stores and set(line.loop.calls) <= set(line.loop.tests)
        if line.loop.exits and only_receives:
            # The loop hands the message back to its caller.
            return is_bound
        sends = any("send" in call for call in line.loop.calls)
        return is_bound or not sends or line.line <= line.loop.first + 1
    return is_bound and not thread.proc.children


@resolves("message")
def message(job: Job, thread: ThreadNode) -> Need:
    proc = thread.proc
    if not proc.coverage.threads:
        return files.event_loop(job, thread)
    peers = family.connected(job, proc) + family.live_children(proc)
    senders = [peer.main for peer in peers if not peer.main.is_idle and "launcher" not in peer.roles]
    dead = base.child_died(thread)
    if _awaits_work(thread) and (senders or not dead):
        if thread not in job.entries:
            return Need(End(Ranking.WAITING, "queue_starved", fact("end.nobody_sends", who=thread)))
        if worker := candidates.worker_below(thread):
            return base.waits_for("relation.waits_beside", worker)
        return Need(base.awaits_request(thread), guesses(senders, "possible", "inferred.could_send"))
    if dead or senders:
        starved = base.starved(thread, "inferred.senders_wait")
        return Need(dead or starved, guesses(senders, "likely", "inferred.could_send"), any_of=True)
    if proc.host.source(thread.wait.place) is None:
        return base.party_unseen(thread, "why.other_side_unseen")
    return files.watched_by_loop(job, thread, _outgoing(proc)) or files.silent_socket(job, thread, None)


@resolves("reply")
def reply(job: Job, thread: ThreadNode) -> Need:
    proc, links = thread.proc, _outgoing(thread.proc)
    peers = {socket_peer(job, proc, file) for file in links}
    if peers == {proc} and thread in job.handlers:
        pool = [worker for worker in proc.python_threads if "executor" in worker.roles]
        if thread in pool and all(worker.mechanism == "reply" and worker.motion == "still" for worker in pool):
            reason, why = fact("end.pool_calls_itself", who=thread, count=len(pool)), fact("inferred.only_peer")
            return Need(End(Ranking.STUCK, "lock_cycle", reason, fact("thing.own_server"), inferred=why))
    if runners := [runner for peer in peers if peer for runner in native.callbacks(peer.main) if runner is not thread]:
        return leads_on(guesses(runners, "firm", "inferred.runs_call"), any_of=True)
    return files.watched_by_loop(job, thread, links) or files.silent_socket(job, thread, None)
