"""Processes outside the job that hold the other end of what it waits on."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from hangdoctor.model import OpenFile, Process, ProcessSample
from hangdoctor.observe.job.discovery import Member, members
from hangdoctor.observe.linux.descriptors import MOST_FILES, Descriptors
from hangdoctor.observe.probe.messages import Reading
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Step

_MOST_OUTSIDERS = 16
_MOST_DESCENDANTS = 32


class Wanted(NamedTuple):
    """`mode` is what the other end must be."""

    target: str
    mode: Literal["reader", "writer", "feeder", "server", "client", "locker", "opener"]
    """A feeder writes to the job's standard input. A server is any peer but one that has connected to the job."""
    inode: int | None = None

    def met_by(self, file: OpenFile) -> bool:
        if file.path != self.target and (self.inode is None or file.inode != self.inode):
            return False
        needs = {"reader": file.readable, "writer": file.writable, "feeder": file.fd == 1, "locker": file.locked}
        return needs.get(self.mode, True)


class Outsider(NamedTuple):
    member: Member
    counters_only: bool = False
    """Only /proc's counters are read. They show whether it works, and nothing of what it holds."""


def _wanted_peers(reading: Reading) -> Iterator[Wanted]:
    """Yield the far end of each local connection that a thread waits on. gRPC waits in a thread with no Python."""
    sockets = [file.socket for file in reading.process.files if file.socket]
    ports = {socket.local_port for socket in sockets if socket.state == "listening"} - {None}
    calls = (thread.sample.call for thread in reading.threads if thread.sample.call)
    for socket in (file.socket for call in calls for file in call.files if file.socket and file.socket.peer_inode):
        # A Unix socket has a name only on the side that accepted it.
        is_accepted = bool(socket.local) if socket.protocol == "unix" else socket.local_port in ports
        yield Wanted(f"socket:[{socket.peer_inode}]", "client" if is_accepted else "server")


def wanted_ends(readings: Iterable[Reading]) -> set[Wanted]:
    """The ends that no process of the job holds."""
    wanted, held = set[Wanted](), list[OpenFile]()
    locked = {int(inode) for inode in re.findall(r":(\d+) \d+ \w+$", procfs.read("/proc/locks"), re.M)}
    for reading in readings:
        held += reading.process.files
        # A loop that polls for a lock is asleep nearly always, but keeps the file open.
        wanted |= {
            Wanted(f.path, "locker", f.inode) for f in reading.process.files if f.kind == "file" and f.inode in locked
        }
        wanted.update(_wanted_peers(reading))
        if file := reading.sample.awaited_file:
            wanted.add(Wanted(file.path, "opener"))
        for thread in reading.threads:
            if (call := thread.sample.call) and (thread.python or not reading.process.python):
                for file in call.files[:4]:
                    if call.name in ("flock", "fcntl"):
                        wanted.add(Wanted(file.path, "locker", file.inode))
                    elif file.kind in ("pipe", "fifo"):
                        wanted.add(Wanted(file.path, "reader" if call.writing else "writer" if file.fd else "feeder"))
    by_path: dict[str, list[OpenFile]] = {}
    for file in held:
        by_path.setdefault(file.path, []).append(file)
    return {end for end in wanted if end.mode == "opener" or not any(map(end.met_by, by_path.get(end.target, ())))}


def _outsider(member: Member, users: set[int | None]) -> Outsider:
    """Return how to read a process. What another user than the job's runs is not the job owner's to see."""
    return Outsider(member, counters_only=procfs.owner(member.pid) not in users)


def _with_descendants(stat: procfs.Stat, known: set[int], users: set[int | None]) -> Iterator[Outsider]:
    """Yield a process that the job waits for, and those below it, which may do its work."""
    yield _outsider(Member(stat.pid, stat.started), users)
    # Below a program such as sshd or an editor's server, there is all that its user runs.
    is_python = "python" in os.path.basename(procfs.link(f"/proc/{stat.pid}/exe"))
    below = [member for member in members(procfs.Table(), [stat.pid], os.getppid())[1:] if member.pid not in known]
    for member in below[:_MOST_DESCENDANTS]:
        yield _outsider(member, users) if is_python else Outsider(member, counters_only=True)


def find_outsiders(wanted: set[Wanted], known: set[int]) -> Iterator[Outsider | Process | Step]:
    """Yield the processes to sample along with the job. A client of the job's is only named."""
    yield Step("looking for the other ends of pipes, sockets and locks")
    names = {os.path.basename(end.target) for end in wanted}
    users = set(map(procfs.owner, known))
    found = 0
    for pid in procfs.numbered_entries("/proc"):
        if pid in known or found == _MOST_OUTSIDERS:
            continue
        descriptors = Descriptors(pid)
        fds = procfs.numbered_entries(f"/proc/{pid}/fd")[:MOST_FILES]
        files = (
            descriptors.describe(fd) for fd in fds if os.path.basename(procfs.link(f"/proc/{pid}/fd/{fd}")) in names
        )
        met = [(end, file) for file in files if file for end in wanted if end.met_by(file)]
        if not met or (stat := procfs.stat(pid)) is None or stat.name.startswith("hangdoctor"):
            continue
        found += 1
        modes = {end.mode for end, _ in met}
        state = (ProcessSample(state=stat.state),)
        yield Process(pid, name=stat.name, in_job=False, files=tuple(file for _, file in met), samples=state)
        if modes - {"client", "reader"}:
            yield from _with_descendants(stat, known, users)
        elif "reader" in modes:
            yield _outsider(Member(pid, stat.started), users)
