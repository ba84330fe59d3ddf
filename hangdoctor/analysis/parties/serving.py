"""Which threads serve clients, and whether they answer them."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import is_accepted, is_listener
from hangdoctor.analysis.parties import family
from hangdoctor.analysis.topology import requests
from hangdoctor.knowledge import thresholds

_PARKING_WAITS = ("event_loop", "sleep", "message", "join", "child")


def listens(thread: ThreadNode) -> bool:
    proc = thread.proc
    if "acceptor" in thread.roles:
        return any(map(is_listener, proc.record.files))
    is_native_in_python = proc.record.python and not thread.wait.stack and thread is not proc.main
    if "background" in thread.roles or is_native_in_python:
        return False
    if proc.coverage.lacks_calls:
        may_accept = thread.has("listens") or thread.mechanism == "event_loop"
        return may_accept and any(map(is_listener, proc.record.files))
    return any(map(is_listener, thread.wait.files)) or (not proc.coverage.threads and thread.has("listens"))


def listeners(proc: ProcessNode) -> list[ThreadNode]:
    """Return the threads that wait for clients, in the process or below it."""
    # MPI starts a daemon below a program that was run without mpirun, and that serves only MPI (Open MPI 4.1).
    below = (child for child in proc.descendants() if child.record.python or "launcher" not in child.roles)
    servers = (server for server in (proc, *below) if "helper" not in server.roles)
    return [thread for server in servers for thread in server.threads if listens(thread) and not thread.has("internal")]


def is_parked(entry: ThreadNode) -> bool:
    """Return whether an entry only keeps a server alive, so that the waits that matter are the requests'."""
    if entry.mechanism == "idle":
        return True
    is_a_waiting_task = isinstance(entry, TaskNode) and entry.mechanism in ("future", "queue")
    waits_idly = entry.mechanism in _PARKING_WAITS or entry.has("event") or is_a_waiting_task
    return waits_idly and not entry.may_be_working and bool(listeners(entry.proc))


def answers(proc: ProcessNode, counts_heartbeats: bool = False) -> Fact | None:
    """Return evidence that the process or a descendant answers requests.

    Health probes give none: they come about once a second, and are too quick to be caught. Nor does a handler that is
    named like a heartbeat, unless `counts_heartbeats`.
    """
    for server in family.with_descendants(proc):
        handlers = filter(requests.is_handler, (*server.tasks, *server.threads))
        brief = [node for node in handlers if len(node.waits) < len(server.record.samples)]
        if not counts_heartbeats:
            brief = [node for node in brief if not progress.is_heartbeat(node)]
        caught = [node for node in brief if node.wait.sample.state != "R"]
        if len(caught) >= thresholds.LEAST_ANSWERS and not all(node.present for node in caught):
            return fact("motion.answered", count=len(caught))
        for loop in server.event_loops.values():
            share = loop.share("cpu_s") or 0
            if share >= thresholds.SERVING_SHARE and listens(loop) and loop.is_between_tasks:
                return fact("motion.serves", percent=round(100 * share))
    return None


def reads_from_a_client(thread: ThreadNode) -> bool:
    call = thread.wait.sample.call
    if call is None or not call.files:
        return False
    return not call.writing and is_accepted(thread.proc, call.files[0])


def has_answered(thread: ThreadNode) -> bool:
    """Return whether the thread has answered all that its client asked, and waits in a loop for the next request."""
    if not reads_from_a_client(thread):
        return False
    link, line = thread.wait.files[0].socket, thread.proc.host.source(thread.wait.place)
    may_loop = line is None or line.loop is not None
    is_answered = bool(link and link.received and not link.unanswered)
    return is_answered and may_loop
