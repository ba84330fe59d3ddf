"""--ask-nccl: the status from NCCL's RAS service. A query crashes some versions, so it is sent only when safe."""

import contextlib
import re
import socket
import time
from collections.abc import Generator, Iterator

from hangdoctor.formats.collectives.ras_reply import parse_ras
from hangdoctor.model import Gap, Process, RasCommunicator, Snapshot, Socket
from hangdoctor.observe.collectives.nccl.layout import release_numbers
from hangdoctor.observe.linux.sockets import in_network_of, sockets_of
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

_WHAT = "NCCL RAS"
# RAS came in 2.24. Until 2.29.2, a query could corrupt the job's memory just where a rank fails to answer (nccl#1762).
# Every release up to 2.30.7 may also crash if it is asked while a communicator is being made (nccl#2346).
_FIRST_SAFE = (2, 29, 2)
_INITIALISING = re.compile(r"ncclCommInit|ncclCommSplit|initNCCLComm|bootstrap[A-Z]|init_process_group$|new_group$")
# RAS waits as long as it is told for each rank, and 5 s more for those that pass the question on (2.30.7).
_RANK_REPLY_S, _WHOLE_REPLY_S = 3, 9
_GREETING_S, _MOST_CONNECTIONS = 0.75, 8
_MOST_BYTES = 32 << 20


def is_initialising(snapshot: Snapshot) -> bool:
    """Return whether a communicator may be starting up, as it may in a process whose stacks were not read."""
    for process in snapshot.processes:
        was_read = any(sample.stack is not None for thread in process.threads for sample in thread.samples)
        is_running_python = process.python and not process.exit
        if process.in_job and is_running_python and not was_read:
            return True
        if any(communicator.forming for sample in process.samples for communicator in sample.communicators or ()):
            return True
    return any(_INITIALISING.search(frame.function) for stack in snapshot.stacks for frame in stack)


def _oldest_release(job: list[Process]) -> str | None:
    """Return the oldest NCCL that the job has loaded, or None if any is not known. Every rank takes part in a reply."""
    # A forked child that does not use CUDA is not read, and has its parent's library.
    loaders = (process for process in job if any(name.startswith("libnccl.so") for name in process.libraries))
    if any(process.nccl is None and not process.forked for process in loaders):
        return None
    return min((process.nccl for process in job if process.nccl), key=release_numbers, default=None)


def _listening_address(end: Socket | None) -> str:
    return (end.local or "") if end and end.state == "listening" else ""


def _listener(job: list[Process]) -> tuple[int, str] | str:
    """Return the PID and address of a process of the job that listens on the RAS port, or why there is none to ask."""
    own = {file.inode for process in job for file in process.files}
    for process in job:
        port = (process.environment or {}).get("NCCL_RAS_ADDR", "28028").rpartition(":")[2]
        for address in (_listening_address(file.socket) for file in process.files):
            if address.endswith(f":{port}"):
                # NCCL shares the port among all of a user's processes, and any of them may be the one to answer.
                sockets = sockets_of(process.pid or 0, fresh=True)
                if any(_listening_address(sockets[inode]) == address for inode in sockets.keys() - own):
                    return "another job listens on the same port"
                return process.pid or 0, address
    return "no process of the job listens on its port"


class _NoGreeting(TimeoutError):
    """The process that got the connection does not answer. No query has been sent to it."""


def query(pid: int, address: str) -> str:
    """Return the status from the RAS service at this address, in the network of that process."""
    host, _, port = address.rpartition(":")
    host = {"0.0.0.0": "127.0.0.1", "[::]": "::1"}.get(host, host.strip("[]"))
    with in_network_of(pid):
        connection = socket.create_connection((host, int(port)), timeout=_GREETING_S)
    with connection, connection.makefile("rb") as replies:
        connection.sendall(b"CLIENT PROTOCOL 2\n")
        try:
            greeting = replies.readline(256)
        except TimeoutError:
            raise _NoGreeting("no rank of this host answers") from None
        if not greeting.startswith(b"SERVER PROTOCOL"):
            raise ConnectionError("the program on its port is not RAS")
        connection.settimeout(_WHOLE_REPLY_S)
        # Before 2.28.7 the format is refused, and the status then comes as text.
        for command in (f"TIMEOUT {_RANK_REPLY_S}", "SET FORMAT json"):
            connection.sendall(f"{command}\n".encode())
            replies.readline(256)
        connection.sendall(b"VERBOSE STATUS\n")
        return procfs.decode(replies.read(_MOST_BYTES))


def query_any_rank(pid: int, address: str) -> Generator[Operation, None, str]:
    """Return the status. The ranks share the port, and the kernel may give a connection to one that is stopped."""
    for _ in range(_MOST_CONNECTIONS - 1):
        yield Operation(_WHAT, 3)
        with contextlib.suppress(_NoGreeting):
            return query(pid, address)
    yield Operation(_WHAT, 3)
    return query(pid, address)


def ask(job: list[Process], starting: bool) -> Iterator[RasCommunicator | Gap | Operation]:
    yield Operation(_WHAT)
    release, listener = _oldest_release(job), _listener(job)
    if isinstance(listener, str):
        yield Gap("skipped", _WHAT, listener)
    elif release is None:
        yield Gap("skipped", _WHAT, "NCCL's version is unknown, and a query can crash some versions")
    elif release_numbers(release) < _FIRST_SAFE:
        yield Gap("skipped", _WHAT, f"a query can crash NCCL {release}")
    elif starting:
        yield Gap("skipped", _WHAT, "a communicator may be starting up, and a query then can crash the job")
    else:
        # A passing difference in counts is normal, so ask twice: only a lasting difference means anything.
        for pause_s in (0, 0.5):
            time.sleep(pause_s)
            try:
                yield from parse_ras((yield from query_any_rank(*listener)))
            except OSError as error:
                yield Gap("failed", _WHAT, str(error))
                return
