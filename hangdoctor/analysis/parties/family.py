"""A process's children and peers, and those of them that have failed."""

import re

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, ProcessNode, address_scope, scheduler_roles
from hangdoctor.analysis.job.channels import socket_peer
from hangdoctor.model import Exit

EXCEPTION = re.compile(r"^(?:\[\w+\]: ?)?([\w.]*(?:Error|Exception|Exit|Interrupt))\b")
TRACEBACK, OF_A_THREAD, OF_A_PROCESS = r"^Traceback \(most", "^Exception in thread", r"^Process [\w:-]+:$"
OF_A_TASK = "Task exception was never retrieved"


def live_children(proc: ProcessNode) -> list[ProcessNode]:
    """A fork server stands between a parent and its workers."""
    found = []
    for child in proc.children:
        if any("multiprocessing.forkserver" in word for word in child.record.command) and not child.record.forked:
            found += live_children(child)
        elif not child.dead and "helper" not in child.roles:
            found.append(child)
    return found


def unread_processes(job: Job) -> list[ProcessNode]:
    """Living Python processes of the job, of which no stack could be read."""
    living = (
        proc for proc in job.members if proc.record.python and not proc.dead and not scheduler_roles.is_daemon(proc)
    )
    # One that is in MPI_Finalize or another exit handler has no interpreter left.
    return [proc for proc in living if not proc.python_threads and "exiting" not in proc.main.roles]


def with_descendants(proc: ProcessNode) -> list[ProcessNode]:
    return [each for each in (proc, *proc.descendants()) if "helper" not in each.roles]


def connected(job: Job, proc: ProcessNode) -> list[ProcessNode]:
    """The job's other processes to which it has a socket."""
    peers = (socket_peer(job, proc, file) for file in proc.record.files if file.socket)
    return [each for each in dict.fromkeys(peers) if each and each is not proc and each.record.in_job]


def logged_failure(proc: ProcessNode, opening: str) -> Fact | None:
    """The exception that ended a thread or child, from the traceback that begins with `opening`."""
    # mpirun takes its ranks' output through pipes, and writes it to its own.
    launcher = proc.parent.record.pid if proc.group and proc.parent and "launcher" in proc.parent.roles else None
    logs = proc.host.snapshot.logs
    writer = proc.record.pid if any(proc.record.pid in log.pids for log in logs) else launcher
    for log in logs:
        if writer in log.pids or not proc.coverage.family:
            starts = [at for at, line in enumerate(log.lines) if re.search(opening, line)]
            for line in log.lines[starts[-1] + 1 :] if starts else ():
                if found := EXCEPTION.match(line):
                    return fact("seen.logged_failure", opening=log.lines[starts[-1]], exception=line[found.start(1) :])
    return None


def failed_children(proc: ProcessNode) -> list[Exit]:
    exits = [child.record.exit for child in proc.children if child.record.exit and "helper" not in child.roles]
    # ps does not show how a zombie ended.
    return [each for each in (*exits, *proc.record.ended_children) if each.status or not proc.coverage.family]


def services(job: Job, proc: ProcessNode) -> list[ProcessNode]:
    """Those that it is connected to. At exit it has hung up, and waits for the one that it started."""
    links = [file.socket for file in proc.record.files if file.socket]
    peers = [each for link in links for each, _ in proc.host.open_files.get(f"socket:[{link.peer_inode}]", ())]
    peers += filter(None, (job.tcp_ends.get((address_scope(proc, link.peer), link.peer, link.local)) for link in links))
    connected = [each for each in dict.fromkeys(peers) if "helper" in each.roles]
    return connected or [each for each in proc.children if "helper" in each.roles and not each.record.python]


def has_a_failure(proc: ProcessNode) -> bool:
    """Return whether one of its children, threads or tasks is seen to have failed."""
    if failed_children(proc) or any(task.task.failure for task in proc.tasks):
        return True
    return any(logged_failure(proc, opening) for opening in (OF_A_PROCESS, OF_A_THREAD, OF_A_TASK))
