"""Threads that name nobody: they idle, run, or are stopped or dead."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ThreadNode, gpu_load
from hangdoctor.analysis.needs import End, Need, Ranking
from hangdoctor.analysis.parties import serving
from hangdoctor.analysis.resolve import candidates, failed_parties
from hangdoctor.analysis.resolve.candidates import guesses
from hangdoctor.analysis.resolve.registry import resolves
from hangdoctor.analysis.resolve.threads import polling

_BY_DESIGN = ("socket", "reply")


@resolves("idle")
def idle(job: Job, thread: ThreadNode) -> Need:
    proc = thread.proc
    if worker := candidates.worker_below(thread) if thread is proc.main else None:
        return candidates.waits_beside(thread, worker)
    is_orphan = proc.coverage.family and proc.parent is None and proc.roles & {"pool_worker", "loader_worker"}
    if is_orphan and thread is proc.main:
        reason, thing = fact("end.orphan", who=thread), fact("thing.orphaned_queue")
        return Need(End(Ranking.WAITING, "queue_starved", reason, thing, now=fact("now.end_orphans")))
    if thread not in job.entries and not serving.listens(thread):
        reason = fact("end.nobody_sends", who=thread) if proc.coverage.threads else candidates.starved(thread)
        return Need(End(Ranking.WAITING, "queue_starved", reason))
    # A server whose handlers are stuck still accepts. Its other threads may wait on the network by design.
    others = [
        each
        for each in (*candidates.other_threads(thread), *candidates.main_threads_of_children(proc))
        if not each.is_idle and (each.mechanism not in _BY_DESIGN or each.roles & {"request", "executor"})
    ]
    end = polling.bare_context(thread) or End(Ranking.IDLE, None, fact("end.idle", who=thread))
    return Need(end, guesses(others, "possible", "inferred.stuck_handler"))


@resolves("stopped")
def stopped(job: Job, thread: ThreadNode) -> Need:
    proc, last = thread.proc, thread.proc.record.samples[-1]
    if last.frozen:
        reason, now = fact("end.frozen", who=proc), fact("now.thaw")
    elif last.tracer:
        reason, now = fact("end.traced", who=proc, tracer=last.tracer), fact("now.detach")
    else:
        reason, now = fact("end.stopped", who=proc), None
    return Need(End(Ranking.STOPPED, "stopped", reason, blame=proc.main, now=now))


@resolves("dead")
def dead(job: Job, thread: ThreadNode) -> Need:
    proc = thread.proc
    if living := [each for each in proc.threads if each.mechanism != "dead" and each.present]:
        holder = gpu_load.holder_of(proc)
        held = fact("word.gpu_memory", used=holder.used_bytes) if holder and holder.used_bytes else None
        in_kernel = any(each.mechanism == "driver" or each.wait.sample.state == "D" for each in living)
        reason = fact("end.defunct", pid=proc.record.pid, count=len(living), held=held)
        return Need(End(Ranking.STUCK, "zombie", reason, blame=living[0], now=fact("now.reset") if in_kernel else None))
    if proc.record.vanished:
        return Need(
            End(Ranking.UNCLEAR if thread in job.entries else Ranking.MOVING, None, fact("end.vanished", who=proc))
        )
    status = failed_parties.known_status(proc)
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
    key = "end.regex" if thread.has("regex") else "end.spins" if thread.mechanism == "running" else "end.spins_on"
    why = fact("inferred.spin")
    # A spin that waits for a flag is over when another thread has done its work.
    others = candidates.other_threads(thread) if loop and (loop.only_waits or loop.source.kind == "until") else ()
    end = End(Ranking.STUCK, "busy_loop", fact(key, who=thread), inferred=why)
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
    if thread.motion != "busy":
        key = "end.was_running" if thread.wait.sample.has_gil else "end.was_in_native_code"
    else:
        key = "end.computes_in_loop" if thread.progress.shown_by else "end.long_call"
    return Need(End(Ranking.UNCLEAR, "unknown", fact(key, who=thread, shown=thread.progress.shown_by)))
