"""A process's children and peers, and which of them have failed."""

import re
import signal

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, ProcessNode, scheduler_roles
from hangdoctor.analysis.job.channels import socket_peer
from hangdoctor.model import Exit, Frame, Log, Raised

EXCEPTION = re.compile(r"^(?:\[\w+\]: ?)?([\w.]*(?:Error|Exception|Exit|Interrupt))\b")
TRACEBACK, OF_A_THREAD, OF_A_PROCESS = r"^Traceback \(most", "^Exception in thread", r"^Process [\w:-]+:$"
OF_A_TASK = "Task exception was never retrieved"
_IN_A_TRACEBACK = re.compile(r'\s*File "(?P<file>[^"]+)", line (?P<line>\d{1,9}), in (?P<function>\S+)')


def live_children(proc: ProcessNode) -> list[ProcessNode]:
    """Return the living children other than helpers. A fork server's children count as its parent's."""
    children = []
    for child in proc.children:
        if any("multiprocessing.forkserver" in word for word in child.record.command) and not child.record.forked:
            children += live_children(child)
        elif not child.dead and "helper" not in child.roles:
            children.append(child)
    return children


def unread_processes(job: Job) -> list[ProcessNode]:
    """Return the job's living Python processes of which no stack could be read."""
    stackless = (proc for proc in job.members if proc.record.python and not proc.dead and not proc.python_threads)
    # A process that is in MPI_Finalize or another exit handler has no interpreter left.
    return [proc for proc in stackless if not scheduler_roles.is_daemon(proc) and "exiting" not in proc.main.roles]


def with_descendants(proc: ProcessNode) -> list[ProcessNode]:
    return [member for member in (proc, *proc.descendants()) if "helper" not in member.roles]


def connected(job: Job, proc: ProcessNode) -> list[ProcessNode]:
    """Return the job's other processes to which this process has a socket."""
    peers = (socket_peer(job, proc, file) for file in proc.record.files if file.socket)
    return [peer for peer in dict.fromkeys(peers) if peer and peer is not proc and peer.record.in_job]


def _logs_of(proc: ProcessNode) -> list[Log]:
    """Return the logs that may have the process's output: all of them, in a paste."""
    logs, parent = proc.host.snapshot.logs, proc.parent
    if not proc.coverage.family:
        return list(logs)
    own = [log for log in logs if proc.record.pid in log.pids]
    if own or not proc.group or parent is None:
        return own
    # mpirun takes its ranks' output through pipes, and writes it to its own.
    return [log for log in logs if "launcher" in parent.roles and parent.record.pid in log.pids]


def logged_failure(proc: ProcessNode, opening: str) -> Fact | None:
    """Return the exception that ended a thread or child, from the last traceback that begins with `opening`."""
    for log in _logs_of(proc):
        starts = [index for index, line in enumerate(log.lines) if re.search(opening, line)]
        if not starts:
            continue
        for line in log.lines[starts[-1] + 1 :]:
            if match := EXCEPTION.match(line):
                return fact("seen.logged_failure", opening=log.lines[starts[-1]], exception=line[match.start(1) :])
    return None


def logged_crash(child: ProcessNode) -> Raised | None:
    """Return the exception that multiprocessing has printed under a child's name. It keeps none in memory."""
    opening = f"Process {child.record.worker_name}:"
    for log in _logs_of(child):
        if opening not in log.lines:
            continue
        stack: list[Frame] = []
        for line in log.lines[log.lines.index(opening) + 1 :]:
            if place := _IN_A_TRACEBACK.match(line):
                stack.insert(0, Frame(place["function"], place["file"], int(place["line"])))
            elif exception := EXCEPTION.match(line):
                return Raised(exception[1], "uncaught", tuple(stack))
    return None


def logged_exception(proc: ProcessNode, name: str) -> Fact | None:
    """Return the log's last traceback, if it ends in an exception of that class."""
    failure = logged_failure(proc, TRACEBACK)
    logged_class = str(failure.values["exception"]).partition(":")[0] if failure else ""
    return failure if logged_class.rpartition(".")[2] == name.rpartition(".")[2] else None


def known_status(proc: ProcessNode) -> int | None:
    return proc.record.exit.status if proc.record.exit and proc.coverage.family else None


def failed_children(proc: ProcessNode) -> list[Exit]:
    """Return how each failed child ended. The likeliest cause comes last, since a pool ends the rest with SIGTERM."""
    exits = [child.record.exit for child in proc.children if child.record.exit and "helper" not in child.roles]
    # ps does not show how a zombie ended.
    failed = (ending for ending in (*proc.record.ended_children, *exits) if ending.status or not proc.coverage.family)
    return sorted(failed, key=lambda ending: ending.status != -signal.SIGTERM)


def services(job: Job, proc: ProcessNode) -> list[ProcessNode]:
    """Return the helpers that the process is connected to; or, once it has hung up at exit, the helpers it started."""
    links = [file.socket for file in proc.record.files if file.socket]
    peers = [peer for link in links for peer, _ in proc.host.open_files.get(f"socket:[{link.peer_inode}]", ())]
    peers += filter(None, (job.tcp_peer(proc, link) for link in links))
    helpers = [peer for peer in dict.fromkeys(peers) if "helper" in peer.roles]
    return helpers or [child for child in proc.children if "helper" in child.roles and not child.record.python]


def has_a_failure(proc: ProcessNode) -> bool:
    """Return whether one of the process's children, threads or tasks is seen to have failed."""
    if failed_children(proc) or any(task.task.failure for task in proc.tasks):
        return True
    return any(logged_failure(proc, opening) for opening in (OF_A_PROCESS, OF_A_THREAD, OF_A_TASK))
