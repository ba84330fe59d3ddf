"""What a thread waits on, and the thread or process that has it."""

from collections.abc import Collection

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import Host, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends
from hangdoctor.analysis.parties import family
from hangdoctor.knowledge.frames import waking_calls
from hangdoctor.knowledge.paths import is_library, owner
from hangdoctor.model import Frame, HeldSemaphore, LockWait, OpenFile, Stack


def _refers_to(thread: ThreadNode, function: str, name: str, addresses: Collection[int | None]) -> bool:
    """Return whether a variable of one of the thread's functions is an object at one of these addresses."""
    return any(value.address in addresses for value in thread.wait.values_in(function, name))


def _is_no_daemon(thread: ThreadNode) -> bool:
    return any(value.number == 0 for value in thread.wait.values_in("_bootstrap", "self._daemonic"))


def joined_threads(waiter: ThreadNode) -> list[ThreadNode]:
    awaited, threads = waiter.wait.sample.lock, [thread for thread in waiter.proc.threads if thread.present]
    if awaited and awaited.kind == "join":
        return [thread for thread in threads if thread.record.tid == awaited.holder]
    call = "start" if waiter.has("starts") else "join"
    if handles := {value.address for value in waiter.wait.values_in(call, "self")} - {None}:
        return [thread for thread in threads if _refers_to(thread, "_bootstrap", "self", handles)]
    return list(filter(_is_no_daemon, threads)) if "exiting" in waiter.roles else []


def _own_position(stack: Stack) -> int | None:
    """Return the position of the innermost frame of the job's own code."""
    return next((position for position, frame in enumerate(stack) if not is_library(frame.file or "")), None)


def awaited_object(thread: ThreadNode) -> tuple[int | None, str | None]:
    """Return the address of the queue, event or future that the job's own code called, and the method's name."""
    own = _own_position(thread.wait.stack)
    if own and (value := thread.wait.value(own - 1, "self")):
        return value.address, thread.wait.stack[own - 1].function
    return None, None


def runners_of(proc: ProcessNode, futures: Collection[int | None]) -> list[ThreadNode]:
    """Return the tasks, or else the executor's threads, that would complete the futures at these addresses."""
    if not futures:
        return []
    tasks = [node for node in proc.typical_tasks if node.task.reports_to and node.task.reports_to in futures]
    return [*tasks] or [thread for thread in proc.python_threads if _refers_to(thread, "run", "self.future", futures)]


def coroutine_runner(waiter: ThreadNode) -> ThreadNode | None:
    """Return the task that a thread has handed its work to, or else the event loop's thread, if that is occupied."""
    handover, proc = waiter.wait.sample.handover, waiter.proc
    loop = proc.by_tid.get(handover.thread) if handover and handover.thread else None
    if handover is None or loop is None:
        return None
    is_occupied = loop.mechanism not in ("event_loop", "idle")
    if waiter.mechanism == "future":
        if task := proc.task_at.get(handover.task or 0):
            return task
        return loop if is_occupied else None
    # A scheduler's client is better followed to the workers, unless no message of theirs can get through.
    return loop if waiter.mechanism == "cluster" and is_occupied and progress.has_not_run(loop) else None


def recorded_holder(waiter: ThreadNode) -> ThreadNode | None:
    awaited, proc = waiter.wait.sample.lock, waiter.proc
    if awaited and awaited.holder:
        return proc.by_tid.get(awaited.holder)
    if awaited and awaited.holder_task:
        return proc.task_at.get(awaited.holder_task)
    owners = {value.number for value in waiter.wait.values_in("acquire", "self.owner") if value.number}
    return next((thread for thread in proc.threads if thread.record.ident in owners), None) if owners else None


def contested_file(proc: ProcessNode) -> OpenFile | None:
    """Return a file that this process has open and another has locked."""
    unlocked = (file for file in proc.record.files if file.kind == "file" and not file.locked)
    for file in unlocked:
        if any(end.locked and holder is not proc for holder, end in proc.host.open_files[file.path]):
            return file
    return None


def awaited_file(thread: ThreadNode) -> OpenFile | None:
    call, samples = thread.wait.sample.call, thread.proc.record.samples
    if call and call.files and call.name in ("flock", "fcntl"):
        return call.files[0]
    files = (sample.awaited_file for sample in reversed(samples) if sample.awaited_file)
    return next(files, None) or contested_file(thread.proc)


def _is_same_file(file: OpenFile, end: OpenFile) -> bool:
    has_its_inode = bool(file.inode) and end.inode == file.inode and end.kind == "file"
    return end.path == file.path or has_its_inode


def file_holders(proc: ProcessNode, file: OpenFile) -> list[ProcessNode]:
    ends = [(opener, end) for opener in proc.host.procs for end in opener.record.files if _is_same_file(file, end)]
    if lockers := [opener for opener, end in ends if end.locked]:
        return lockers
    # A lock that is only the file's existence is held by whoever has the file open and is not waiting too.
    return [opener for opener, _ in ends if all(thread.mechanism != "file_lock" for thread in opener.threads)]


def _only_waits(frame: Frame) -> bool:
    """Return whether a frame is asyncio's, or is one of those through which anyio's locks, events and streams wait."""
    file = frame.file or ""
    if "anyio/" in file and not file.endswith("anyio/streams/memory.py"):
        return frame.name in ("__aenter__", "__anext__") or bool(waking_calls(file, frame.name))
    return "asyncio/" in file or "anyio/" in file


def is_called_by_the_job(task: TaskNode) -> bool:
    """Return whether the job's own code awaits asyncio directly. Only then is it that code which would end the wait."""
    own = _own_position(task.wait.stack)
    return own is not None and all(map(_only_waits, task.wait.stack[:own]))


def is_searched_for(task: TaskNode) -> bool:
    """Return whether the other tasks' code was searched for what this task awaits."""
    return task.wait.sample.frame_states is not None and is_called_by_the_job(task)


def sharers(host: Host, awaited: LockWait) -> list[tuple[ProcessNode, HeldSemaphore]]:
    """Return each living process that can use a multiprocessing lock, with whether it holds it."""
    living = (proc for proc in host.procs if proc.record.samples and not proc.dead)
    held = ((proc, state) for proc in living for state in proc.record.samples[-1].semaphores)
    return [(proc, state) for proc, state in held if state.inode == awaited.address]


def awaited_children(thread: ThreadNode) -> list[ProcessNode]:
    """Return the children that the thread's wait names, by their PID or by their pipes."""
    proc, call = thread.proc, thread.wait.sample.call
    pids: set[object] = {call.child if call else None}
    for function in ("wait", "_wait", "communicate"):
        pids.update(value.number for value in thread.wait.values_in(function, "self.pid"))
    named = [child for child in family.live_children(proc) if child.record.pid in pids]
    return named or list(dict.fromkeys(peer for file in thread.wait.files for peer in far_ends(proc, file)))


def tested_parties(thread: ThreadNode, loop: progress.EnclosingLoop) -> list[ThreadNode]:
    """Return the threads and processes whose end the thread's loop asks for, as with is_alive(), poll() or done()."""
    proc, numbers = thread.proc, {(party.kind, party.number) for party in loop.parties}
    parties = [sibling for sibling in proc.python_threads if ("thread", sibling.record.ident) in numbers]
    living = (child for child in proc.descendants() if not child.dead)
    parties += [child.main for child in living if ("process", child.record.pid) in numbers]
    return parties + runners_of(proc, {number for kind, number in numbers if kind == "future"})


def busy_result_handler(proc: ProcessNode) -> ThreadNode | None:
    """Return a pool's own thread through which every result passes, if it is busy with a callback."""
    for thread in proc.python_threads:
        if not thread.is_idle and any(frame.name == "_handle_results" for frame in thread.wait.stack):
            return thread
    return None


def selects_by_itself(thread: ThreadNode) -> bool:
    """Return whether the job's own code has called select or poll, so that no event loop hides what it waits for."""
    callers = [frame for frame in thread.wait.stack if not (frame.file or "").endswith("/selectors.py")]
    return bool(thread.wait.files and callers) and owner(callers[0].file or "") == "user"
