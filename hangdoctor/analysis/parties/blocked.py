"""The members that cannot go on by themselves: they are stopped, dead, or blocked in a lock, a file or a socket.

Pools are full of threads that rightly wait, so a wait for work, for a queue or for a pipe is never one of these.
"""

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import Job, ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import socket_peer
from hangdoctor.analysis.job.directions import is_outgoing
from hangdoctor.analysis.parties import standby
from hangdoctor.model import OpenFile, Socket
from hangdoctor.phrases import signal_number

# A program ends its own children with these signals, and may never collect them.
_ASKED_TO_END = tuple(map(signal_number, ("SIGTERM", "SIGINT", "SIGHUP", "SIGPIPE")))
_WATCHES_FILES = ("event_loop", "idle")


def _leads_out_of_the_job(job: Job, proc: ProcessNode, file: OpenFile) -> bool:
    peer = socket_peer(job, proc, file)
    return peer is None or not peer.record.in_job


def was_silent_throughout(proc: ProcessNode, socket: Socket) -> bool:
    return (socket.silent_s or 0) >= (proc.watched_s or 0)


def _is_silent(job: Job, proc: ProcessNode, file: OpenFile) -> bool:
    """Return whether nothing has crossed a connection to the outside since the watching began."""
    if file.socket is None or not is_outgoing(proc, file):
        return False
    return was_silent_throughout(proc, file.socket) and _leads_out_of_the_job(job, proc, file)


def _has_asked(file: OpenFile) -> bool:
    link = file.socket
    return link is not None and bool(link.sent) and not link.unanswered


def was_never_accepted(file: OpenFile) -> bool:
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
        asked = list(filter(was_never_accepted, asked))
    of_tasks = {file.inode for task in loop.proc.task_at.values() for file in task.wait.files} if asked else set()
    return next((file for file in asked if file.inode not in of_tasks), None)


def _stays_on_a_socket(job: Job, thread: ThreadNode) -> bool:
    if thread.has("subscribes") or not thread.wait.files:
        return False
    file, proc = thread.wait.files[0], thread.proc
    if progress.has_not_run(thread) and is_outgoing(proc, file):
        return _leads_out_of_the_job(job, proc, file)
    return _has_asked(file) and _is_silent(job, proc, file)


def is_a_kill(status: int) -> bool:
    """Return whether an exit status is that of a signal which no program uses to end its own children."""
    return status < 0 and -status not in _ASKED_TO_END


def _was_killed(proc: ProcessNode) -> bool:
    status = proc.record.exit.status if proc.record.exit and proc.parent else 0
    return is_a_kill(status) and not proc.record.vanished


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


def _stalled_tasks(job: Job, proc: ProcessNode) -> list[ThreadNode]:
    """Return the tasks that stay on a socket, less those that may only read a connection for whatever comes."""
    on_sockets = (task for task in proc.typical_tasks if task.mechanism == "socket" and task.lasts)
    stalled = [task for task in on_sockets if _stays_on_a_socket(job, task)]
    awaited = {address for task in proc.task_at.values() for address in task.awaits.tasks} if stalled else set()

    def owes_a_result(task: TaskNode) -> bool:
        is_awaited = task.task.address in awaited or task.task.reports_to is not None
        return is_awaited and _has_asked(task.wait.files[0])

    return [task for task in stalled if owes_a_result(task) or not standby.is_a_side_listener(task)]


def _blocked_in(job: Job, proc: ProcessNode) -> list[ThreadNode]:
    # A native library's thread has no line to show, and its waits are not known.
    visible = dict.fromkeys((proc.main, *proc.python_threads))
    threads = [thread for thread in visible if _is_blocked(job, thread) and not standby.is_a_side_listener(thread)]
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
