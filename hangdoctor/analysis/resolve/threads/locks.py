"""The holder of a lock or of the GIL: as read from memory, or else as the source and the frames suggest."""

import re
from collections.abc import Iterable
from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, TaskNode, ThreadNode, few_of_each_kind
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family
from hangdoctor.analysis.parties.holders import recorded_holder, sharers
from hangdoctor.analysis.resolve import base
from hangdoctor.analysis.resolve.base import guesses, leads_on, resolves, stuck, unclear, unexplained
from hangdoctor.analysis.resolve.processes import children
from hangdoctor.analysis.resolve.threads import reentry, tasks
from hangdoctor.knowledge import paths
from hangdoctor.model import Culprit, LockWait

_LOCKING = ("__enter__", "acquire")
_IDLE_WAITS = ("idle", "sleep", "queue", "event_loop")
_MOST_HOLDERS = 32


def is_blocked_for_good(thread: ThreadNode) -> bool:
    """Return whether a thread was in the same wait, with no timeout, in the last two samples, and has not run."""
    last = thread.waits[-2:]
    if len(last) < 2 or last[0].sample.lock != last[1].sample.lock or last[0].stack != last[1].stack:
        return False
    # Without scheduler counts, each sample must itself show the wait: a lock that was read, and no timeout.
    before, now = last[0].sample, last[1].sample
    has_not_run = before.runs == now.runs if now.runs else bool(now.lock) and before.cpu_s == now.cpu_s
    # A wait for the GIL has a timeout, after which it only waits again.
    return thread.mechanism == "gil" or (thread.wait.timed is False and has_not_run)


def _identity(thread: ThreadNode, position: int, expression: str) -> int | str:
    """Return the address of the lock that an expression names, or else its text with the frame's locals filled in."""

    def fill_in(name: re.Match[str]) -> str:
        local = thread.wait.value(position, name[0])
        if local is None:
            return name[0]
        return str(local.address or name[0]) if local.number is None else str(local.number)

    lock = thread.wait.value(position, expression)
    return lock.address if lock and lock.address else re.sub(r"(?<![\w.])[A-Za-z_]\w*", fill_in, expression)


def _held_locks(thread: ThreadNode) -> set[int | str]:
    lines = enumerate(map(thread.proc.host.source, thread.wait.stack))
    return {_identity(thread, position, name) for position, line in lines if line for name in line.holds}


def _wanted_lock(thread: ThreadNode) -> tuple[str | None, set[int | str]]:
    """Return the name in the source of the lock that a thread waits for, and the identities that the lock may have."""
    name, identities = None, set[int | str]()
    for position, frame in enumerate(thread.wait.stack[:4]):
        if (line := thread.proc.host.source(frame)) and line.takes:
            name = line.takes[-1]
            identities |= {_identity(thread, position, taken) for taken in line.takes}
            # Behind a wrapper class, the holder's source names the wrapper.
            if frame.name not in _LOCKING:
                break
    return name, identities


def _holders_by_source(waiter: ThreadNode, threads: Iterable[ThreadNode], address: int | None) -> list[ThreadNode]:
    _, wanted = _wanted_lock(waiter)
    if address:
        wanted.add(address)
    return [thread for thread in threads if wanted & _held_locks(thread)] if wanted else []


def _can_release(peer: ThreadNode, waiter: ThreadNode) -> bool:
    if peer is waiter or peer.is_idle:
        return False
    awaited, theirs, serves = waiter.wait.sample.lock, peer.wait.sample.lock, peer.wait.sample.serves
    is_in_same_frame = peer.wait.stack[:1] == waiter.wait.stack[:1] != ()
    if peer.mechanism == "lock" and is_in_same_frame and theirs == awaited:
        return False
    if awaited is None:
        return True
    awaits_the_same = theirs is not None and theirs.address == awaited.address
    return (serves is None or awaited.address in serves) and not awaits_the_same


def _holder_gone(thread: ThreadNode, lock: str, inferred: Fact | None) -> End:
    return stuck(thread, "lock_abandoned", "end.holder_gone", fact("thing.abandoned", lock=lock), inferred)


def _abandoned(thread: ThreadNode, lock: str, seen: Fact | None = None, inferred: Fact | None = None) -> End:
    """Return the end of a wait for a lock of one process, whose holder has ended or was left behind by a fork."""
    end = _holder_gone(thread, lock, inferred)
    if thread.proc.record.forked or "child_start" in thread.proc.roles:
        end = replace(end, reason=fact("end.lock_held_at_fork", who=thread))
    return replace(end, ranking=Ranking.PERMANENT if seen and is_blocked_for_good(thread) else Ranking.STUCK, seen=seen)


def _held_by(
    thread: ThreadNode, lock: str, holder: ThreadNode, releasers: list[ThreadNode], inferred: Fact | None = None
) -> Need:
    """Return the wait for a holder, or for `releasers`: a bare acquire() may be meant for another party to undo."""
    why = inferred or (fact("inferred.bare_acquire") if releasers else None)
    # Only a running or sleeping thread could release the lock. A stuck thread is not shown to be the cause.
    able = [peer for peer in releasers if peer.may_be_working or (progress.pauses(peer) and peer.motion == "still")]
    held = Edge(holder, "firm", why, fact("relation.held_by", lock=lock))
    return leads_on((held, *guesses(able, "likely", "inferred.may_release")), any_of=bool(releasers))


def _shared_lock(job: Job, thread: ThreadNode, awaited: LockWait, lock: str) -> Need:
    """Return the need of a wait for a multiprocessing lock."""
    states = sharers(thread.proc.host, awaited)
    if not states:
        return children.channel(job, thread)
    if all(held.bare or not held.holder for _, held in states) and (unread := family.unread_processes(job)):
        return Need(unclear(fact("end.sharer_unread", who=thread, other=unread[0])))
    for proc, held in states:
        if held.holder and (holder := proc.by_tid.get(held.holder)):
            peers = (peer for sharer, _ in states for peer in sharer.python_threads if peer not in (holder, thread))
            releasers = [peer for peer in peers if held.bare and not peer.is_idle and peer.wait.sample.lock != awaited]
            return _held_by(thread, lock, holder, releasers)
    failed = [child for proc in (thread.proc.parent, thread.proc) if proc for child in family.failed_children(proc)]
    death = fact("word.pid_ended", pid=failed[-1].pid, status=failed[-1].status) if failed else None
    return Need(_holder_gone(thread, lock, fact("inferred.no_sharer_holds", count=len(states), death=death)))


def _asyncio_lock(waiter: TaskNode, lock: str) -> Need:
    proc, held_by = waiter.proc, fact("relation.held_by", lock=lock)
    if holders := proc.task_holders.get(waiter.awaits.subject or 0):
        return leads_on((Edge(task, relation=held_by) for task in few_of_each_kind(holders)), any_of=True)
    if takers := _holders_by_source(waiter, proc.typical_tasks, waiter.awaits.subject):
        edges = (Edge(task, "firm", fact("inferred.held_by_source", who=task, lock=lock), held_by) for task in takers)
        return leads_on(edges, any_of=True)
    wakers, unsearched = tasks.wakers_among(waiter, tasks.peers_of(waiter))
    # A task in a join or at a lock is no suspect: its source would show the lock, which it only handed to its tasks.
    suspects = (peer for peer in wakers + unsearched if peer.mechanism not in ("join", "lock"))
    end = _holder_gone(waiter, lock, fact("inferred.no_task_holds"))
    return Need(end, guesses(suspects, "likely", "inferred.may_hold"), any_of=True)


def _lock_went_unread(thread: ThreadNode) -> bool:
    """Return whether a thread's lock was not read in a process where locks can be, so that no holder was sought."""
    coverage = thread.proc.coverage
    return thread.wait.sample.lock is None and not (coverage.lacks_calls or coverage.lacks_holders)


def _may_be_held_by_another_name(thread: ThreadNode) -> bool:
    """Return whether an unread lock is behind a wrapper, which any `with` block of the process may be in."""
    is_wrapped = any(
        frame.name == "__enter__" for frame in thread.wait.stack[:1] if not paths.is_library(frame.file or "")
    )
    return is_wrapped and thread.wait.sample.lock is None and any(map(_held_locks, thread.proc.python_threads))


def _without_holder(thread: ThreadNode, lock: str) -> Need:
    awaited, proc = thread.wait.sample.lock, thread.proc
    threads = proc.python_threads if proc.coverage.threads else proc.threads
    peers = [peer for peer in threads if _can_release(peer, thread)]
    blocked = [peer for peer in peers if peer.has("mutex")]
    reaching = [peer for peer in peers if peer not in blocked and awaited and peer.wait.sample.serves]
    edges = guesses(blocked, "likely", "inferred.also_waits_for_lock")
    edges += guesses(reaching, "likely", "inferred.may_release")
    edges += guesses((peer for peer in peers if peer not in blocked + reaching), "possible", "inferred.may_hold")
    inherited = not peers and proc.roles & {"loader_worker", "child_start"} and not thread.has("shared")
    is_searched = proc.coverage.threads and thread.wait.stack and not _lock_went_unread(thread)
    if not (is_searched or inherited):
        return Need(unexplained(thread, "why.holder_unseen"), edges)
    end = _abandoned(thread, lock, inferred=fact("inferred.no_holder"))
    return Need(replace(end, ranking=Ranking.WAITING, guess=True) if awaited is None and peers else end, edges)


def _may_be_shared(job: Job, thread: ThreadNode) -> bool:
    """Return whether another process may have the thread's lock. Only the lock itself, if read, rules that out."""
    coverage = thread.proc.coverage
    if thread.wait.sample.lock or not (coverage.lacks_calls or coverage.lacks_holders):
        return False
    others = (proc for proc in job.members if proc is not thread.proc and "helper" not in proc.roles)
    return any(proc.record.python and not proc.dead for proc in others)


def _inferred_holder(job: Job, thread: ThreadNode, lock: str) -> Need:
    awaited, threads = thread.wait.sample.lock, thread.proc.python_threads
    holders = _holders_by_source(thread, threads, awaited.address if awaited else None)
    holder = next((peer for peer in holders if peer is not thread), thread)
    if holder is thread and _may_be_shared(job, thread):
        return base.party_unseen(thread, "why.holder_unseen")
    if holders:
        releasers = [peer for peer in threads if peer is not holder and _can_release(peer, thread)]
        return _held_by(thread, lock, holder, releasers, fact("inferred.held_by_source", who=holder, lock=lock))
    if why := reentry.suggested(thread):
        return _held_by(thread, lock, thread, [], why)
    need = _without_holder(thread, lock)
    return need._replace(end=unexplained(thread, "why.holder_unseen")) if _may_be_held_by_another_name(thread) else need


def _is_leaked(waiter: ThreadNode, owner: ThreadNode) -> bool:
    """Return whether an RLock's recorded owner only idles, outside the code that took the lock.

    glibc gives a new thread the identifier of one that has ended, so the new thread owns whatever that one left locked.
    """
    awaited, stack = waiter.wait.sample.lock, waiter.wait.stack
    if awaited is None or not awaited.holder_has_left or not stack:
        return False
    # The standard library's frames were not searched for a release, and only they take that library's locks.
    is_searched = paths.owner(stack[0].file or "") != "stdlib"
    return is_searched and owner.mechanism in _IDLE_WAITS and not owner.is_working


def of_semaphore(waiter: ThreadNode) -> Need | None:
    """Return the wait of `with semaphore` for the threads inside such a block. Any other use may be a signal."""
    frames = enumerate(waiter.wait.stack)
    position, frame = next((pair for pair in frames if paths.owner(pair[1].file or "") != "stdlib"), (0, None))
    line = waiter.proc.host.source(frame)
    if line is None or not line.takes:
        return None
    if not (line.text or "").lstrip().startswith("with "):
        return None
    name = line.takes[-1]
    # A closure's variable is read only in a thread's innermost frame, and elsewhere is known by its name.
    wanted = {name, _identity(waiter, position, name)}
    holders = [peer for peer in waiter.proc.python_threads if wanted & _held_locks(peer)]
    held_by = fact("relation.held_by", lock=name)
    edges = [Edge(peer, "firm", fact("inferred.held_by_source", who=peer, lock=name), held_by) for peer in holders]
    return leads_on(edges[:_MOST_HOLDERS], any_of=True) if edges else None


@resolves("lock")
def resolve_lock(job: Job, thread: ThreadNode) -> Need:
    awaited = thread.wait.sample.lock
    lock = _wanted_lock(thread)[0] or thread.wait.label
    if isinstance(thread, TaskNode):
        return _asyncio_lock(thread, lock)
    if awaited and awaited.kind == "semaphore":
        return _shared_lock(job, thread, awaited, lock)
    if holder := recorded_holder(thread):
        if awaited and awaited.holder_depth is not None and awaited.holder_depth < holder.wait.inherited:
            return Need(_abandoned(thread, lock, seen=fact("seen.parents_with")))
        if _is_leaked(thread, holder):
            return Need(_holder_gone(thread, lock, fact("inferred.owner_has_left", who=holder)))
        return _held_by(thread, lock, holder, [])
    if awaited and awaited.holder_gone:
        return Need(_abandoned(thread, lock, seen=fact("seen.owner_gone")))
    return _inferred_holder(job, thread, lock)


@resolves("gil")
def gil(job: Job, waiter: ThreadNode) -> Need:
    others = [thread for thread in waiter.proc.threads if thread is not waiter and thread.mechanism != "gil"]
    if owners := [thread for thread in others if thread.wait.sample.has_gil]:
        return base.waits_for("relation.gil", owners[0])
    suspects = [thread for thread in others if thread.mechanism == "lock" or thread.has("runs")]
    end = unexplained(waiter, "why.owner_unseen")
    if waiter.proc.coverage.threads:
        suspects = [thread for thread in suspects if thread.wait.stack]
    else:
        end = replace(end, cause="gil_held", blame=Culprit())
    return Need(end, guesses(suspects, "likely", "inferred.may_keep_gil"))


def keeps_the_gil(owner: ThreadNode) -> Need | None:
    """Return the need of a thread that keeps the GIL in one place, while other threads wait for the GIL in vain."""
    if not all(wait.sample.has_gil for wait in owner.waits) or len({wait.stack for wait in owner.waits}) > 1:
        return None
    # A thread that waits for the GIL wakes every 5 ms to ask for it, and is now and then caught running.
    # On a busy machine that is most of the time.
    others = (thread for thread in owner.proc.threads if thread is not owner)
    starved = [thread for thread in others if any(wait.mechanism == "gil" for wait in thread.waits)]
    moves = (thread.motion == "advancing" or len({wait.stack for wait in thread.waits[-3:]}) > 1 for thread in starved)
    if not starved or any(moves):
        return None
    # A long computation that keeps the GIL may yet end.
    ranking = Ranking.UNCLEAR if owner.motion == "busy" else Ranking.STUCK
    seen = fact("seen.gil", who=owner, count=len(starved))
    return Need(End(ranking, "gil_held", fact("end.gil_held", who=owner), seen=seen))
