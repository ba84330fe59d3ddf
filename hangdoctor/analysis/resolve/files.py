"""Waits on descriptors and paths: pipes, sockets, file systems, file locks and prompts."""

import functools

from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.resolve import company
from hangdoctor.analysis.resolve.processes import far_ends
from hangdoctor.analysis.scene import Proc, Scene, Task
from hangdoctor.model import OpenFile, Socket
from hangdoctor.model.phrases import duration, listed, size


def at_a_terminal(task: Task) -> bool:
    files = task.wait.files or tuple(file for file in task.proc.record.files if file.fd == 0)
    return any(file.kind == "terminal" for file in files)


def prompt(scene: Scene, task: Task) -> Need:
    source = next((file.path for file in task.wait.files), "its standard input")
    unseen = task.proc.live and not at_a_terminal(task)
    now = "its input is not a terminal, so nobody can answer: restart without the prompt" if unseen else None
    return Need(End(Kind.STUCK, "prompt", f"{task.label} waits at a prompt", f"a line on {source}", now=now))


def pipe_read(scene: Scene, task: Task) -> Need:
    if not task.wait.files:
        return Need(company.unexplained(task, "its writer was not seen"))
    proc, file = task.proc, task.wait.files[0]
    writers = far_ends(proc, file)
    if file.fd == 0 and not writers:
        return prompt(scene, task)
    if file.kind == "fifo" and not any(each.record.in_job for each in writers):
        return storage(scene, task)
    end = End(Kind.WAITING, "queue_starved", f"{task.label} reads a pipe that nobody writes to", file.path)
    # A child that reads from its parent while the parent waits for it is starved, which is no deadlock of locks.
    edges = tuple(
        Edge(each.main, "likely" if each is proc.parent else "firm", relation="reads a pipe from") for each in writers
    )
    return Need(
        end, edges or company.guesses(company.other_threads(task), "possible", "may be the writer"), any_of=True
    )


def pipe_write(scene: Scene, task: Task) -> Need:
    file = next(iter(task.wait.files), None)
    readers = far_ends(task.proc, file, writing=True) if file else []
    stream = {1: "its standard output", 2: "its standard error"}.get(file.fd or 0, "a pipe") if file else "a pipe"
    thing = f"{file.path}, full" if file else "a full pipe"
    thing += f"; its reader is {listed(each.label for each in readers)}" if readers else ""
    end = End(Kind.STUCK, "pipe_full", f"{task.label} writes to {stream}, which nobody drains", thing)
    # After a fork its siblings hold the reading end too, and are stuck for the same reason.
    draining = [
        each.main
        for each in readers
        if each.parent is None or each.parent is not task.proc.parent or not each.record.forked
    ]
    return Need(end, company.guesses(draining, "possible", "holds the reading end"), any_of=True)


@functools.lru_cache(maxsize=1)
def _by_address(scene: Scene) -> dict[tuple[object, str | None, str | None], Proc]:
    """Loopback addresses mean something else on each host."""
    return {
        (proc.host if _is_loopback(file.socket.local) else None, file.socket.local, file.socket.peer): proc
        for proc in scene.procs
        for file in proc.record.files
        if file.socket and file.socket.protocol == "tcp"
    }


def _is_loopback(address: str | None) -> bool:
    return (address or "").startswith(("127.", "[::1]"))


def _peer(scene: Scene, task: Task, file: OpenFile, link: Socket) -> Proc | None:
    if link.protocol == "unix":
        return next(iter(far_ends(task.proc, file)), None)
    return _by_address(scene).get((task.proc.host if _is_loopback(link.peer) else None, link.peer, link.local))


def _silent(scene: Scene, task: Task, file: OpenFile | None) -> Need:
    summary = f"{task.label} waits on a silent socket"
    if file is None or (link := file.socket) is None:
        return Need(End(Kind.STUCK, "socket_wait", summary))
    peer = _peer(scene, task, file, link)
    facts = [
        link.peer or "a Unix socket",
        peer.label if peer else None,
        link.state,
        "not accepted by its listener" if link.peer_inode == 0 else None,
        f"silent for {duration(link.silent_s)}" if link.silent_s and link.silent_s >= 1 else None,
        f"{size(link.unsent)} unsent" if link.unsent else None,
    ]
    serving = (
        [each for each in peer.python_tasks or [peer.main] if each is not task and not each.parked] if peer else []
    )
    serving = [each for each in serving if each.proc.record.in_job or each.mechanism == "stopped"]
    edges = company.guesses(serving, "possible", "is at the other end of the socket")
    return Need(End(Kind.STUCK, "socket_wait", summary, ", ".join(filter(None, facts))), edges, any_of=True)


def _is_accepted(proc: Proc, file: OpenFile) -> bool:
    port = (file.socket.local or "").rpartition(":")[2] if file.socket else ""
    sockets = (each.socket for each in proc.record.files if each.socket and each.socket.state == "listening")
    return bool(port) and any((each.local or "").rpartition(":")[2] == port for each in sockets)


def socket(scene: Scene, task: Task) -> Need:
    file, call = next(iter(task.wait.files), None), task.wait.sample.call
    if file and call and task is not task.proc.main and not call.writing and _is_accepted(task.proc, file):
        return Need(End(Kind.IDLE, None, f"{task.label} waits for its client's next request"))
    return _silent(scene, task, file)


def event_loop(scene: Scene, task: Task) -> Need:
    """A suspended coroutine has no stack, so only what the loop watches says what it waits for."""
    proc = task.proc
    if worker := company.worker_below(task):
        return Need(company.unexplained(task, "others work"), (Edge(worker, relation="waits, while there works"),))
    others = [*company.other_threads(task), *(each.main for each in company.live_children(proc))]
    edges = company.guesses(others, "possible", "may be what the loop waits for")
    if company.listens(task):
        return Need(End(Kind.IDLE, None, f"{task.label} waits for a request"), edges)
    remote = [file for file in task.wait.files if file.socket and file.socket.protocol == "tcp"]
    if remote:
        return _silent(scene, task, max(remote, key=lambda file: (file.socket and file.socket.silent_s) or 0))
    if writers := [each for file in task.wait.files if file.kind == "pipe" for each in far_ends(proc, file)]:
        return Need(
            company.unexplained(task, "it reads pipes"),
            tuple(Edge(each.main, relation="reads a pipe from") for each in writers),
            any_of=True,
        )
    if company.listeners(proc):
        return Need(End(Kind.IDLE, None, f"{task.label} waits for a request"), edges)
    if task.wait.timed is False and "event_loop" in task.roles:
        why = "the loop has no timer, connection or pipe that could wake it"
        return Need(
            End(
                Kind.WAITING,
                "queue_starved",
                f"every coroutine of {task.label} awaits something that nobody will set",
                inferred=why,
            ),
            edges,
        )
    return Need(
        End(
            Kind.DOUBT,
            "sleeping" if task.wait.timed else "unknown",
            f"{task.label} waits in an event loop, where its tasks cannot be seen",
        ),
        edges,
    )


def storage(scene: Scene, task: Task) -> Need:
    file = next(iter(task.wait.files), None)
    named_pipe = task.has("named_pipe") or (file is not None and file.kind == "fifo")
    where = "a named pipe" if named_pipe else f"on {file.filesystem}" if file and file.filesystem else None
    what = "the other end of a named pipe" if named_pipe else "a file system call that does not return"
    summary = f"{task.label} waits for {what}"
    return Need(
        End(Kind.STUCK, "storage_stall", summary, ", ".join(filter(None, (file.path, where))) if file else None)
    )


def contested_file(proc: Proc) -> OpenFile | None:
    """A file that this process has open and another has locked."""
    unlocked = (file for file in proc.record.files if file.kind == "file" and not file.locked)
    return next(
        (f for f in unlocked if any(end.locked and each is not proc for each, end in proc.host.open_files[f.path])),
        None,
    )


def file_lock(scene: Scene, task: Task) -> Need:
    proc = task.proc
    polled = next((sample.awaited_file for sample in reversed(proc.record.samples) if sample.awaited_file), None)
    call = task.wait.sample.call
    file = (call.files[0] if call and call.files and call.name in ("flock", "fcntl") else polled) or contested_file(
        proc
    )
    if file is None:
        return Need(
            End(Kind.STUCK, "file_lock", f"{task.label} waits for a file lock", inferred="its holder was not seen")
        )
    ends = [
        (each, end)
        for each in proc.host.procs
        for end in each.record.files
        if end.path == file.path or (file.inode and end.inode == file.inode and end.kind == "file")
    ]
    # A lock that is only the file's existence is held by whoever has it open and is not waiting too.
    holders = [each for each, end in ends if end.locked] or [
        each for each, _ in ends if all(t.mechanism != "file_lock" for t in each.tasks)
    ]
    others = [each for each in dict.fromkeys(holders) if each is not proc]
    if not others:
        how = (
            "which its own process holds through another descriptor"
            if holders
            else "which no process seen holds: it may be stale"
        )
        edges = company.guesses(company.other_threads(task) if holders else (), "possible", "may hold the lock")
        return Need(
            End(
                Kind.STUCK,
                "file_lock",
                f"{task.label} waits for a file lock {how.partition(':')[0]}",
                f"{file.path}, {how}",
            ),
            edges,
        )
    holder = others[0]
    held = End(
        Kind.STUCK,
        "file_lock",
        f"{task.label} waits for a file lock that {holder.label} keeps",
        blame=holder.main,
        seen=f"the lock is {file.path}",
    )
    if (
        not holder.record.in_job
        and holder.main.mechanism != "stopped"
        and not any(each.working for each in holder.tasks)
    ):
        return Need(held)
    return Need(held, (Edge(holder.main, relation=f"waits for {file.path}, held by", unless_stuck=held),))
