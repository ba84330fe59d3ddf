"""Threads that name nobody: they idle, run, or are stopped or dead."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ThreadNode, gpu_load
from hangdoctor.analysis.needs import End, Need, Ranking
from hangdoctor.analysis.parties import family, serving
from hangdoctor.analysis.resolve import base, candidates
from hangdoctor.analysis.resolve.base import guesses, resolves, unclear
from hangdoctor.analysis.resolve.threads import polling


def _may_be_stuck_handler(thread: ThreadNode) -> bool:
    """Return whether a server's thread may be stuck. A thread with no request may wait on the network by design."""
    by_design = thread.mechanism in ("socket", "reply") and not thread.roles & {"request", "executor"}
    return not (thread.is_idle or by_design)


@resolves("idle")
def idle(job: Job, thread: ThreadNode) -> Need:
    proc = thread.proc
    if thread is proc.main and (worker := candidates.worker_below(thread)):
        return base.waits_for("relation.waits_beside", worker)
    is_orphan = proc.coverage.family and proc.parent is None and proc.roles & {"pool_worker", "loader_worker"}
    if is_orphan and thread is proc.main:
        reason, thing = fact("end.orphan", who=thread), fact("thing.orphaned_queue")
        return Need(End(Ranking.WAITING, "queue_starved", reason, thing, now=fact("now.end_orphans")))
    if thread not in job.entries and not serving.listens(thread):
        reason = fact("end.nobody_sends" if proc.coverage.threads else "end.feeder_unseen", who=thread)
        return Need(End(Ranking.WAITING, "queue_starved", reason))
    # A server whose handlers are stuck still accepts.
    others = candidates.other_threads(thread) + candidates.main_threads_of_children(proc)
    end = polling.bare_context(thread) or End(Ranking.IDLE, None, fact("end.idle", who=thread))
    return Need(end, guesses(filter(_may_be_stuck_handler, others), "possible", "inferred.stuck_handler"))


@resolves("dead")
def dead(job: Job, thread: ThreadNode) -> Need:
    proc = thread.proc
    if living := [peer for peer in proc.threads if peer.mechanism != "dead" and peer.present]:
        holder = gpu_load.holder_of(proc)
        held = fact("word.gpu_memory", used=holder.used_bytes) if holder and holder.used_bytes else None
        in_kernel = any(peer.mechanism == "driver" or peer.wait.sample.state == "D" for peer in living)
        reason = fact("end.defunct", pid=proc.record.pid, count=len(living), held=held)
        return Need(End(Ranking.STUCK, "zombie", reason, blame=living[0], now=fact("now.reset") if in_kernel else None))
    if proc.record.vanished:
        ranking = Ranking.UNCLEAR if thread in job.entries else Ranking.MOVING
        return Need(End(ranking, None, fact("end.vanished", who=proc)))
    status = family.known_status(proc)
    if thread in job.entries and not proc.coverage.threads:
        return Need(End(Ranking.UNCLEAR, "zombie", fact("end.shown_defunct", who=proc), now=fact("now.scan")))
    if thread in job.entries:
        reason = fact("end.uncollected", who=proc, status=status)
        return Need(End(Ranking.UNCLEAR, "zombie", reason, now=fact("now.leave_it")))
    return Need(End(Ranking.STUCK, "child_died", fact("end.ended", who=proc, status=status)))


def _spinning(job: Job, thread: ThreadNode) -> Need:
    loop = progress.enclosing_loop(thread)
    if loop and loop.only_waits and (awaited := polling.tested_parties(job, thread, loop)):
        return awaited
    key = "end.spins" if thread.mechanism == "running" else "end.spins_on"
    reason = fact("end.regex" if thread.has("regex") else key, who=thread)
    # A spin that waits for a flag is over when another thread has done its work.
    others = candidates.other_threads(thread) if loop and (loop.only_waits or loop.source.kind == "until") else ()
    end = End(Ranking.STUCK, "busy_loop", reason, inferred=fact("inferred.spin"))
    return Need(end, guesses(others, "possible", "inferred.may_be_spun_for"))


@resolves("running", "spin")
def running(job: Job, thread: ThreadNode) -> Need:
    if thread.motion == "spinning":
        return _spinning(job, thread)
    if thread.mechanism == "spin" and not thread.proc.coverage.clock:
        return Need(End(Ranking.UNCLEAR, "busy_loop", fact("end.spins_on", who=thread), guess=True))
    if thread.wait.sample.has_gil and not thread.proc.coverage.clock:
        reason, why = fact("end.loops", who=thread, place=thread.wait.place), fact("inferred.keeps_running")
        return Need(End(Ranking.UNCLEAR, "busy_loop", reason, inferred=why, guess=True))
    if thread.motion == "busy" and (loop := progress.enclosing_loop(thread)) and loop.only_draws:
        return Need(End(Ranking.UNCLEAR, "busy_loop", fact("end.only_draws", who=thread), guess=True))
    if thread.motion != "busy":
        key = "end.was_running" if thread.wait.sample.has_gil else "end.was_in_native_code"
    else:
        key = "end.computes_in_loop" if thread.progress.shown_by else "end.long_call"
    return Need(unclear(fact(key, who=thread, shown=thread.progress.shown_by)))
