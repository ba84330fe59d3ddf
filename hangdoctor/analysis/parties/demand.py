"""What a blocked or stopped member shows of itself: whether anybody needs it, even if no work has come to the job."""

from typing import Literal

from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends, is_accepted, is_listener
from hangdoctor.analysis.parties import blocked, serving, standby
from hangdoctor.model import OpenFile

Demand = Literal["needed", "unclear", "spare"]
"""`needed`: it is seen to leave something undone. `spare`: programs leave a member in such a state on purpose."""

_WORKERS = frozenset({"pool_worker", "loader_worker", "queue_worker"})


def _keeps_a_client_waiting(proc: ProcessNode) -> bool:
    unanswered = (file for file in proc.record.files if file.socket and file.socket.unanswered)
    links = (file.socket for file in unanswered if file.socket and is_accepted(proc, file))
    return any(blocked.was_silent_throughout(proc, link) for link in links)


def _should_accept(proc: ProcessNode) -> bool:
    """Return whether a process has a port to serve. A port that its parent serves may only have come with the fork."""
    if any(map(serving.listens, proc.threads)):
        return True
    parents_threads = proc.parent.threads if proc.parent else ()
    served = {file.path for thread in parents_threads for file in thread.wait.files}
    return any(is_listener(file) and file.path not in served for file in proc.record.files)


def _is_its_to_read(proc: ProcessNode, file: OpenFile) -> bool:
    """Return whether a process reads a socket, or alone has it. After a fork it also has its parent's sockets."""
    is_alone = all(holder is proc for holder, _ in proc.host.open_files.get(file.path, ()))
    return is_alone or any(read.path == file.path for thread in proc.threads for read in thread.wait.files)


def _has_an_unread_message(proc: ProcessNode) -> bool:
    """Return whether another process of the job has sent something that this one has not read."""
    unread = (file for file in proc.record.files if file.socket and file.socket.unread)
    own = (file for file in unread if _is_its_to_read(proc, file))
    return any(sender.record.in_job for file in own for sender in far_ends(proc, file))


def _of_a_stopped_process(proc: ProcessNode) -> Demand:
    """Return the demand for what may be a paused trial or a spare. That somebody is connected to it shows nothing."""
    has_a_part = proc.group or not proc.record.in_job or (proc.roles | proc.main.roles) & _WORKERS
    was_asked = _keeps_a_client_waiting(proc) or _has_an_unread_message(proc)
    return "needed" if has_a_part or was_asked or _should_accept(proc) else "spare"


def demand_for(job: Job, thread: ThreadNode) -> Demand:
    """Return what shows, or speaks against, a need for a thread that cannot go on. The first sign that fits decides."""
    proc = thread.proc
    if thread.has("halted"):
        return _of_a_stopped_process(proc) if thread.mechanism == "stopped" else "unclear"
    if request := blocked.unanswered_request(job, thread):
        return "needed" if blocked.was_never_accepted(request) else "unclear"
    if standby.is_a_sidecar(thread):
        return "spare"
    if _keeps_a_client_waiting(proc):
        return "needed"
    if standby.may_stand_by(thread):
        return "spare"
    if standby.carries_work(thread):
        return "needed"
    # A process that shares the server's port should be accepting.
    shares_a_port = any(map(is_listener, proc.record.files))
    if thread is proc.main and (shares_a_port or not standby.may_exist_to_wait(thread)):
        return "needed"
    return "spare" if standby.may_only_listen(thread) else "unclear"


def is_missed_by_a_server(job: Job, thread: ThreadNode) -> bool:
    """Return whether a member keeps an idle server from being called idle: it is needed, or is a whole process."""
    is_a_process = thread.mechanism == "stopped" or standby.is_a_sidecar(thread)
    return is_a_process or demand_for(job, thread) == "needed"
