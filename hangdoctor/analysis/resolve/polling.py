"""Threads that pause between rounds: a sleep, a poll for another party, or a loop that may be at work."""

from hangdoctor.analysis import gpu_load, progress
from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.progress import CircledLoop
from hangdoctor.analysis.resolve import candidates, files, processes, threads
from hangdoctor.knowledge import thresholds
from hangdoctor.model.phrases import duration

_LEAST_POLLS = 2


def _polls_out_of_sight(thread: ThreadNode, loop: CircledLoop | None) -> bool:
    """It wakes and sleeps again, in a loop that is a library's."""
    source = thread.proc.host.source(thread.wait.place)
    return loop is None and source is not None and len({wait.sample.runs for wait in thread.waits}) > _LEAST_POLLS


def _polls(thread: ThreadNode, loop: CircledLoop | None) -> bool:
    if loop is None or thread.motion not in ("still", "repeating"):
        return thread.motion == "still" and _polls_out_of_sight(thread, loop)
    if thread.motion == "repeating" or not loop.only_waits or loop.may_be_reentered:
        return thread.motion == "repeating" and not loop.is_endless
    # It has not woken, so it may count something when it does.
    counts = loop.source.assigns or loop.source.kind == "for"
    return loop.fails or bool(loop.parties) or not (counts or loop.is_endless)


def _paces(thread: ThreadNode, loop: CircledLoop) -> bool:
    """The sleep is part of every round, as between two batches or two syncs."""
    frames = (frame for at, frame in enumerate(thread.wait.stack) if thread.wait.depth(at) >= loop.depth)
    lines = (thread.proc.host.source(frame) for frame in frames)
    return not loop.is_from_first_release and not any(line and line.conditional for line in lines)


def _long_sleep(thread: ThreadNode, loop: CircledLoop | None) -> End:
    call = thread.wait.sample.call
    left_s = call.expires_s if call else None
    limit_s = thresholds.LONGEST_PACE_S if loop and _paces(thread, loop) else thresholds.LONG_STALL_S
    if call and (call.timed is False or (left_s or 0) > limit_s):
        how = f"for another {duration(left_s)}" if left_s else "until a signal comes"
        return End(Kind.WAITING, "sleeping", f"{thread.label} sleeps {how}")
    more = f", for at most {duration(left_s)} more" if left_s else ""
    return End(Kind.DOUBT, "sleeping", f"{thread.label} sleeps{more}")


def _endless(job: Job, thread: ThreadNode, loop: CircledLoop) -> End:
    proc = thread.proc
    does_nothing = loop.source.bare if loop.is_from_first_release else loop.effects <= {"pause"} and loop.only_waits
    if (does_nothing and not loop.source.tallies) or (thread.motion == "repeating" and (proc.group or loop.only_waits)):
        return End(Kind.WAITING, "sleeping", f"{thread.label} sleeps in a loop that has no way out")
    if thread.motion == "repeating" and "outside" not in loop.effects:
        return End(
            Kind.DOUBT, "sleeping", f"{thread.label} goes round an endless loop that has nothing to do, or is stuck"
        )
    if thread in job.entries and not (proc.group and len(proc.group.members) > 1):
        return End(Kind.IDLE, None, f"{thread.label} sleeps between the rounds of an endless loop")
    return _long_sleep(thread, loop)


def _sleeper(job: Job, thread: ThreadNode, loop: CircledLoop | None) -> End:
    if (servers := candidates.listeners(thread.proc)) and not thread.proc.group:
        return End(Kind.IDLE, None, f"{servers[0].label} waits for a request")
    if thread.motion == "ticking":
        return End(Kind.DOUBT, "sleeping", f"{thread.label} sleeps in a loop that may only be waiting: {thread.moved}")
    if thread.motion == "unread":
        return End(Kind.DOUBT, "sleeping", f"{thread.label} sleeps between rounds that may be work: {thread.moved}")
    if _polls(thread, loop):
        where = "in a loop" if loop else "inside one call"
        polls = End(Kind.WAITING, "sleeping", f"{thread.label} polls {where}, and nothing changes")
        return (candidates.died(thread) if loop else None) or polls
    return _endless(job, thread, loop) if loop and loop.is_endless else _long_sleep(thread, loop)


def bare_context(thread: ThreadNode) -> End | None:
    proc, holder = thread.proc, gpu_load.holder_of(thread.proc)
    if proc.gpu and holder and gpu_load.is_bare_context(proc.gpu, holder) and not proc.group:
        summary = gpu_load.only_a_context(proc.gpu, holder)
        return End(
            Kind.IDLE, "gpu_context", summary, inferred="the GPU is idle, and a context alone takes about that much"
        )
    return None


def tested_parties(job: Job, thread: ThreadNode, loop: CircledLoop) -> Need | None:
    """A loop on is_alive(), poll() or ready() waits for that party."""
    proc, kinds = thread.proc, {party.kind for party in loop.parties}
    numbers = {(party.kind, party.number) for party in loop.parties}
    found = [each for each in proc.python_threads if ("thread", each.record.ident) in numbers]
    found += [each.main for each in proc.descendants() if ("process", each.record.pid) in numbers and not each.dead]
    found += threads.runners_of(proc, {number for kind, number in numbers if kind == "future"})
    if found:
        edges = tuple(Edge(each, relation="polls") for each in found)
        return Need(candidates.unexplained(thread, "it polls them"), edges)
    if "pool" in kinds:
        return processes.pool(job, thread)
    return threads.pooled_future(thread) if "future" in kinds else None


def _parks(thread: ThreadNode, loop: CircledLoop | None) -> bool:
    """It waits for nothing, and only keeps the process alive."""
    return loop is not None and loop.is_endless and loop.only_waits


def sleep(job: Job, thread: ThreadNode) -> Need:
    proc, loop = thread.proc, progress.circled_loop(thread)
    if "launcher" in proc.roles and thread is proc.main:
        return processes.child(job, thread)
    polls = _polls(thread, loop)
    if polls and ((loop and loop.source.takes_lock_file) or files.contested_file(proc)):
        return files.file_lock(job, thread)
    if loop and (awaited := tested_parties(job, thread, loop)):
        if loop.only_waits or not thread.lively:
            return awaited
        # It may be the one that works, while the party is only its helper.
        return Need(_sleeper(job, thread, loop), candidates.without_stalls(awaited.edges))
    if worker := candidates.worker_below(thread, periodic=_parks(thread, loop)) if thread is proc.main else None:
        return Need(
            candidates.unexplained(thread, "others work"), (Edge(worker, relation="sleeps, while there works"),)
        )
    end = (bare_context(thread) if thread in job.entries and not polls else None) or _sleeper(job, thread, loop)
    others = [*candidates.other_threads(thread), *(each.main for each in candidates.live_children(proc))]
    edges = candidates.guesses(others if thread is proc.main else (), "possible", "may be what it polls for")
    # A sleep that ends by itself needs nobody, so another's stall does not explain it.
    return Need(end, candidates.without_stalls(edges) if end.kind == Kind.DOUBT else edges)
