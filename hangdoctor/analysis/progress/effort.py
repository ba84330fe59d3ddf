"""Whether a thread that moves does any work, or only polls and sends heartbeats.

A thread's motion takes any change for progress. This stricter test is for a job with a stopped or blocked member.
"""

from typing import Literal

from hangdoctor.analysis.job import Job, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import socket_peer
from hangdoctor.analysis.job.directions import is_outgoing
from hangdoctor.analysis.job.scheduler_roles import takes_new_tasks
from hangdoctor.analysis.progress import traffic
from hangdoctor.analysis.progress.changes import Change, changes_of, users_code_changes
from hangdoctor.analysis.progress.loops import EnclosingLoop, enclosing_loop, is_called_by_the_user, own_frames, pauses
from hangdoctor.knowledge.names import STEP

Effort = Literal["work", "doubt", "none"]

# The share of a CPU that polling does not explain. An idle worker's event loop takes about 5% (Dask 2025).
_WORKING_SHARE = 0.15
_LEAST_TASKS = 2
_RUNS_TASKS = frozenset({"executor", "pool_worker"})


def _computes(thread: ThreadNode) -> bool:
    if thread.has("communicates") or thread.motion == "spinning" or "service" in thread.roles:
        return False
    # On a busy machine, a thread that computes spends most of its time queued for a CPU.
    return (thread.share("cpu_s") or 0) >= _WORKING_SHARE or (thread.has("runs") and thread.burns_cpu)


def _is_given_tasks(thread: ThreadNode) -> bool:
    """Return whether a child process is woken again and again from a wait with no timeout, as a worker is."""
    if thread is not thread.proc.main or thread.proc.parent is None:
        return False
    asleep = (wait.sample for wait in thread.waits if wait.sample.call and not wait.timed)
    return len({sample.runs for sample in asleep}) > _LEAST_TASKS


def _shows_results(thread: ThreadNode, changes: list[Change]) -> bool:
    """Return whether an advancing thread's step rises, its collectives complete, or it moves much data."""
    if any(STEP.search(change.name) and not change.opaque for change in changes) or thread.has("communicates"):
        return True
    return takes_new_tasks(thread) or (traffic.streams_data(thread) and "background" not in thread.roles)


def _may_be_a_poll(loop: EnclosingLoop | None) -> bool:
    return loop is not None and not loop.is_plain_for


def _has_states(thread: ThreadNode) -> bool:
    return sum(bool(wait.sample.frame_states) for wait in thread.waits) > 1


def _stays_in_one_call(thread: ThreadNode, loop: EnclosingLoop | None) -> bool:
    """Return whether unchanged frames show that only the library below them moves, as by a heartbeat's bytes."""
    has_source = thread.proc.host.source(thread.wait.place) is not None
    may_loop_unseen = thread.motion in ("busy", "unread") or _may_be_a_poll(loop)
    return _has_states(thread) and has_source and not may_loop_unseen


def _talks_to_the_outside(job: Job, thread: ThreadNode) -> bool:
    """Return whether a thread is a client of something outside the job, which may be where its work lies."""
    proc = thread.proc
    files = (file for wait in thread.waits for file in wait.files if not wait.has("subscribes"))
    peers = (socket_peer(job, proc, file) for file in files if is_outgoing(proc, file))
    return any(peer is None or not peer.record.in_job for peer in peers)


def _paces_itself(thread: ThreadNode, loop: EnclosingLoop | None) -> bool:
    """Return whether a thread pauses between iterations, and is neither a poll for a party nor a periodic helper."""
    if not pauses(thread) or (loop and loop.parties):
        return False
    return thread is thread.proc.main or (loop is not None and not loop.runs_until_told)


def _of_a_library(job: Job, thread: ThreadNode, loop: EnclosingLoop | None, changes: list[Change]) -> Effort:
    """Return the effort of a library's loop. What changes while it waits to be given something is its history."""
    advances = thread.motion == "advancing"
    is_paced = _paces_itself(thread, loop)
    takes_items = loop is not None and loop.is_plain_for and (is_paced or thread.mechanism == "socket")
    if advances and takes_items:
        return "work"
    if advances and (thread.roles & _RUNS_TASKS or _talks_to_the_outside(job, thread)):
        return "doubt"
    if not is_paced:
        return "none"
    is_unread = bool(own_frames(thread.wait)) and not _has_states(thread)
    fills_a_file = traffic.written_bytes(thread) > 0 and not traffic.new_log_lines(thread.proc)
    may_work = is_unread or (fills_a_file and thread.mechanism == "sleep")
    # The process at the top may poll for its children. A child that paces itself may keep its work in anything.
    is_a_paced_child = thread.mechanism == "sleep" and thread is thread.proc.main and thread.proc.parent is not None
    return "doubt" if may_work or any(is_a_paced_child or not change.opaque for change in changes) else "none"


def _of_python_thread(job: Job, thread: ThreadNode) -> Effort:
    loop, advances = enclosing_loop(thread), thread.motion == "advancing"
    changes = changes_of(thread, loop)
    if advances and _shows_results(thread, changes):
        return "work"
    if users_code_changes(thread, changes):
        return "work" if advances and not _may_be_a_poll(loop) else "doubt"
    if is_called_by_the_user(thread.wait) and not _stays_in_one_call(thread, loop):
        return "doubt"
    return _of_a_library(job, thread, loop, changes)


def effort_of(job: Job, thread: ThreadNode) -> Effort:
    """Return `work` if a thread is seen to work, and `none` if it is still or only a library's loop polls in it."""
    if thread.has("halted"):
        return "none"
    if not isinstance(thread, TaskNode) and _computes(thread):
        return "work"
    if not any(wait.stack for wait in thread.waits):
        return "work" if thread.is_working else "none"
    if _is_given_tasks(thread):
        return "work"
    return "none" if thread.motion in ("still", "repeating", "spinning") else _of_python_thread(job, thread)
