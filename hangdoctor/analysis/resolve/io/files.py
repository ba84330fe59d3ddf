"""Waits on descriptors and paths: pipes, sockets, file systems, file locks and prompts."""

from collections.abc import Sequence
from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends, is_accepted, socket_peer
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import serving
from hangdoctor.analysis.parties.holders import awaited_file, file_holders, selects_by_itself
from hangdoctor.analysis.resolve import candidates
from hangdoctor.analysis.resolve.candidates import guesses, unexplained
from hangdoctor.analysis.resolve.processes import compiles
from hangdoctor.analysis.resolve.registry import resolves
from hangdoctor.knowledge.paths import package_of
from hangdoctor.model import OpenFile


def at_a_terminal(thread: ThreadNode) -> bool:
    files = thread.wait.files or tuple(file for file in thread.proc.record.files if file.fd == 0)
    return any(file.kind == "terminal" for file in files)


@resolves("prompt")
def prompt(job: Job, thread: ThreadNode) -> Need:
    thing = fact("thing.line", source=next((file.path for file in thread.wait.files), fact("word.stdin")))
    now = fact("now.no_terminal") if thread.proc.coverage.threads and not at_a_terminal(thread) else None
    return Need(End(Ranking.STUCK, "prompt", fact("end.prompt", who=thread), thing, now=now))


def _as_a_consumer(thread: ThreadNode, need: Need) -> Need:
    """A rank, a handler or a loop of steps needs its next message. Any other may well have nothing to do."""
    if thread.proc.group or "request" in thread.roles or progress.step_of(thread.wait):
        return need
    reason = fact("end.no_message", who=thread)
    return need._replace(end=replace(need.end, ranking=Ranking.WAITING, reason=reason))


@resolves("pipe_read")
def pipe_read(job: Job, thread: ThreadNode) -> Need:
    if not thread.wait.files:
        return Need(unexplained(thread, "why.writer_unseen"))
    proc, file = thread.proc, thread.wait.files[0]
    writers = far_ends(proc, file)
    if file.fd == 0 and not writers:
        return _as_a_consumer(thread, prompt(job, thread)) if thread.has("subscribes") else prompt(job, thread)
    if file.kind == "fifo" and not any(each.record.in_job for each in writers):
        return storage(job, thread)
    end = End(Ranking.WAITING, "queue_starved", fact("end.no_writer", who=thread), fact("thing.pipe", path=file.path))
    # A child that reads from its parent while the parent waits for it is starved, which is no deadlock of locks.
    edges = tuple(
        Edge(each.main, "likely" if each is proc.parent else "firm", relation=fact("relation.reads"))
        for each in writers
    )
    return Need(end, edges or guesses(candidates.other_threads(thread), "possible", "inferred.may_write"), any_of=True)


def _package(thread: ThreadNode) -> str | None:
    return next(filter(None, (package_of(frame.file or "") for frame in thread.wait.stack)), None)


def _librarys_readers(writer: ThreadNode, file: OpenFile) -> list[ThreadNode]:
    """A library that passes things on through a pipe, as a logger does, reads it in a thread of its own."""
    holders = (proc for proc, end in writer.proc.host.open_files.get(file.path, ()) if end.readable)
    others = (each for proc in holders for each in proc.python_threads if each is not proc.main and each is not writer)
    package = _package(writer)
    return [each for each in others if package and _package(each) == package and each.mechanism != "pipe_write"]


@resolves("pipe_write")
def pipe_write(job: Job, thread: ThreadNode) -> Need:
    file = next(iter(thread.wait.files), None)
    readers = far_ends(thread.proc, file, writing=True) if file else []
    stream = fact({1: "word.stdout", 2: "word.stderr"}.get((file and file.fd) or 0, "word.pipe"))
    thing = fact("thing.full_pipe", path=file.path, readers=readers or None) if file else fact("thing.a_full_pipe")
    end = End(Ranking.STUCK, "pipe_full", fact("end.pipe_full", who=thread, stream=stream), thing)
    # After a fork its siblings hold the reading end too, and are stuck for the same reason.
    draining = [
        each.main
        for each in readers
        if each.parent is None or each.parent is not thread.proc.parent or not each.record.forked
    ]
    edges = guesses(draining, "possible", "inferred.holds_reading_end")
    edges += guesses(_librarys_readers(thread, file) if file else (), "likely", "inferred.same_library")
    return Need(end, edges, any_of=True)


def _into_a_server(client: ThreadNode, server: ProcessNode) -> tuple[Edge, ...]:
    """Return the edges to a server outside the job: to a thread that is stuck on a lock, or works for this client."""
    threads = [thread for proc in (server, *server.descendants()) for thread in (*proc.threads, *proc.typical_tasks)]
    locked = (thread for thread in threads if thread.mechanism == "lock" and progress.runs_user_code(thread))
    clients = sum(is_accepted(server, file) and bool(file.socket and file.socket.peer) for file in server.record.files)
    # With several clients, its work may be for another. A client that advances shows more by itself.
    is_for_this_client = clients <= 1 and client.motion != "advancing"
    working = (
        thread for thread in threads if is_for_this_client and thread.is_working and progress.runs_user_code(thread)
    )
    return *guesses(locked, "possible", "inferred.socket_peer"), *guesses(working, "likely", "inferred.socket_peer")


def silent(job: Job, thread: ThreadNode, file: OpenFile | None) -> Need:
    reason = fact("end.silent_socket", who=thread)
    if file is None or (link := file.socket) is None:
        return Need(End(Ranking.STUCK, "socket_wait", reason))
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
    serving = [
        each
        for each in (peer.python_threads or [peer.main] if peer else ())
        if each is not thread and not each.is_idle and (each.proc.record.in_job or each.mechanism == "stopped")
    ]
    serving += [each for each in job.requests if each.proc is peer and each is not thread]
    edges = guesses(serving, "possible", "inferred.socket_peer")
    if peer and not peer.record.in_job:
        edges += _into_a_server(thread, peer)
    return Need(End(Ranking.STUCK, "socket_wait", reason, thing), edges, any_of=True)


@resolves("socket")
def socket(job: Job, thread: ThreadNode) -> Need:
    if thread is not thread.proc.main and serving.reads_from_a_client(thread):
        return Need(End(Ranking.IDLE, None, fact("end.awaits_next_request", who=thread)))
    need = silent(job, thread, next(iter(thread.wait.files), None))
    return _as_a_consumer(thread, need) if thread.has("subscribes") or serving.has_answered(thread) else need


def watched_by_loop(job: Job, thread: ThreadNode, files: Sequence[OpenFile]) -> Need | None:
    """The wait may be for any of these: the connection that has been silent longest, or a pipe's writer."""
    if remote := [file for file in files if file.socket and file.socket.protocol == "tcp" and file.socket.peer]:
        return silent(job, thread, max(remote, key=lambda file: (file.socket and file.socket.silent_s) or 0))
    if writers := [each for file in files if file.kind == "pipe" for each in far_ends(thread.proc, file)]:
        edges = tuple(Edge(each.main, relation=fact("relation.reads")) for each in writers)
        return Need(unexplained(thread), edges, any_of=True)
    return None


@resolves("event_loop")
def event_loop(job: Job, thread: ThreadNode) -> Need:
    """With no task of the job's own to go by, only what the loop watches says what it waits for."""
    proc = thread.proc
    if worker := candidates.worker_below(thread):
        return candidates.waits_beside(thread, worker)
    others = [*candidates.other_threads(thread), *candidates.main_threads_of_children(proc)]
    edges = guesses(others, "possible", "inferred.may_be_awaited_by_loop")
    if serving.listens(thread):
        return Need(candidates.awaits_request(thread), edges)
    if watched := watched_by_loop(job, thread, thread.wait.files):
        return watched
    if selects_by_itself(thread) and (sockets := [file for file in thread.wait.files if file.socket]):
        return silent(job, thread, sockets[0])
    if serving.listeners(proc):
        return Need(candidates.awaits_request(thread), edges)
    if thread.wait.timed is False and "event_loop" in thread.roles:
        reason = fact("end.coroutines_starved", who=thread)
        return Need(End(Ranking.WAITING, "queue_starved", reason, inferred=fact("inferred.nothing_wakes_loop")), edges)
    return Need(
        End(Ranking.UNCLEAR, "sleeping" if thread.wait.timed else "unknown", fact("end.event_loop", who=thread)), edges
    )


@resolves("storage")
def storage(job: Job, thread: ThreadNode) -> Need:
    file = next(iter(thread.wait.files), None)
    is_pipe = thread.has("named_pipe") or (file is not None and file.kind == "fifo")
    thing = fact("thing.named_pipe" if is_pipe else "thing.file", path=file.path, on=file.filesystem) if file else None
    return Need(
        End(Ranking.STUCK, "storage_stall", fact("end.named_pipe" if is_pipe else "end.storage", who=thread), thing)
    )


@resolves("file_lock")
def file_lock(job: Job, thread: ThreadNode) -> Need:
    if (file := awaited_file(thread)) is None:
        return Need(
            End(Ranking.STUCK, "file_lock", fact("end.file_lock", who=thread), inferred=fact("why.holder_unseen"))
        )
    holders = file_holders(thread.proc, file)
    if doubt := compiles.build_elsewhere(thread, holders):
        return Need(doubt)
    if not holders:
        reason = fact("end.stale_file_lock", who=thread)
        return Need(End(Ranking.STUCK, "file_lock", reason, fact("thing.stale_file_lock", path=file.path)))
    if (holder := next((each for each in holders if each is not thread.proc), None)) is None:
        reason, thing = fact("end.own_file_lock", who=thread), fact("thing.own_file_lock", path=file.path)
        edges = guesses(candidates.other_threads(thread), "possible", "inferred.may_hold")
        return Need(End(Ranking.STUCK, "file_lock", reason, thing), edges)
    reason = fact("end.file_lock_kept", who=thread, holder=holder)
    held = End(Ranking.STUCK, "file_lock", reason, blame=holder.main, seen=fact("seen.lock_file", path=file.path))
    if holder.record.in_job or holder.main.mechanism == "stopped" or any(each.is_working for each in holder.threads):
        return Need(
            held, (Edge(holder.main, relation=fact("relation.held_by", lock=file.path), end_if_target_idles=held),)
        )
    return Need(held)
