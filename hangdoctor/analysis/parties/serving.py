"""Which threads serve clients, and whether they answer them."""

from hangdoctor.analysis import progress, topology
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import is_accepted, is_listener
from hangdoctor.analysis.parties import family
from hangdoctor.knowledge import thresholds


def listens(thread: ThreadNode) -> bool:
    if "acceptor" in thread.roles:
        return any(map(is_listener, thread.proc.record.files))
    is_a_librarys = thread.proc.record.python and not thread.wait.stack and thread is not thread.proc.main
    if "background" in thread.roles or is_a_librarys:
        return False
    if thread.proc.coverage.lacks_calls:
        may_accept = thread.has("listens") or thread.mechanism == "event_loop"
        return may_accept and any(map(is_listener, thread.proc.record.files))
    return any(map(is_listener, thread.wait.files)) or (not thread.proc.coverage.threads and thread.has("listens"))


def listeners(proc: ProcessNode) -> list[ThreadNode]:
    """MPI starts a daemon below a program that was run without mpirun, and that serves only MPI (Open MPI 4.1)."""
    below = (each for each in proc.descendants() if each.record.python or "launcher" not in each.roles)
    procs = (each for each in (proc, *below) if "helper" not in each.roles)
    return [thread for each in procs for thread in each.threads if listens(thread) and not thread.has("internal")]


def is_parked(entry: ThreadNode) -> bool:
    """It only keeps a server alive, so the waits that matter are its requests'."""
    waits_idly = entry.mechanism in ("event_loop", "sleep", "message", "join", "child") or entry.has("event")
    waits_idly = waits_idly or (isinstance(entry, TaskNode) and entry.mechanism in ("future", "queue"))
    return entry.mechanism == "idle" or (waits_idly and not entry.may_be_working and bool(listeners(entry.proc)))


def answers(proc: ProcessNode, whatever_the_name: bool = False) -> Fact | None:
    """That it answers more than health probes, which come about once a second and are too quick to be caught."""
    for each in family.with_descendants(proc):
        handlers = (node for node in (*each.tasks, *each.threads) if topology.is_handler(node))
        brief = [node for node in handlers if len(node.waits) < len(each.record.samples)]
        if not whatever_the_name:
            brief = [node for node in brief if not progress.is_heartbeat(node)]
        caught = [node for node in brief if node.wait.sample.state != "R"]
        if len(caught) >= thresholds.LEAST_ANSWERS and not all(node.present for node in caught):
            return fact("motion.answered", count=len(caught))
        for loop in each.event_loops.values():
            is_server = listens(loop) and loop.is_between_tasks
            if is_server and (share := loop.share("cpu_s") or 0) >= thresholds.SERVING_SHARE:
                return fact("motion.serves", percent=round(100 * share))
    return None


def reads_from_a_client(thread: ThreadNode) -> bool:
    call = thread.wait.sample.call
    return bool(call and call.files and not call.writing and is_accepted(thread.proc, call.files[0]))


def has_answered(thread: ThreadNode) -> bool:
    """All that its client has asked, and it reads on in a loop."""
    link, line = next((file.socket for file in thread.wait.files), None), thread.proc.host.source(thread.wait.place)
    may_loop = line is None or line.loop is not None
    return bool(link and link.received and not link.unanswered) and may_loop and reads_from_a_client(thread)
