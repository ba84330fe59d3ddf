"""Waits inside a native library or input pipeline, whose threads may be at work, calling back, or lost at a fork."""

from dataclasses import replace

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import native
from hangdoctor.analysis.resolve import base, candidates
from hangdoctor.analysis.resolve.base import guesses, leads_on, resolves, stuck, unclear, unexplained
from hangdoctor.knowledge.names import THREAD_START


def awaited_by(waiter: ThreadNode) -> tuple[Edge, ...]:
    """Return the edges to what may hold up an executor that does not compute: callbacks, and reads of storage."""
    readers = (thread for thread in native.native_threads(waiter.proc) if thread.mechanism == "storage")
    edges = guesses(native.callbacks(waiter), "firm", "inferred.runs_callback")
    return edges + guesses(readers, "possible", "inferred.reads_for_it")


def _libraries(thread: ThreadNode) -> set[str]:
    frames = thread.proc.host.stack(thread.wait.sample.native)
    return {frame.library for frame in frames if frame.library and not THREAD_START.search(f"[{frame.library}]")}


def _pools(proc: ProcessNode) -> set[tuple[str, str]]:
    """Return the library and thread name of each native pool. A thread that was given no name has its process's."""
    pools = set()
    for thread in native.native_threads(proc):
        name = "" if thread.record.os_name == proc.main.record.os_name else thread.record.os_name or ""
        pools |= {(library, name.rstrip("0123456789")) for library in _libraries(thread) if "python" not in library}
    return pools


def lost_at_fork(thread: ThreadNode) -> End | None:
    """Return the end of a wait in a library whose pool was started before the fork, and so runs only in the parent."""
    proc = thread.proc
    parent = proc.parent if proc.record.forked else None
    if parent is None or thread.motion != "still" or proc.group:
        return None
    lost = {library for library, _ in _pools(parent) - _pools(proc)} & _libraries(thread)
    if not lost:
        return None
    why = fact("inferred.pool_in_parent", library=min(lost))
    return stuck(thread, "lock_abandoned", "end.pool_left_at_fork", fact("thing.left_at_fork"), inferred=why)


@resolves("fork_unsafe")
def fork_unsafe(job: Job, thread: ThreadNode) -> Need:
    """Return the need of a wait in a library's pool or lock that a fork is known to break."""
    proc = thread.proc
    if helper := native.busy_native_thread(proc):
        return Need(unclear(fact("end.pool_beside_computing", who=thread, other=helper)))
    forked = proc.record.forked or proc.roles & {"loader_worker", "child_start"}
    if not forked and (proc.coverage.family or len(proc.threads) > 1):
        return Need(unexplained(thread, "why.no_thread_runs"))
    why = fact("inferred.forked" if forked else "inferred.follows_a_fork")
    return Need(stuck(thread, "lock_abandoned", "end.broken_by_fork", fact("thing.left_at_fork"), inferred=why))


def _possible_wakers(waiter: ThreadNode) -> list[ThreadNode]:
    others = [thread for thread in waiter.proc.threads if thread is not waiter and not thread.is_idle]
    if waiter.proc.coverage.threads:
        return [thread for thread in others if thread.wait.stack or thread.has("mutex")]
    return [thread for thread in others if thread.mechanism != "join"]


def _with_library(end: End, thread: ThreadNode) -> End:
    library = native.library_of_wait(thread)
    return replace(end, seen=fact("seen.native_library", library=library)) if library else end


def _futex_broken_by_fork(thread: ThreadNode, wakers: list[ThreadNode]) -> End | None:
    proc = thread.proc
    if lost := lost_at_fork(thread):
        return lost
    if proc.record.forked and len(proc.threads) == 1 and thread.wait.timed is False:
        end = stuck(thread, "lock_abandoned", "end.native_lock_at_fork", inferred=fact("inferred.no_other_thread"))
        return _with_library(end, thread)
    if "child_start" in proc.roles and not (proc.coverage.threads or wakers):
        reason = fact("end.broken_by_fork", who=thread)
        return End(Ranking.STUCK, "lock_abandoned", reason, inferred=fact("inferred.forked"), guess=True)
    return None


def _unread_wait(thread: ThreadNode) -> End:
    if thread.wait.sample.state == "D":
        return unclear(fact("end.uninterruptible", who=thread))
    if thread.wait.stack and not thread.proc.coverage.threads:
        return unclear(fact("end.no_known_wait", who=thread, place=thread.wait.stack[0]))
    return unclear(fact("end.unread_wait", who=thread))


@resolves("futex", "unseen")
def native_wait(job: Job, thread: ThreadNode) -> Need:
    """Return the need of a wait that no rule row knows, or that could not be read."""
    proc = thread.proc
    if helper := native.working_thread(proc):
        return Need(unclear(fact("end.native_beside_computing", who=thread, other=helper)))
    if worker := candidates.worker_below(thread):
        return base.waits_for("relation.waits_beside", worker)
    wakers = _possible_wakers(thread)
    delegates = [waker for waker in wakers if waker.has("communicates") or waker.mechanism == "driver"]
    if delegates and not proc.coverage.threads:
        return leads_on(guesses(delegates, "firm", "inferred.does_its_waiting"), any_of=True)
    edges = guesses(delegates, "likely", "inferred.does_its_waiting")
    edges += guesses((waker for waker in wakers if waker not in delegates), "possible", "inferred.may_be_awaited")
    if thread.mechanism == "unseen":
        edges += guesses(candidates.main_threads_of_children(proc), "possible", "inferred.may_be_awaited")
        return Need(_unread_wait(thread), edges)
    if broken := _futex_broken_by_fork(thread, wakers):
        return Need(broken)
    return Need(_with_library(unexplained(thread, "why.nobody_named"), thread), edges)


@resolves("pipeline")
def pipeline(job: Job, thread: ThreadNode) -> Need:
    """Return the wait for whichever thread holds an element. An input pipeline's links only pass elements on."""
    proc, children = thread.proc, candidates.main_threads_of_children(thread.proc)
    threads = [link for link in (*proc.python_threads, *children) if link is not thread]
    edges = guesses(filter(native.holds_an_element, threads), "firm", "inferred.owes_element")
    edges += awaited_by(thread)
    if helper := native.working_thread(proc) or native.busy_stage(threads):
        computes = unclear(fact("end.gpu_beside_computing", who=thread, other=helper))
        return Need(computes, base.edges_to_working_threads(edges))
    starting = (child for child in children if "stage" not in child.roles)
    edges += guesses(starting, "possible", "inferred.may_be_starting")
    end = unexplained(thread, "why.no_stage_works")
    if not thread.has("polls"):
        return Need(lost_at_fork(thread) or end, edges)
    # Links that poll wake whether or not they are given anything, so a trickle cannot be told from nothing.
    return Need(base.child_died(thread) or replace(end, ranking=Ranking.UNCLEAR), edges)
