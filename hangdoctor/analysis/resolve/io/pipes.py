"""Waits on a pipe. After a fork many processes hold its ends, and most of them never use it."""

from dataclasses import replace

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends, holds_far_end, is_only_reader, only_inherited
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.resolve import base, candidates
from hangdoctor.analysis.resolve.base import guesses, resolves, unexplained
from hangdoctor.analysis.resolve.io import files
from hangdoctor.analysis.resolve.processes import departed
from hangdoctor.knowledge.paths import package_of
from hangdoctor.model import OpenFile

_STREAMS = {1: "word.stdout", 2: "word.stderr"}


def _edge_to_writer(reader: ThreadNode, file: OpenFile, writer: ProcessNode) -> Edge:
    is_an_orphan = not writer.record.in_job and file.fd != 0 and file.kind == "pipe"
    if is_an_orphan or only_inherited(writer, file):
        end = departed.kept_open(reader, writer)
        return Edge(writer.main, relation=fact("relation.kept_open"), end_if_target_idles=end)
    # A child that reads from its parent while the parent waits for it is starved, which is no deadlock of locks.
    return Edge(writer.main, "likely" if writer is reader.proc.parent else "firm", None, fact("relation.reads"))


@resolves("pipe_read")
def pipe_read(job: Job, thread: ThreadNode) -> Need:
    if not thread.wait.files:
        return Need(unexplained(thread, "why.writer_unseen"))
    proc, file = thread.proc, thread.wait.files[0]
    holders = far_ends(proc, file)
    if file.fd == 0 and not holders:
        need = files.prompt(job, thread)
        return files.as_a_consumer(thread, need) if thread.has("subscribes") else need
    if file.kind == "fifo" and not any(holder.record.in_job for holder in holders):
        return files.storage(job, thread)
    end = End(Ranking.WAITING, "queue_starved", fact("end.no_writer", who=thread), fact("thing.pipe", path=file.path))
    writers = [holder for holder in holders if not only_inherited(holder, file)]
    if not writers and holds_far_end(proc, file):
        # The pipe cannot end while its reader keeps the writing end, whoever else has inherited that.
        end, holders = base.child_died(thread) or end, []
    edges = tuple(_edge_to_writer(thread, file, holder) for holder in writers or holders)
    return Need(end, edges or guesses(candidates.other_threads(thread), "possible", "inferred.may_write"), any_of=True)


def _package(thread: ThreadNode) -> str | None:
    return next(filter(None, (package_of(frame.file or "") for frame in thread.wait.stack)), None)


def _readers_in_same_library(writer: ThreadNode, file: OpenFile) -> list[ThreadNode]:
    """Return the threads in which the writer's library reads the pipe back, as a logger does."""
    procs = (proc for proc, end in writer.proc.host.open_files.get(file.path, ()) if end.readable)
    threads = (thread for proc in procs for thread in proc.python_threads if thread not in (proc.main, writer))
    package, readers = _package(writer), (thread for thread in threads if thread.mechanism != "pipe_write")
    return [reader for reader in readers if package and _package(reader) == package]


def _readers_at_a_lock(writer: ThreadNode) -> list[ThreadNode]:
    """Return the threads that wait for a lock in a file that the writer is in too, on another function's behalf."""
    calls = {(frame.file, frame.function) for frame in writer.wait.stack}
    at_locks = (thread for thread in writer.proc.python_threads if thread.mechanism == "lock")
    places = {thread: (thread.wait.stack[0].file, thread.wait.stack[0].function) for thread in at_locks}
    shared_files = {file for file, _ in calls}
    return [thread for thread, place in places.items() if place[0] in shared_files and place not in calls]


def _dead_reader(writer: ThreadNode) -> End | None:
    if (died := base.child_died(writer)) is None or "how" not in died.reason.values:
        return None
    reason = fact("end.reader_died", who=writer, how=died.reason.values["how"])
    return replace(died, reason=reason, inferred=fact("inferred.reader_died"))


@resolves("pipe_write")
def pipe_write(job: Job, thread: ThreadNode) -> Need:
    proc, file = thread.proc, next(iter(thread.wait.files), None)
    reason = fact("end.pipe_full", who=thread, stream=fact(_STREAMS.get((file and file.fd) or 0, "word.pipe")))
    if file is None:
        return Need(End(Ranking.STUCK, "pipe_full", reason, fact("thing.a_full_pipe")), any_of=True)
    readers = [holder for holder in far_ends(proc, file, writing=True) if not only_inherited(holder, file)]
    # After a fork the writer's siblings hold the reading end too, and are stuck for the same reason.
    siblings = [child for child in proc.parent.children if child.record.forked] if proc.parent else []
    draining = (reader.main for reader in readers if reader not in siblings)
    edges = guesses(draining, "possible", "inferred.holds_reading_end")
    edges += guesses(_readers_in_same_library(thread, file), "likely", "inferred.same_library")
    end = End(Ranking.STUCK, "pipe_full", reason, fact("thing.full_pipe", path=file.path, readers=readers or None))
    if is_only_reader(proc, file):
        edges += guesses(_readers_at_a_lock(thread), "possible", "inferred.own_reader")
        end = _dead_reader(thread) or replace(end, thing=fact("thing.unread_pipe", path=file.path))
    return Need(end, edges, any_of=True)
