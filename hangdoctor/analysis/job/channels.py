"""Who is at the other end of a pipe or a socket."""

from hangdoctor.analysis.job import Job, ProcessNode, address_scope
from hangdoctor.model import OpenFile


def is_listener(file: OpenFile) -> bool:
    socket = file.socket
    return socket is not None and (socket.state == "listening" or (socket.protocol == "udp" and not socket.peer))


def is_accepted(proc: ProcessNode, file: OpenFile) -> bool:
    """The process listens on this connection's port, so a client made it."""
    port = (file.socket.local or "").rpartition(":")[2] if file.socket else ""
    sockets = (each.socket for each in proc.record.files if each.socket and each.socket.state == "listening")
    return bool(port) and any((each.local or "").rpartition(":")[2] == port for each in sockets)


def far_ends(proc: ProcessNode, file: OpenFile, writing: bool = False) -> list[ProcessNode]:
    """The other processes that hold the far end of a pipe or of a Unix socket."""
    path = f"socket:[{file.socket.peer_inode}]" if file.socket else file.path
    held = proc.host.open_files.get(path, ())
    found = (each for each, end in held if (end.readable if writing else end.writable) and not each.dead)
    return [each for each in dict.fromkeys(found) if each is not proc and "helper" not in each.roles]


def socket_peer(job: Job, proc: ProcessNode, file: OpenFile) -> ProcessNode | None:
    if (link := file.socket) is None or link.protocol == "unix":
        return next(iter(far_ends(proc, file)), None)
    return job.tcp_ends.get((address_scope(proc, link.peer), link.peer, link.local))
