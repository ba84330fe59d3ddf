"""Locks and the GIL: the holder as read from memory, or failing that as the source and the frames suggest."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family, native
from hangdoctor.analysis.parties.holders import recorded_holder, sharers
from hangdoctor.analysis.resolve import candidates
from hangdoctor.analysis.resolve.candidates import guesses, unexplained
from hangdoctor.analysis.resolve.processes import children
from hangdoctor.analysis.resolve.registry import resolves
from hangdoctor.model import Culprit, LockWait

_TAKES_A_LOCK = {"put", "get", "handle", "emit", "flush", "callHandlers"}


def is_fixed(thread: ThreadNode) -> bool:
    """It was in the same wait, with no timeout, in the last two samples, and has not run since."""
    last = thread.waits[-2:]
    if len(last) < 2 or last[0].sample.lock != last[1].sample.lock or last[0].stack != last[1].stack:
        return False
    # Without scheduler counts, each sample must itself show the wait: a lock that was read, and no timeout.
    before, now = (each.sample for each in last)
    is_same = before.runs == now.runs if now.runs else bool(now.lock) and before.cpu_s == now.cpu_s
    # A wait for the GIL has a timeout, after which it only waits again.
    return thread.mechanism == "gil" or (thread.wait.timed is False and is_same)


def _keys(thread: ThreadNode, position: int, names: tuple[str, ...]) -> set[object]:
    """What each expression stands for: an address where one was read, else its text with the locals filled in."""

    def filled(found: re.Match[str]) -> str:
        value = thread.wait.value(position, found[0])
        return str(
            found[0] if value is None else value.number if value.number is not None else value.address or found[0]
        )

    keys: set[object] = set()
    for name in names:
        value = thread.wait.value(position, name)
        keys.add(value.address if value and value.address else re.sub(r"(?<![\w.])[A-Za-z_]\w*", filled, name))
    return keys


def _held(thread: ThreadNode) -> set[object]:
    sources = ((at, thread.proc.host.source(frame)) for at, frame in enumerate(thread.wait.stack))
    return {key for at, source in sources if source and source.holds for key in _keys(thread, at, source.holds)}


def _wanted(thread: ThreadNode) -> tuple[str | None, set[object]]:
    for position, frame in enumerate(thread.wait.stack[:4]):
        if (source := thread.proc.host.source(frame)) and source.takes:
            return source.takes[-1], _keys(thread, position, source.takes)
    return None, set()


def name_of(thread: ThreadNode) -> str:
    """Of the lock that it waits for."""
    return _wanted(thread)[0] or thread.wait.label


def holders_by_source(thread: ThreadNode, others: Iterable[ThreadNode], address: int | None) -> list[ThreadNode]:
    keys = _wanted(thread)[1] | ({address} if address else set())
    return [each for each in others if keys & _held(each)] if keys else []


def _reenters(thread: ThreadNode) -> bool:
    """The same lock-taking call twice in one stack, on the same object if that shows: a signal handler or __del__."""
    wait = thread.wait
    calls = Counter(
        (frame.file, frame.function, value.address if (value := wait.value(at, "self")) else None)
        for at, frame in enumerate(wait.stack)
        if frame.name in _TAKES_A_LOCK and (frame.file or "").endswith("queue.py")
    )
    return any(count > 1 for count in calls.values()) or (
        len(wait.stack) > 1
        and not thread.proc.coverage.threads
        and any(
            (frame.file, frame.function) == (wait.stack[0].file, wait.stack[0].function) for frame in wait.stack[1:]
        )
    )


def _abandoned(thread: ThreadNode, lock: str, seen: Fact | None = None, inferred: Fact | None = None) -> End:
    forked = thread.proc.record.forked or "child_start" in thread.proc.roles
    reason = fact("end.lock_held_at_fork" if forked else "end.holder_gone", who=thread)
    ranking = Ranking.PERMANENT if seen and is_fixed(thread) else Ranking.STUCK
    return End(ranking, "lock_abandoned", reason, fact("thing.abandoned", lock=lock), seen=seen, inferred=inferred)


def _held_by(
    thread: ThreadNode, lock: str, holder: ThreadNode, releasers: list[ThreadNode], inferred: Fact | None = None
) -> Need:
    """A lock that was taken with a bare acquire() may be meant for another party to release."""
    why = inferred or (fact("inferred.bare_acquire") if releasers else None)
    # One that is stuck itself is no way out, but neither is it shown to be the cause.
    able = [each for each in releasers if each.may_be_working or (progress.pauses(each) and each.motion == "still")]
    held = Edge(holder, "firm", why, fact("relation.held_by", lock=lock))
    return Need(unexplained(thread), (held, *guesses(able, "likely", "inferred.may_release")), any_of=bool(releasers))


def _shared_lock(job: Job, thread: ThreadNode, awaited: LockWait, lock: str) -> Need:
    states = sharers(thread.proc.host, awaited)
    if not states:
        return children.channel(job, thread)
    unread = family.unread_processes(job) if all(held.bare or not held.holder for _, held in states) else []
    if unread:
        return Need(End(Ranking.UNCLEAR, "unknown", fact("end.sharer_unread", who=thread, other=unread[0])))
    for proc, held in states:
        if holder := next((each for each in proc.threads if held.holder and each.record.tid == held.holder), None):
            threads = (each for other, _ in states for each in other.python_threads if each not in (holder, thread))
            releasers = [
                each for each in threads if held.bare and not each.is_idle and each.wait.sample.lock != awaited
            ]
            return _held_by(thread, lock, holder, releasers)
    failed = [each for proc in (thread.proc.parent, thread.proc) if proc for each in family.failed_children(proc)]
    death = fact("word.pid_ended", pid=failed[-1].pid, status=failed[-1].status) if failed else None
    why = fact("inferred.no_sharer_holds", count=len(states), death=death)
    reason, thing = fact("end.holder_gone", who=thread), fact("thing.abandoned", lock=lock)
    return Need(End(Ranking.STUCK, "lock_abandoned", reason, thing, inferred=why))


def _is_alone(job: Job, thread: ThreadNode) -> bool:
    others = (proc for proc in job.members if proc is not thread.proc and "helper" not in proc.roles)
    return not any(proc.record.python and not proc.dead for proc in others)


@resolves("lock")
def resolve_lock(job: Job, thread: ThreadNode) -> Need:
    awaited, proc = thread.wait.sample.lock, thread.proc
    lock = name_of(thread)
    if awaited and awaited.kind == "semaphore":
        return _shared_lock(job, thread, awaited, lock)
    if holder := recorded_holder(thread):
        if awaited and awaited.holder_depth is not None and awaited.holder_depth < holder.wait.inherited:
            return Need(_abandoned(thread, lock, seen=fact("seen.parents_with")))
        return _held_by(thread, lock, holder, [])
    if awaited and awaited.holder_gone:
        return Need(_abandoned(thread, lock, seen=fact("seen.owner_gone")))
    holders = holders_by_source(thread, proc.python_threads, awaited.address if awaited else None)
    is_unread = awaited is None and (proc.coverage.lacks_calls or proc.coverage.lacks_holders)
    if is_unread and set(holders) <= {thread} and not _is_alone(job, thread):
        # It may be shared with another process, which only the lock itself would show.
        return Need(End(Ranking.UNCLEAR, "unknown", unexplained(thread, "why.holder_unseen").reason))
    if holders:
        holder = next((each for each in holders if each is not thread), thread)
        releasers = [each for each in proc.python_threads if each is not holder and _can_release(each, thread)]
        return _held_by(thread, lock, holder, releasers, fact("inferred.held_by_source", who=holder, lock=lock))
    if _reenters(thread):
        return _held_by(thread, lock, thread, [], fact("inferred.reenters"))
    return _without_holder(thread, lock)


def _can_release(other: ThreadNode, thread: ThreadNode) -> bool:
    awaited, theirs, serves = thread.wait.sample.lock, other.wait.sample.lock, other.wait.sample.serves
    if (
        other is thread
        or other.is_idle
        or (other.mechanism == "lock" and other.wait.stack[:1] == thread.wait.stack[:1] != () and theirs == awaited)
    ):
        return False
    return not awaited or (
        (serves is None or awaited.address in serves) and not (theirs and theirs.address == awaited.address)
    )


def _without_holder(thread: ThreadNode, lock: str) -> Need:
    awaited, proc = thread.wait.sample.lock, thread.proc
    seen = proc.python_threads if proc.coverage.threads else proc.threads
    others = [each for each in seen if _can_release(each, thread)]
    blocked = [each for each in others if each.has("mutex")]
    reaching = [each for each in others if each not in blocked and awaited and each.wait.sample.serves]
    edges = (
        *guesses(blocked, "likely", "inferred.also_waits_for_lock"),
        *guesses(reaching, "likely", "inferred.may_release"),
        *guesses((each for each in others if each not in blocked + reaching), "possible", "inferred.may_hold"),
    )
    inherited = not others and proc.roles & {"loader_worker", "child_start"} and not thread.has("shared")
    if not ((proc.coverage.threads and thread.wait.stack) or inherited):
        return Need(unexplained(thread, "why.holder_unseen"), edges)
    end = _abandoned(thread, lock, inferred=fact("inferred.no_holder"))
    return Need(replace(end, ranking=Ranking.WAITING, guess=True) if awaited is None and others else end, edges)


@resolves("gil")
def gil(job: Job, thread: ThreadNode) -> Need:
    others = [each for each in thread.proc.threads if each is not thread and each.mechanism != "gil"]
    if owners := [each for each in others if each.wait.sample.has_gil]:
        return candidates.waits_for(thread, owners[0], fact("relation.gil"))
    suspects = [
        each
        for each in others
        if (each.mechanism == "lock" or each.has("runs")) and (each.wait.stack or not each.proc.coverage.threads)
    ]
    end = unexplained(thread, "why.owner_unseen")
    if not thread.proc.coverage.threads:
        end = replace(end, cause="gil_held", blame=Culprit())
    return Need(end, guesses(suspects, "likely", "inferred.may_keep_gil"))


def keeps_the_gil(thread: ThreadNode) -> Need | None:
    if not all(wait.sample.has_gil for wait in thread.waits) or len({wait.stack for wait in thread.waits}) > 1:
        return None
    # A thread that waits for the GIL wakes every 5 ms to ask for it, and is now and then caught running.
    # On a busy machine that is most of the time.
    others = (each for each in thread.proc.threads if each is not thread)
    starved = [each for each in others if any(wait.mechanism == "gil" for wait in each.waits)]
    if not starved or any(
        each.motion == "advancing" or len({wait.stack for wait in each.waits[-3:]}) > 1 for each in starved
    ):
        return None
    # A long computation that keeps the GIL may yet end.
    ranking = Ranking.UNCLEAR if thread.motion == "busy" else Ranking.STUCK
    seen = fact("seen.gil", who=thread, count=len(starved))
    return Need(End(ranking, "gil_held", fact("end.gil_held", who=thread), seen=seen))


@resolves("fork_unsafe")
def fork_unsafe(job: Job, thread: ThreadNode) -> Need:
    """A library's pool or lock, which is known to be left broken by a fork."""
    proc = thread.proc
    if helper := native.busy_native_thread(proc):
        return Need(End(Ranking.UNCLEAR, "unknown", fact("end.pool_beside_computing", who=thread, other=helper)))
    forked = proc.record.forked or proc.roles & {"loader_worker", "child_start"}
    if not forked and (proc.coverage.family or len(proc.threads) > 1):
        return Need(unexplained(thread, "why.no_thread_runs"))
    why = fact("inferred.forked" if forked else "inferred.follows_a_fork")
    reason = fact("end.broken_by_fork", who=thread)
    return Need(End(Ranking.STUCK, "lock_abandoned", reason, fact("thing.left_at_fork"), inferred=why))
