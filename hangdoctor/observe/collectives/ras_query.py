"""--ask-nccl: the status from NCCL's RAS service. A query crashes some versions, so it is sent only when safe."""

import re
import socket
import time
from collections.abc import Iterator

from hangdoctor.formats.collectives.ras_reply import parse_ras
from hangdoctor.model import Gap, Process, RasCommunicator, Snapshot, Socket
from hangdoctor.observe.linux.sockets import in_network_of, sockets_of
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

_WHAT = "NCCL RAS"
# RAS came in 2.24. A query could crash the job until 2.27.3 (nccl#1669, #1718), and has on 2.29.7 (nccl#2346).
_FIRST_SAFE = (2, 27, 3)
_UNSAFE = {(2, 29, 7)}
_INITIALISING = re.compile(r"ncclCommInit|ncclCommSplit|initNCCLComm|bootstrap[A-Z]|init_process_group$|new_group$")
_REPLY_S = 3
_MOST_BYTES = 32 << 20


def is_initialising(snapshot: Snapshot) -> bool:
    """Return whether a communicator may be starting up, as it may in a process whose stacks were not read."""
    for process in snapshot.processes:
        was_read = any(sample.stack is not None for thread in process.threads for sample in thread.samples)
        is_running_python = process.python and not process.exit
        if process.in_job and is_running_python and not was_read:
            return True
    return any(_INITIALISING.search(frame.function) for stack in snapshot.stacks for frame in stack)


def _version(job: list[Process], packages: dict[str, str]) -> tuple[int, ...] | None:
    """Return NCCL's version. The loaded library's name comes first, since LD_PRELOAD may replace the package's."""
    names = [name for process in job for name in process.libraries if name.startswith("libnccl.so")]
    texts = [name.removeprefix("libnccl.so.") for name in names]
    for text in texts + [version for package, version in packages.items() if "nccl" in package]:
        if numbers := re.match(r"(\d+)\.(\d+)\.(\d+)", text):
            return tuple(map(int, numbers.groups()))
    return None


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


def query(pid: int, address: str) -> str:
    host, _, port = address.rpartition(":")
    host = {"0.0.0.0": "127.0.0.1", "[::]": "::1"}.get(host, host.strip("[]"))
    with in_network_of(pid):
        connection = socket.create_connection((host, int(port)), timeout=_REPLY_S + 1)
    with connection, connection.makefile("rwb") as stream:
        # Before 2.28.7 the third command is refused, and the status then comes as text.
        for command in ("CLIENT PROTOCOL 2", f"TIMEOUT {_REPLY_S}", "SET FORMAT json"):
            stream.write(f"{command}\n".encode())
            stream.flush()
            answer = stream.readline(256)
            if command.startswith("CLIENT") and not answer.startswith(b"SERVER PROTOCOL"):
                raise ConnectionError("what listens there is not RAS")
        stream.write(b"VERBOSE STATUS\n")
        stream.flush()
        return procfs.decode(stream.read(_MOST_BYTES))


def ask(job: list[Process], packages: dict[str, str], starting: bool) -> Iterator[RasCommunicator | Gap | Operation]:
    yield Operation(_WHAT)
    version, listener = _version(job, packages), _listener(job)
    if isinstance(listener, str):
        yield Gap("skipped", _WHAT, listener)
    elif version is None:
        yield Gap("skipped", _WHAT, "NCCL's version is unknown, and a query crashes some")
    elif version < _FIRST_SAFE or version in _UNSAFE:
        yield Gap("skipped", _WHAT, f"a query can crash NCCL {'.'.join(map(str, version))}")
    elif starting:
        yield Gap("skipped", _WHAT, "a communicator may be starting up, when a query can crash the job")
    else:
        # A passing difference in counts is normal, so ask twice: only a lasting difference means anything.
        for number in range(2):
            yield Operation(_WHAT, 2)
            time.sleep(0.5 * number)
            try:
                yield from parse_ras(query(*listener))
            except OSError as error:
                yield Gap("failed", _WHAT, str(error))
                return
