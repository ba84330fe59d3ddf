"""Waits on descriptors and paths: sockets, file systems, file locks and prompts."""

from collections.abc import Sequence
from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends, is_accepted, socket_peer
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import serving, standby
from hangdoctor.analysis.parties.holders import awaited_file, file_holders, selects_by_itself
from hangdoctor.analysis.resolve import base, candidates
from hangdoctor.analysis.resolve.base import guesses, resolves, stuck
from hangdoctor.analysis.resolve.processes import helpers
from hangdoctor.model import OpenFile


@resolves("prompt")
def prompt(job: Job, thread: ThreadNode) -> Need:
    thing = fact("thing.line", source=next((file.path for file in thread.wait.files), fact("word.stdin")))
    files = thread.wait.files or [file for file in thread.proc.record.files if file.fd == 0]
    lacks_terminal = thread.proc.coverage.threads and not any(file.kind == "terminal" for file in files)
    now = fact("now.no_terminal") if lacks_terminal else None
    return Need(End(Ranking.STUCK, "prompt", fact("end.prompt", who=thread), thing, now=now))


def as_a_consumer(thread: ThreadNode, need: Need) -> Need:
    """Return the need as that of a reader with nothing to do, unless it is a rank, a handler or a loop of steps."""
    if thread.proc.group or "request" in thread.roles or progress.step_of(thread.wait):
        return need
    return need._replace(end=replace(need.end, ranking=Ranking.WAITING, reason=fact("end.no_message", who=thread)))


def _into_a_server(client: ThreadNode, server: ProcessNode) -> tuple[Edge, ...]:
    """Return the edges to a server outside the job: to a thread that is stuck on a lock, or works for this client."""
    threads = [thread for proc in (server, *server.descendants()) for thread in (*proc.threads, *proc.typical_tasks)]
    threads = list(filter(progress.runs_user_code, threads))
    edges = guesses((thread for thread in threads if thread.mechanism == "lock"), "possible", "inferred.socket_peer")
    clients = sum(is_accepted(server, file) and bool(file.socket and file.socket.peer) for file in server.record.files)
    # With several clients, the server's work may be for another. A client that advances shows more by itself.
    if clients > 1 or client.motion == "advancing":
        return edges
    return edges + guesses((thread for thread in threads if thread.is_working), "likely", "inferred.socket_peer")


def _into_a_peer(job: Job, waiter: ThreadNode, peer: ProcessNode) -> tuple[Edge, ...]:
    """Return the edges to the threads that could answer, in the process at a socket's other end."""
    busy = (thread for thread in peer.python_threads or [peer.main] if not thread.is_idle)
    threads = [thread for thread in busy if peer.record.in_job or thread.mechanism == "stopped"]
    threads += [handler for handler in job.requests if handler.proc is peer]
    edges = guesses((thread for thread in threads if thread is not waiter), "possible", "inferred.socket_peer")
    return edges if peer.record.in_job else edges + _into_a_server(waiter, peer)


def silent_socket(job: Job, thread: ThreadNode, file: OpenFile | None) -> Need:
    if file is None or (link := file.socket) is None:
        return Need(stuck(thread, "socket_wait", "end.silent_socket"))
    peer = socket_peer(job, thread.proc, file)
    thing = fact(
        "thing.socket",
        address=link.peer or fact("word.unix_socket"),
        peer=peer,
        state=link.state,
        backlog=fact("word.not_accepted") if link.peer_inode == 0 else None,
        silent_s=link.silent_s if (link.silent_s or 0) >= 1 else None,
        unsent=fact("word.unsent", bytes=link.unsent) if link.unsent and link.state != "connecting" else None,
    )
    edges = _into_a_peer(job, thread, peer) if peer else ()
    return Need(stuck(thread, "socket_wait", "end.silent_socket", thing), edges, any_of=True)


@resolves("socket")
def socket(job: Job, thread: ThreadNode) -> Need:
    if thread is not thread.proc.main and serving.reads_from_a_client(thread):
        return Need(End(Ranking.IDLE, None, fact("end.awaits_next_request", who=thread)))
    need = silent_socket(job, thread, next(iter(thread.wait.files), None))
    return as_a_consumer(thread, need) if thread.has("subscribes") or serving.has_answered(thread) else need


def tcp_connections(files: Sequence[OpenFile]) -> list[OpenFile]:
    return [file for file in files if file.socket and file.socket.protocol == "tcp" and file.socket.peer]


def watched_by_loop(job: Job, thread: ThreadNode, files: Sequence[OpenFile]) -> Need | None:
    """Return the wait for any of these files: for the connection that has been silent longest, or a pipe's writer."""
    if remote := tcp_connections(files):
        return silent_socket(job, thread, max(remote, key=lambda file: (file.socket and file.socket.silent_s) or 0))
    if writers := [writer for file in files if file.kind == "pipe" for writer in far_ends(thread.proc, file)]:
        return base.waits_for("relation.reads", *(writer.main for writer in writers), any_of=True)
    return None


@resolves("event_loop")
def event_loop(job: Job, thread: ThreadNode) -> Need:
    """Return the need of a loop with none of the job's own tasks, which shows only in the files that it watches."""
    if worker := candidates.worker_below(thread):
        return base.waits_for("relation.waits_beside", worker)
    others = candidates.other_threads(thread) + candidates.main_threads_of_children(thread.proc)
    edges = guesses(others, "possible", "inferred.may_be_awaited_by_loop")
    if serving.listens(thread):
        return Need(base.awaits_request(thread), edges)
    if watched := watched_by_loop(job, thread, thread.wait.files):
        return watched
    if selects_by_itself(thread) and (sockets := [file for file in thread.wait.files if file.socket]):
        return silent_socket(job, thread, sockets[0])
    if serving.listeners(thread.proc):
        return Need(base.awaits_request(thread), edges)
    if thread.wait.timed is False and "event_loop" in thread.roles:
        reason = fact("end.coroutines_starved", who=thread)
        return Need(End(Ranking.WAITING, "queue_starved", reason, inferred=fact("inferred.nothing_wakes_loop")), edges)
    reason = fact("end.event_loop", who=thread)
    return Need(End(Ranking.UNCLEAR, "sleeping" if thread.wait.timed else "unknown", reason), edges)


@resolves("storage")
def storage(job: Job, thread: ThreadNode) -> Need:
    file = next(iter(thread.wait.files), None)
    is_pipe = thread.has("named_pipe") or (file is not None and file.kind == "fifo")
    reason_key, thing_key = ("end.named_pipe", "thing.named_pipe") if is_pipe else ("end.storage", "thing.file")
    thing = fact(thing_key, path=file.path, on=file.filesystem) if file else None
    return Need(stuck(thread, "storage_stall", reason_key, thing))


@resolves("file_lock")
def file_lock(job: Job, thread: ThreadNode) -> Need:
    if (file := awaited_file(thread)) is None:
        return Need(stuck(thread, "file_lock", "end.file_lock", inferred=fact("why.holder_unseen")))
    holders = file_holders(thread.proc, file)
    if build := helpers.build_elsewhere(thread, holders):
        return Need(build)
    if not holders:
        return Need(stuck(thread, "file_lock", "end.stale_file_lock", fact("thing.stale_file_lock", path=file.path)))
    if (holder := next((proc for proc in holders if proc is not thread.proc), None)) is None:
        edges = guesses(candidates.other_threads(thread), "possible", "inferred.may_hold")
        return Need(stuck(thread, "file_lock", "end.own_file_lock", fact("thing.own_file_lock", path=file.path)), edges)
    reason = fact("end.file_lock_kept", who=thread, holder=holder)
    held = End(Ranking.STUCK, "file_lock", reason, blame=holder.main, seen=fact("seen.lock_file", path=file.path))
    if holder.record.in_job or holder.main.mechanism == "stopped" or any(peer.is_working for peer in holder.threads):
        if_idle = None if standby.awaits_its_turn_to_listen(thread) else held
        edge = Edge(holder.main, relation=fact("relation.held_by", lock=file.path), end_if_target_idles=if_idle)
        return Need(held, (edge,))
    return Need(held)
