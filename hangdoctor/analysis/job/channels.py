"""Who is at the other end of a pipe or a socket."""

from hangdoctor.analysis.job import Job, ProcessNode
from hangdoctor.model import OpenFile


def is_listener(file: OpenFile) -> bool:
    """Return whether anybody may connect or send to a socket. One for datagrams needs only to be bound."""
    if (link := file.socket) is None:
        return False
    if link.protocol == "unix" and link.state == "closed":
        return bool(link.local)
    return link.state == "listening" or (link.protocol == "udp" and not link.peer)


def _local_port(file: OpenFile) -> str:
    return (file.socket.local or "").rpartition(":")[2] if file.socket else ""


def is_accepted(proc: ProcessNode, connection: OpenFile) -> bool:
    """Return whether a client made the connection, which is so if the process listens on its port."""
    port = _local_port(connection)
    listening = (file for file in proc.record.files if file.socket and file.socket.state == "listening")
    return bool(port) and port in map(_local_port, listening)


def _holders(proc: ProcessNode, file: OpenFile, writing: bool) -> list[ProcessNode]:
    path = f"socket:[{file.socket.peer_inode}]" if file.socket else file.path
    ends = proc.host.open_files.get(path, ())
    return list(dict.fromkeys(peer for peer, end in ends if (end.readable if writing else end.writable)))


def holds_far_end(proc: ProcessNode, file: OpenFile, writing: bool = False) -> bool:
    """Return whether a process has both ends of a pipe or of a Unix socket."""
    return proc in _holders(proc, file, writing)


def far_ends(proc: ProcessNode, file: OpenFile, writing: bool = False) -> list[ProcessNode]:
    """Return the other living processes that hold the far end of a pipe or of a Unix socket."""
    peers = _holders(proc, file, writing)
    return [peer for peer in peers if peer is not proc and not peer.dead and "helper" not in peer.roles]


def only_inherited(holder: ProcessNode, file: OpenFile) -> bool:
    """Return whether a holder of the file's far end got it with a fork, and waits for its work on something else."""
    if not holder.record.forked or holder.main.mechanism not in ("idle", "channel"):
        return False
    path = f"socket:[{file.socket.peer_inode}]" if file.socket else file.path
    in_use = (used.path for thread in holder.threads for wait in thread.waits for used in wait.files)
    return holder.main.wait.sample.call is not None and path not in in_use


def is_only_reader(proc: ProcessNode, file: OpenFile) -> bool:
    """Return whether no other process would read a pipe that this one made for its own use, and writes to."""
    if file.fd in (1, 2) or not holds_far_end(proc, file, writing=True):
        return False
    return all(only_inherited(holder, file) for holder in far_ends(proc, file, writing=True))


def socket_peer(job: Job, proc: ProcessNode, file: OpenFile) -> ProcessNode | None:
    if file.socket is None or file.socket.protocol == "unix":
        return next(iter(far_ends(proc, file)), None)
    return job.tcp_peer(proc, file.socket)
