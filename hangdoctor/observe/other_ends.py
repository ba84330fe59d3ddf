"""Processes outside the job that hold the other end of what it waits on."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from hangdoctor.model import OpenFile, Process, ProcessSample, SystemCall
from hangdoctor.observe.job.discovery import Member, members
from hangdoctor.observe.linux.descriptors import MOST_FILES, Descriptors
from hangdoctor.observe.probe.messages import Reading
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

_MOST_OUTSIDERS = 16
_MOST_DESCENDANTS = 32


class Wanted(NamedTuple):
    """The other end of a pipe, socket or lock. `mode` is what its holder must be."""

    target: str
    mode: Literal["reader", "writer", "feeder", "server", "client", "locker", "opener"]
    """A feeder writes to the job's standard input. A client has connected to the job; other peers are servers."""
    inode: int | None = None

    def met_by(self, file: OpenFile) -> bool:
        if file.path != self.target and (self.inode is None or file.inode != self.inode):
            return False
        needs = {"reader": file.readable, "writer": file.writable, "feeder": file.fd == 1, "locker": file.locked}
        return needs.get(self.mode, True)


class Outsider(NamedTuple):
    member: Member
    counters_only: bool = False
    """Only /proc's counters are read, which show whether the process works and nothing of what it holds."""


def _wanted_peers(reading: Reading) -> Iterator[Wanted]:
    """Yield the far end of each local connection that a thread waits on. gRPC waits in a thread with no Python."""
    sockets = [file.socket for file in reading.process.files if file.socket]
    ports = {socket.local_port for socket in sockets if socket.state == "listening"} - {None}
    calls = (thread.sample.call for thread in reading.threads if thread.sample.call)
    for socket in (file.socket for call in calls for file in call.files if file.socket and file.socket.peer_inode):
        # A Unix socket has a name only on the side that accepted it.
        is_accepted = bool(socket.local) if socket.protocol == "unix" else socket.local_port in ports
        yield Wanted(f"socket:[{socket.peer_inode}]", "client" if is_accepted else "server")


def _wanted_by_call(call: SystemCall) -> Iterator[Wanted]:
    """Yield the other ends of the pipes and locks that a system call waits on."""
    for file in call.files:
        is_pipe = file.kind in ("pipe", "fifo")
        if call.name in ("flock", "fcntl"):
            yield Wanted(file.path, "locker", file.inode)
        elif is_pipe and call.writing:
            yield Wanted(file.path, "reader")
        elif is_pipe:
            yield Wanted(file.path, "writer" if file.fd else "feeder")


def _wanted_by_process(reading: Reading, locked_inodes: set[int]) -> Iterator[Wanted]:
    # A loop that polls for a lock is asleep nearly always, but keeps the file open.
    for file in reading.process.files:
        if file.kind == "file" and file.inode in locked_inodes:
            yield Wanted(file.path, "locker", file.inode)
    yield from _wanted_peers(reading)
    if awaited := reading.sample.awaited_file:
        yield Wanted(awaited.path, "opener")
    for thread in reading.threads:
        if thread.sample.call and (thread.python or not reading.process.python):
            yield from _wanted_by_call(thread.sample.call)


def wanted_ends(readings: Iterable[Reading]) -> set[Wanted]:
    """Return the ends that the job waits on, and that none of its own processes holds."""
    locked_inodes = {int(inode) for inode in re.findall(r":(\d+) \d+ \w+$", procfs.read("/proc/locks"), re.M)}
    wanted: set[Wanted] = set()
    held: dict[str, list[OpenFile]] = {}
    for reading in readings:
        wanted.update(_wanted_by_process(reading, locked_inodes))
        for file in reading.process.files:
            held.setdefault(file.path, []).append(file)
    return {end for end in wanted if end.mode == "opener" or not any(map(end.met_by, held.get(end.target, ())))}


def _to_sample(stat: procfs.Stat, known: set[int], users: set[int | None], descend: bool) -> Iterator[Outsider]:
    """Yield a process that the job waits for, and its descendants, which may do its work."""
    # The job's owner may not see what another user runs.
    yield Outsider(Member(stat.pid, stat.started), counters_only=procfs.owner(stat.pid) not in users)
    if descend:
        # Below a program such as sshd or an editor's server, there is all that its user runs.
        is_python = "python" in os.path.basename(procfs.link(f"/proc/{stat.pid}/exe"))
        below = [member for member in members(procfs.Table(), [stat.pid], os.getppid())[1:] if member.pid not in known]
        for member in below[:_MOST_DESCENDANTS]:
            yield Outsider(member, counters_only=not is_python or procfs.owner(member.pid) not in users)


def find_outsiders(wanted: set[Wanted], known: set[int]) -> Iterator[Outsider | Process | Operation]:
    """Yield the processes to sample along with the job. A client of the job's is only named."""
    yield Operation("the processes that share the job's pipes, sockets and locks")
    names = {os.path.basename(end.target) for end in wanted}
    users = set(map(procfs.owner, known))
    count = 0
    for pid in procfs.numbered_entries("/proc"):
        if pid in known or count == _MOST_OUTSIDERS:
            continue
        descriptors = Descriptors(pid)
        fds = procfs.numbered_entries(f"/proc/{pid}/fd")[:MOST_FILES]
        fds = [fd for fd in fds if os.path.basename(procfs.link(f"/proc/{pid}/fd/{fd}")) in names]
        files = filter(None, map(descriptors.describe, fds))
        met = [(end, file) for file in files for end in wanted if end.met_by(file)]
        if not met or (stat := procfs.stat(pid)) is None or stat.name.startswith("hangdoctor"):
            continue
        count += 1
        modes = {end.mode for end, _ in met}
        state = (ProcessSample(state=stat.state),)
        yield Process(pid, name=stat.name, in_job=False, files=tuple(file for _, file in met), samples=state)
        if modes != {"client"}:
            yield from _to_sample(stat, known, users, descend=bool(modes - {"client", "reader"}))
