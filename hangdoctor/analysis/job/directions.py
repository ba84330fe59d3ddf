"""Which side of a connection a process is on."""

from hangdoctor.analysis.job import ProcessNode
from hangdoctor.analysis.job.channels import is_accepted, is_listener
from hangdoctor.model import OpenFile


def is_outgoing(proc: ProcessNode, file: OpenFile) -> bool:
    """Return whether the file is a connection that the process made, as a client."""
    if file.socket is None or is_listener(file):
        return False
    # A Unix socket has a name only on the side that accepted it.
    return not (file.socket.local if file.socket.protocol == "unix" else is_accepted(proc, file))
