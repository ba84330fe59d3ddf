"""The wakers of a wait inside one process: a lock, a queue, a thread's end, a sleep or a spin."""

import itertools

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate import activity, stillness
from hangdoctor.analysis.certificate.wakers import files, processes
from hangdoctor.analysis.certificate.wakers.base import Anyone, Entries, Wakers, anyone_in
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.parties import holders, native
from hangdoctor.knowledge.frames import waking_calls
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import LockWait


def reaching(thread: ThreadNode, address: int) -> Wakers:
    """Return the threads whose code can reach the awaited object, and the threads whose code was not searched."""
    proc = thread.proc
    able = (waker for waker in (*proc.searched_threads, *proc.typical_tasks) if address in waker.serves)
    return Wakers((*able, Anyone(proc, unsearched_only=True)))


def of_unknown_party(job: Job, thread: ThreadNode) -> Wakers:
    """Return every thread of a process and its descendants, or an objection if a native thread computes."""
    helpers = [native.working_thread(thread.proc), *native.busy_helpers(thread.proc)]
    if helper := next(filter(None, helpers), None):
        return Wakers(objection=stillness.at_work(helper))
    return Wakers(anyone_in([thread.proc]))


def of_native_wait(job: Job, thread: ThreadNode) -> Wakers:
    return of_unknown_party(job, thread)._replace(outside=fact("outside.native"))


def _of_shared_lock(job: Job, thread: ThreadNode, awaited: LockWait) -> Wakers:
    for proc, held in holders.sharers(thread.proc.host, awaited):
        if held.holder and not held.bare and (holder := proc.by_tid.get(held.holder)):
            return Wakers((holder,), is_named=True)
    sharers = (Anyone(proc) for proc, _ in holders.sharers(thread.proc.host, awaited))
    return Wakers((*sharers, *processes.relatives(thread.proc)))


def of_lock(job: Job, thread: ThreadNode) -> Wakers:
    awaited = thread.wait.sample.lock
    if awaited and awaited.kind == "semaphore":
        return _of_shared_lock(job, thread, awaited)
    if awaited and awaited.in_generator:
        # Whoever else has the generator can finish it.
        return Wakers((Anyone(thread.proc),))
    if holder := holders.recorded_holder(thread):
        stayed_at_fork = awaited and awaited.holder_depth is not None and awaited.holder_depth < holder.wait.inherited
        return Wakers(() if stayed_at_fork else (holder,), is_named=True)
    if awaited is None:
        # Only the lock itself would show whether it is shared with other processes.
        return Wakers(processes.relatives(thread.proc), outside=fact("outside.lock_unread"))
    if awaited.holder_gone:
        return Wakers(is_named=True)
    if awaited.kind == "lock" and thread.wait.stack and not is_library(thread.wait.stack[0].file or ""):
        return reaching(thread, awaited.address)
    return Wakers((Anyone(thread.proc),))


def of_gil(job: Job, thread: ThreadNode) -> Wakers:
    for sibling in thread.proc.threads:
        if sibling.mechanism != "gil" and sibling.wait.sample.has_gil:
            return Wakers((sibling,), is_named=True)
    return of_native_wait(job, thread)


def of_join(job: Job, thread: ThreadNode) -> Wakers:
    joined = holders.joined_threads(thread)
    if thread.proc.record.main_raised and "exiting" in thread.roles and any(map(activity.is_periodic, joined)):
        # The code that would have told that thread to stop has failed, so no iteration brings the exit nearer.
        return Wakers(outside=fact("outside.other_threads", who=thread.proc))
    if joined:
        return Wakers(tuple(joined), "maybe all", is_named=True)
    return of_native_wait(job, thread)


def of_queue(job: Job, thread: ThreadNode) -> Wakers:
    loop = progress.enclosing_loop(thread) if progress.pauses(thread) else None
    if loop and (loop.parties or "outside" in loop.tested):
        return of_poll(job, thread)
    if thread.has("proxy"):
        return Wakers(processes.relatives(thread.proc), outside=fact("outside.manager"))
    address, _ = holders.awaited_object(thread)
    called = list(itertools.takewhile(lambda frame: is_library(frame.file or ""), thread.wait.stack))
    # The other threads' code was searched for the object only if the calls that end such a wait are known.
    if address and called and waking_calls(called[-1].file or "", called[-1].name):
        return reaching(thread, address)
    return Wakers(anyone_in([thread.proc]))


def of_future(job: Job, thread: ThreadNode) -> Wakers:
    futures = {value.address for name in ("result", "exception") for value in thread.wait.values_in(name, "self")}
    if runners := holders.runners_of(thread.proc, futures - {None}):
        return Wakers(tuple(runners), is_named=True)
    if pool := processes.busy_workers(thread, "pool_worker"):
        return Wakers(pool, "maybe all")
    return of_unknown_party(job, thread)


def of_poll(job: Job, thread: ThreadNode) -> Wakers:
    """Return whom a sleep or a spin may wait for: the parties that its loop tests, or else anybody."""
    loop = progress.enclosing_loop(thread)
    if loop and loop.parties:
        if tested := holders.tested_parties(thread, loop):
            return Wakers(tuple(tested), is_named=True)
        return of_unknown_party(job, thread)
    if loop is None and thread is not thread.proc.main and progress.has_not_run(thread):
        return Wakers(outside=fact("outside.sleep"))
    return Wakers((*anyone_in([thread.proc]), Entries()), outside=fact("outside.poll"))


def of_sleep(job: Job, thread: ThreadNode) -> Wakers:
    if "launcher" in thread.proc.roles and thread is thread.proc.main:
        return processes.of_child(job, thread)
    loop = progress.enclosing_loop(thread)
    if (loop and loop.source.takes_lock_file) or holders.contested_file(thread.proc):
        return files.of_file_lock(job, thread)
    return of_poll(job, thread)


def of_spin(job: Job, thread: ThreadNode) -> Wakers:
    loop = progress.enclosing_loop(thread)
    waits_for_a_change = loop is not None and (loop.only_waits or loop.source.kind == "until")
    parties = of_poll(job, thread).parties if waits_for_a_change and thread.mechanism == "running" else ()
    return Wakers(parties, outside=fact("outside.spin"))
