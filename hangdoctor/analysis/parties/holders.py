"""What a thread waits on, and the thread or process that has it."""

from collections.abc import Collection

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import Host, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends
from hangdoctor.analysis.parties import family
from hangdoctor.knowledge.paths import is_library, owner
from hangdoctor.model import HeldSemaphore, LockWait, OpenFile


def joined_threads(thread: ThreadNode) -> list[ThreadNode]:
    awaited, others = thread.wait.sample.lock, [each for each in thread.proc.threads if each.present]
    if awaited and awaited.kind == "join":
        return [each for each in others if each.record.tid == awaited.holder]
    if handles := {value.address for value in thread.wait.values_in("join", "self")} - {None}:
        return [each for each in others if any(v.address in handles for v in each.wait.values_in("_bootstrap", "self"))]
    if "exiting" in thread.roles:
        return [
            each for each in others if any(v.number == 0 for v in each.wait.values_in("_bootstrap", "self._daemonic"))
        ]
    return []


def awaited_object(thread: ThreadNode) -> tuple[int | None, str | None]:
    """The queue, event or future that the job's own code called, and the call."""
    stack = thread.wait.stack
    own = next((at for at, frame in enumerate(stack) if not is_library(frame.file or "")), 0)
    value = thread.wait.value(own - 1, "self") if own else None
    return (value.address, stack[own - 1].function) if value else (None, None)


def runners_of(proc: ProcessNode, futures: Collection[int | None]) -> list[ThreadNode]:
    tasks = [each for each in proc.typical_tasks if each.task.reports_to and each.task.reports_to in futures]
    return [*tasks] or [
        each
        for each in (proc.python_threads if futures else ())
        if any(value.address in futures for value in each.wait.values_in("run", "self.future"))
    ]


def recorded_holder(thread: ThreadNode) -> ThreadNode | None:
    awaited, threads = thread.wait.sample.lock, thread.proc.threads
    if awaited and awaited.holder:
        return thread.proc.by_tid.get(awaited.holder)
    owners = {value.number for value in thread.wait.values_in("acquire", "self.owner") if value.number}
    return next((each for each in threads if each.record.ident in owners), None) if owners else None


def contested_file(proc: ProcessNode) -> OpenFile | None:
    """A file that this process has open and another has locked."""
    unlocked = (file for file in proc.record.files if file.kind == "file" and not file.locked)
    return next(
        (f for f in unlocked if any(end.locked and each is not proc for each, end in proc.host.open_files[f.path])),
        None,
    )


def awaited_file(thread: ThreadNode) -> OpenFile | None:
    call, samples = thread.wait.sample.call, thread.proc.record.samples
    if call and call.files and call.name in ("flock", "fcntl"):
        return call.files[0]
    return next((each.awaited_file for each in reversed(samples) if each.awaited_file), contested_file(thread.proc))


def file_holders(proc: ProcessNode, file: OpenFile) -> list[ProcessNode]:
    ends = [
        (each, end)
        for each in proc.host.procs
        for end in each.record.files
        if end.path == file.path or (file.inode and end.inode == file.inode and end.kind == "file")
    ]
    # A lock that is only the file's existence is held by whoever has it open and is not waiting too.
    return [each for each, end in ends if end.locked] or [
        each for each, _ in ends if all(thread.mechanism != "file_lock" for thread in each.threads)
    ]


def is_called_by_the_job(task: TaskNode) -> bool:
    """Return whether the job's own code awaits asyncio directly. Only then is it that code which would end the wait."""
    inside = next((at for at, frame in enumerate(task.wait.stack) if not is_library(frame.file or "")), None)
    return inside is not None and all("asyncio/" in (frame.file or "") for frame in task.wait.stack[:inside])


def is_searched_for(task: TaskNode) -> bool:
    """Return whether the other tasks' code was searched for what this task awaits."""
    return task.wait.sample.frame_states is not None and is_called_by_the_job(task)


def sharers(host: Host, awaited: LockWait) -> list[tuple[ProcessNode, HeldSemaphore]]:
    """Return each living process that can use a multiprocessing lock, with whether it holds it."""
    living = (proc for proc in host.procs if proc.record.samples and not proc.dead)
    held = ((proc, state) for proc in living for state in proc.record.samples[-1].semaphores)
    return [(proc, state) for proc, state in held if state.inode == awaited.address]


def awaited_children(thread: ThreadNode) -> list[ProcessNode]:
    """Return the children that its wait names, by their PID or by their pipes."""
    proc, call = thread.proc, thread.wait.sample.call
    pids: set[object] = {call.child if call else None}
    for function in ("wait", "_wait", "communicate"):
        pids.update(value.number for value in thread.wait.values_in(function, "self.pid"))
    named = [child for child in family.live_children(proc) if child.record.pid in pids]
    return named or list(dict.fromkeys(peer for file in thread.wait.files for peer in far_ends(proc, file)))


def tested_parties(thread: ThreadNode, loop: progress.EnclosingLoop) -> list[ThreadNode]:
    """Return the threads and processes whose end its loop asks for, as with is_alive(), poll() or done()."""
    proc, numbers = thread.proc, {(party.kind, party.number) for party in loop.parties}
    found = [other for other in proc.python_threads if ("thread", other.record.ident) in numbers]
    found += [child.main for child in proc.descendants() if ("process", child.record.pid) in numbers and not child.dead]
    return found + runners_of(proc, {number for kind, number in numbers if kind == "future"})


def in_a_callback(proc: ProcessNode) -> ThreadNode | None:
    """Return a pool's own thread through which every result passes, if it is busy with a callback."""
    busy = (thread for thread in proc.python_threads if not thread.is_idle)
    for thread in busy:
        if any(frame.name == "_handle_results" for frame in thread.wait.stack):
            return thread
    return None


def selects_by_itself(thread: ThreadNode) -> bool:
    """Return whether the job's own code has called select or poll, so that no event loop hides what it waits for."""
    callers = [frame for frame in thread.wait.stack if not (frame.file or "").endswith("/selectors.py")]
    return bool(thread.wait.files and callers) and owner(callers[0].file or "") == "user"
