"""Threads and tasks that pause between iterations: a sleep, a poll for another party, or a loop that may be at work."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, TaskNode, ThreadNode, gpu_load
from hangdoctor.analysis.needs import End, Need, Ranking
from hangdoctor.analysis.parties import holders, serving
from hangdoctor.analysis.progress import EnclosingLoop
from hangdoctor.analysis.progress.timeouts import time_left_s
from hangdoctor.analysis.resolve import base, candidates
from hangdoctor.analysis.resolve.base import guesses, resolves
from hangdoctor.analysis.resolve.io import files
from hangdoctor.analysis.resolve.processes import children
from hangdoctor.analysis.resolve.threads import joins, queues, tasks
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.paths import is_library

_LEAST_POLLS = 2


def _polls(thread: ThreadNode, loop: EnclosingLoop | None) -> bool:
    """Return whether a sleeping thread only checks again and again for something that ends its loop."""
    if loop is None:
        # The loop is a library's, so only the wake-ups show it.
        wakes_often = len({wait.sample.runs for wait in thread.waits}) > _LEAST_POLLS
        return thread.motion == "still" and wakes_often and thread.proc.host.source(thread.wait.place) is not None
    if thread.motion == "repeating":
        return not loop.is_endless
    if thread.motion != "still" or not loop.only_waits or loop.may_be_reentered:
        return False
    if loop.fails or loop.parties:
        return True
    # The thread has not woken, so it may count something when it does.
    return not (loop.source.assigns or loop.source.kind == "for" or loop.is_endless)


def _paces(thread: ThreadNode, loop: EnclosingLoop | None) -> bool:
    """Return whether the sleep is part of every iteration, as between two batches. A library's loops are not read."""
    if loop is None:
        return any(is_library(frame.file or "") for frame in thread.wait.stack[:1])
    frames = (frame for position, frame in enumerate(thread.wait.stack) if thread.wait.depth(position) >= loop.depth)
    return not any(line and line.conditional for line in map(thread.proc.host.source, frames))


def _by_length(thread: ThreadNode, loop: EnclosingLoop | None) -> End:
    """Return the end of a sleep by the time that it has left."""
    call = thread.wait.sample.call
    left_s = time_left_s(thread.wait)
    limit_s = thresholds.LONGEST_PACE_S if _paces(thread, loop) else thresholds.LONG_STALL_S
    if call and (call.timed is False or (left_s or 0) > limit_s):
        key = "end.long_sleep" if left_s else "end.sleeps_until_signal"
        return End(Ranking.WAITING, "sleeping", fact(key, who=thread, left_s=left_s))
    key = "end.short_sleep" if left_s else "end.sleeps"
    return End(Ranking.UNCLEAR, "sleeping", fact(key, who=thread, left_s=left_s))


def _in_endless_loop(job: Job, thread: ThreadNode, loop: EnclosingLoop) -> End:
    group, repeats = thread.proc.group, thread.motion == "repeating"
    does_nothing = loop.effects <= {"pause"} and loop.only_waits and not loop.source.tallies
    repeats_in_vain = repeats and (group or loop.only_waits)
    if does_nothing or repeats_in_vain:
        return End(Ranking.WAITING, "sleeping", fact("end.no_way_out", who=thread))
    if repeats and "outside" not in loop.effects:
        return End(Ranking.UNCLEAR, "sleeping", fact("end.idle_or_stuck", who=thread))
    if thread in job.entries and not (group and len(group.members) > 1):
        return End(Ranking.IDLE, None, fact("end.between_rounds", who=thread))
    return _by_length(thread, loop)


def _sleep_end(job: Job, thread: ThreadNode, loop: EnclosingLoop | None) -> End:
    if (servers := serving.listeners(thread.proc)) and not thread.proc.group:
        return base.awaits_request(servers[0])
    if thread.motion in ("ticking", "unread"):
        key = "end.may_only_wait" if thread.motion == "ticking" else "end.rounds_may_be_work"
        return End(Ranking.UNCLEAR, "sleeping", fact(key, who=thread, shown=thread.progress.shown_by))
    if _polls(thread, loop):
        if loop and (dead := base.child_died(thread)):
            return dead
        return End(Ranking.WAITING, "sleeping", fact("end.polls" if loop else "end.polls_in_call", who=thread))
    return _in_endless_loop(job, thread, loop) if loop and loop.is_endless else _by_length(thread, loop)


def bare_context(thread: ThreadNode) -> End | None:
    """Return the end for a process that is no rank, and holds nothing but a context on its GPU."""
    if thread.proc.group:
        return None
    gpu, holder = thread.proc.gpu, gpu_load.holder_of(thread.proc)
    if gpu and holder and gpu_load.is_bare_context(gpu, holder):
        reason = gpu_load.only_a_context(gpu, holder)
        return End(Ranking.IDLE, "gpu_context", reason, inferred=fact("inferred.context_size"))
    return None


def tested_parties(job: Job, thread: ThreadNode, loop: EnclosingLoop) -> Need | None:
    """Return the wait for the parties that a loop tests with is_alive(), poll() or ready()."""
    if parties := holders.tested_parties(thread, loop):
        return base.waits_for("relation.polls", *parties)
    kinds = {party.kind for party in loop.parties}
    if "pool" in kinds:
        return children.pool(job, thread)
    return queues.pooled_future(thread) if "future" in kinds else None


def _polled_party(job: Job, thread: ThreadNode, loop: EnclosingLoop | None) -> Need | None:
    """Return the wait for the file lock or the party that a sleeping thread polls."""
    takes_lock_file = loop and loop.source.takes_lock_file
    if _polls(thread, loop) and (takes_lock_file or holders.contested_file(thread.proc)):
        return files.file_lock(job, thread)
    if loop is None or (awaited := tested_parties(job, thread, loop)) is None:
        return None
    if loop.only_waits or not thread.may_be_working:
        return awaited
    # The thread may do the work itself, while the party is only its helper.
    return Need(_sleep_end(job, thread, loop), base.edges_to_working_threads(awaited.edges))


def _among_others(job: Job, thread: ThreadNode, loop: EnclosingLoop | None, end: End) -> Need:
    """Return the need of a sleep that names nobody. A main thread or task may still be waiting for the others."""
    if isinstance(thread, TaskNode) and thread in job.entries:
        others, only_keeps_alive = tasks.peers_of(thread), False
    elif thread is thread.proc.main:
        others, only_keeps_alive = candidates.other_threads(thread), bool(loop and loop.is_endless and loop.only_waits)
    else:
        return Need(end)
    if worker := candidates.worker_below(thread, periodic=only_keeps_alive):
        return base.waits_for("relation.sleeps_beside", worker)
    edges = guesses(others + candidates.main_threads_of_children(thread.proc), "possible", "inferred.may_be_polled")
    # A sleep that ends by itself needs nobody, so another's stall does not explain it.
    return Need(end, base.edges_to_working_threads(edges) if end.ranking == Ranking.UNCLEAR else edges)


@resolves("sleep")
def sleep(job: Job, thread: ThreadNode) -> Need:
    if "launcher" in thread.proc.roles and thread is thread.proc.main:
        return joins.child(job, thread)
    loop = progress.enclosing_loop(thread)
    if polled := _polled_party(job, thread, loop):
        names_nobody = isinstance(thread, TaskNode) and not polled.edges
        return _among_others(job, thread, loop, polled.end) if names_nobody else polled
    context = bare_context(thread) if thread in job.entries and not _polls(thread, loop) else None
    return _among_others(job, thread, loop, context or _sleep_end(job, thread, loop))
