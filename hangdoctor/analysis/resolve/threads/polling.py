"""Threads that pause between rounds: a sleep, a poll for another party, or a loop that may be at work."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ThreadNode, gpu_load
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import holders, serving
from hangdoctor.analysis.progress import EnclosingLoop
from hangdoctor.analysis.resolve import candidates, failed_parties
from hangdoctor.analysis.resolve.candidates import guesses, unexplained
from hangdoctor.analysis.resolve.io import files
from hangdoctor.analysis.resolve.processes import children
from hangdoctor.analysis.resolve.registry import resolves
from hangdoctor.analysis.resolve.threads import joins_and_queues
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.paths import is_library

_LEAST_POLLS = 2


def _polls_out_of_sight(thread: ThreadNode) -> bool:
    """It wakes and sleeps again, in a loop that is a library's."""
    source = thread.proc.host.source(thread.wait.place)
    return source is not None and len({wait.sample.runs for wait in thread.waits}) > _LEAST_POLLS


def _polls(thread: ThreadNode, loop: EnclosingLoop | None) -> bool:
    if loop is None:
        return thread.motion == "still" and _polls_out_of_sight(thread)
    if thread.motion == "repeating":
        return not loop.is_endless
    if thread.motion != "still" or not loop.only_waits or loop.may_be_reentered:
        return False
    # It has not woken, so it may count something when it does.
    counts = loop.source.assigns or loop.source.kind == "for"
    return loop.fails or bool(loop.parties) or not (counts or loop.is_endless)


def _paces(thread: ThreadNode, loop: EnclosingLoop | None) -> bool:
    """The sleep is part of every round, as between two batches or two syncs. A library's loops are not read."""
    if loop is None:
        return any(is_library(frame.file or "") for frame in thread.wait.stack[:1])
    frames = (frame for at, frame in enumerate(thread.wait.stack) if thread.wait.depth(at) >= loop.depth)
    lines = (thread.proc.host.source(frame) for frame in frames)
    return not any(line and line.conditional for line in lines)


def _long_sleep(thread: ThreadNode, loop: EnclosingLoop | None) -> End:
    call = thread.wait.sample.call
    left_s = call.expires_s if call else None
    limit_s = thresholds.LONGEST_PACE_S if _paces(thread, loop) else thresholds.LONG_STALL_S
    if call and (call.timed is False or (left_s or 0) > limit_s):
        key = "end.long_sleep" if left_s else "end.sleeps_until_signal"
        return End(Ranking.WAITING, "sleeping", fact(key, who=thread, left_s=left_s))
    return End(
        Ranking.UNCLEAR, "sleeping", fact("end.short_sleep" if left_s else "end.sleeps", who=thread, left_s=left_s)
    )


def _endless(job: Job, thread: ThreadNode, loop: EnclosingLoop) -> End:
    group, repeats = thread.proc.group, thread.motion == "repeating"
    does_nothing = loop.effects <= {"pause"} and loop.only_waits
    if (does_nothing and not loop.source.tallies) or (repeats and (group or loop.only_waits)):
        return End(Ranking.WAITING, "sleeping", fact("end.no_way_out", who=thread))
    if repeats and "outside" not in loop.effects:
        return End(Ranking.UNCLEAR, "sleeping", fact("end.idle_or_stuck", who=thread))
    if thread in job.entries and not (group and len(group.members) > 1):
        return End(Ranking.IDLE, None, fact("end.between_rounds", who=thread))
    return _long_sleep(thread, loop)


def _sleeper(job: Job, thread: ThreadNode, loop: EnclosingLoop | None) -> End:
    if (servers := serving.listeners(thread.proc)) and not thread.proc.group:
        return candidates.awaits_request(servers[0])
    if thread.motion in ("ticking", "unread"):
        key = "end.may_only_wait" if thread.motion == "ticking" else "end.rounds_may_be_work"
        return End(Ranking.UNCLEAR, "sleeping", fact(key, who=thread, shown=thread.progress.shown_by))
    if _polls(thread, loop):
        polls = End(Ranking.WAITING, "sleeping", fact("end.polls" if loop else "end.polls_in_call", who=thread))
        return (failed_parties.died(thread) if loop else None) or polls
    return _endless(job, thread, loop) if loop and loop.is_endless else _long_sleep(thread, loop)


def bare_context(thread: ThreadNode) -> End | None:
    proc, holder = thread.proc, gpu_load.holder_of(thread.proc)
    if proc.gpu and holder and gpu_load.is_bare_context(proc.gpu, holder) and not proc.group:
        reason = gpu_load.only_a_context(proc.gpu, holder)
        return End(Ranking.IDLE, "gpu_context", reason, inferred=fact("inferred.context_size"))
    return None


def tested_parties(job: Job, thread: ThreadNode, loop: EnclosingLoop) -> Need | None:
    """A loop on is_alive(), poll() or ready() waits for that party."""
    kinds = {party.kind for party in loop.parties}
    if found := holders.tested_parties(thread, loop):
        return Need(unexplained(thread), tuple(Edge(each, relation=fact("relation.polls")) for each in found))
    if "pool" in kinds:
        return children.pool(job, thread)
    return joins_and_queues.pooled_future(thread) if "future" in kinds else None


def _parks(thread: ThreadNode, loop: EnclosingLoop | None) -> bool:
    """It waits for nothing, and only keeps the process alive."""
    return loop is not None and loop.is_endless and loop.only_waits


@resolves("sleep")
def sleep(job: Job, thread: ThreadNode) -> Need:
    proc, loop = thread.proc, progress.enclosing_loop(thread)
    if "launcher" in proc.roles and thread is proc.main:
        return children.child(job, thread)
    polls = _polls(thread, loop)
    if polls and ((loop and loop.source.takes_lock_file) or holders.contested_file(proc)):
        return files.file_lock(job, thread)
    if loop and (awaited := tested_parties(job, thread, loop)):
        if loop.only_waits or not thread.may_be_working:
            return awaited
        # It may be the one that works, while the party is only its helper.
        return Need(_sleeper(job, thread, loop), candidates.edges_to_working_threads(awaited.edges))
    if worker := candidates.worker_below(thread, periodic=_parks(thread, loop)) if thread is proc.main else None:
        return candidates.waits_for(thread, worker, fact("relation.sleeps_beside"))
    end = (bare_context(thread) if thread in job.entries and not polls else None) or _sleeper(job, thread, loop)
    others = [*candidates.other_threads(thread), *candidates.main_threads_of_children(proc)]
    edges = guesses(others if thread is proc.main else (), "possible", "inferred.may_be_polled")
    # A sleep that ends by itself needs nobody, so another's stall does not explain it.
    return Need(end, candidates.edges_to_working_threads(edges) if end.ranking == Ranking.UNCLEAR else edges)
