"""The members that cannot go on by themselves: they are stopped, dead, or blocked in a lock, a file or a socket.

Pools are full of threads that rightly wait, so a wait for work, for a queue or for a pipe is never one of these.
"""

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import Job, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import is_accepted, is_listener, socket_peer
from hangdoctor.analysis.job.directions import is_outgoing
from hangdoctor.analysis.parties import standby
from hangdoctor.analysis.progress.loops import is_called_by_the_user, is_in_user_code
from hangdoctor.model import OpenFile, Socket
from hangdoctor.phrases import signal_number

# A program ends its own children with these signals, and may never collect them.
_ASKED_TO_END = tuple(map(signal_number, ("SIGTERM", "SIGINT", "SIGHUP", "SIGPIPE")))
_CARRIES_WORK = frozenset({"event_loop", "executor", "request", "pool_worker", "task"})
_WATCHES_FILES = ("event_loop", "idle")


def _leads_out_of_the_job(job: Job, proc: ProcessNode, file: OpenFile) -> bool:
    peer = socket_peer(job, proc, file)
    return peer is None or not peer.record.in_job


def _was_silent_throughout(proc: ProcessNode, socket: Socket) -> bool:
    return (socket.silent_s or 0) >= (proc.watched_s or 0)


def _is_silent(job: Job, proc: ProcessNode, file: OpenFile) -> bool:
    """Return whether nothing has crossed a connection to the outside since the watching began."""
    if file.socket is None or not is_outgoing(proc, file):
        return False
    return _was_silent_throughout(proc, file.socket) and _leads_out_of_the_job(job, proc, file)


def _has_asked(file: OpenFile) -> bool:
    link = file.socket
    return link is not None and bool(link.sent) and not link.unanswered


def _was_never_accepted(file: OpenFile) -> bool:
    """Return whether a server on this host has left the connection in its backlog, as it would not a long poll."""
    return file.socket is not None and file.socket.peer_inode == 0


def unanswered_request(job: Job, loop: ThreadNode) -> OpenFile | None:
    """Return a connection on which an event loop has asked the outside for something, and has had no reply.

    Where a task waits on the connection, the task says more.
    """
    if loop.mechanism not in _WATCHES_FILES or not loop.wait.stack:
        return None
    asked = [file for file in loop.last_read_wait.files if _has_asked(file) and _is_silent(job, loop.proc, file)]
    if loop.mechanism == "idle":
        asked = list(filter(_was_never_accepted, asked))
    of_tasks = {file.inode for task in loop.proc.task_at.values() for file in task.wait.files} if asked else set()
    return next((file for file in asked if file.inode not in of_tasks), None)


def _stays_on_a_socket(job: Job, thread: ThreadNode) -> bool:
    if thread.has("subscribes") or not thread.wait.files:
        return False
    file, proc = thread.wait.files[0], thread.proc
    if progress.has_not_run(thread) and is_outgoing(proc, file):
        return _leads_out_of_the_job(job, proc, file)
    return _has_asked(file) and _is_silent(job, proc, file)


def _was_killed(proc: ProcessNode) -> bool:
    status = proc.record.exit.status if proc.record.exit and proc.parent else 0
    return status < 0 and -status not in _ASKED_TO_END and not proc.record.vanished


def _is_blocked(job: Job, thread: ThreadNode) -> bool:
    """Return whether a thread was stopped, dead, or in one wait for a lock, a file or a reply all the time."""
    match thread.mechanism:
        case "stopped":
            return thread is thread.proc.main
        case "dead":
            return thread is thread.proc.main and _was_killed(thread.proc)
        case "lock":
            return progress.has_not_run(thread) and thread.wait.timed is False
        case "file_lock":
            return thread.motion in ("still", "repeating")
        case "storage":
            return progress.has_not_run(thread)
        case "socket":
            return _stays_on_a_socket(job, thread)
    return unanswered_request(job, thread) is not None


def _may_exist_to_wait(thread: ThreadNode) -> bool:
    """Return whether a thread's code may be there only to make this wait: it is a library's, or loops around it."""
    wait = thread.wait
    if not progress.runs_user_code(thread) or thread.proc.host.source(wait.place) is None:
        return True
    if (loop := progress.enclosing_loop(thread)) is None:
        return False
    if loop.source.kind == "for" and loop.source.first not in loop.lines:
        return False
    # A library's loop that has called back into the user's code is not waiting for its own input.
    is_a_callback = is_called_by_the_user(wait) and not is_in_user_code(wait.frame_at(loop.depth))
    return not is_a_callback


def may_only_listen(thread: ThreadNode) -> bool:
    """Return whether a thread's wait may be a long poll or a control pipe, in code that may be there to make it."""
    return standby.can_be_a_signal(thread) and _may_exist_to_wait(thread)


def _may_wait_by_design(thread: ThreadNode) -> bool:
    if thread is thread.proc.main or thread.roles & _CARRIES_WORK:
        return False
    return may_only_listen(thread)


def _stalled_tasks(job: Job, proc: ProcessNode) -> list[ThreadNode]:
    """Return the tasks that stay on a socket, less those that may only read a connection for whatever comes."""
    on_sockets = (task for task in proc.typical_tasks if task.mechanism == "socket" and task.lasts)
    stalled = [task for task in on_sockets if _stays_on_a_socket(job, task)]
    awaited = {address for task in proc.task_at.values() for address in task.awaits.tasks} if stalled else set()

    def owes_a_result(task: TaskNode) -> bool:
        is_awaited = task.task.address in awaited or task.task.reports_to is not None
        return is_awaited and _has_asked(task.wait.files[0])

    return [task for task in stalled if owes_a_result(task) or not _may_wait_by_design(task)]


def _blocked_in(job: Job, proc: ProcessNode) -> list[ThreadNode]:
    # A native library's thread has no line to show, and its waits are not known.
    visible = dict.fromkeys((proc.main, *proc.python_threads))
    threads = [thread for thread in visible if _is_blocked(job, thread) and not _may_wait_by_design(thread)]
    return threads if proc.main.has("halted") else threads + _stalled_tasks(job, proc)


def _stopped_servers(job: Job) -> list[ThreadNode]:
    """Return the stopped processes outside the job to which a member has connected, such as its broker."""
    stopped = [proc for proc in job.procs if not proc.record.in_job and proc.main.mechanism == "stopped"]
    if not stopped:
        return []
    links = ((proc, file) for proc in job.members for file in proc.record.files if is_outgoing(proc, file))
    servers = {socket_peer(job, proc, file) for proc, file in links}
    return [proc.main for proc in stopped if proc in servers]


def blocked_members(job: Job) -> list[ThreadNode]:
    """Return the threads and tasks that the job may be waiting for without any link that shows it."""
    members = (proc for proc in job.members if "helper" not in proc.roles)
    return [thread for proc in members for thread in _blocked_in(job, proc)] + _stopped_servers(job)


def keeps_a_client_waiting(proc: ProcessNode) -> bool:
    unanswered = (file for file in proc.record.files if file.socket and file.socket.unanswered)
    links = (file.socket for file in unanswered if file.socket and is_accepted(proc, file))
    return any(_was_silent_throughout(proc, link) for link in links)


def holds_up_a_server(job: Job, thread: ThreadNode) -> bool:
    """Return whether a blocked thread leaves something undone even in a job that only waits for work."""
    proc = thread.proc
    if thread.has("halted"):
        return thread.mechanism == "stopped"
    if request := unanswered_request(job, thread):
        return _was_never_accepted(request)
    if keeps_a_client_waiting(proc):
        return True
    if standby.may_stand_by(thread):
        return False
    if thread.roles & _CARRIES_WORK:
        return True
    # A process that shares the server's port should be accepting.
    return thread is proc.main and (any(map(is_listener, proc.record.files)) or not _may_exist_to_wait(thread))
