"""Processes outside the job that hold the other end of what it waits on."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hangdoctor.model import OpenFile, Process, ProcessSample
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.linux.descriptors import MOST_FILES, Descriptors
from hangdoctor.observe.probe.messages import Reading
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Step

_MOST_OUTSIDERS = 16


class Wanted(NamedTuple):
    """`mode` is what the other end must be: "reader", "writer", "feeder" (of stdin), "peer", "locker" or "opener"."""

    target: str
    mode: str
    inode: int | None = None

    def met_by(self, file: OpenFile) -> bool:
        if file.path != self.target and (self.inode is None or file.inode != self.inode):
            return False
        needs = {"reader": file.readable, "writer": file.writable, "feeder": file.fd == 1, "locker": file.locked}
        return needs.get(self.mode, True)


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
        if file := reading.sample.awaited_file:
            wanted.add(Wanted(file.path, "opener"))
        for thread in reading.threads:
            if (call := thread.sample.call) and (thread.python or not reading.process.python):
                for file in call.files[:4]:
                    if call.name in ("flock", "fcntl"):
                        wanted.add(Wanted(file.path, "locker", file.inode))
                    elif file.kind in ("pipe", "fifo"):
                        wanted.add(Wanted(file.path, "reader" if call.writing else "writer" if file.fd else "feeder"))
                    elif file.socket and file.socket.peer_inode:
                        wanted.add(Wanted(f"socket:[{file.socket.peer_inode}]", "peer"))
    by_path: dict[str, list[OpenFile]] = {}
    for file in held:
        by_path.setdefault(file.path, []).append(file)
    return {end for end in wanted if end.mode == "opener" or not any(map(end.met_by, by_path.get(end.target, ())))}


def find_outsiders(wanted: set[Wanted], known: set[int]) -> Iterator[Member | Process | Step]:
    """A pipe's or lock's holder is sampled like the job. A network peer is somebody else's, and is only named."""
    yield Step("looking for the other ends of pipes, sockets and locks")
    names = {os.path.basename(end.target) for end in wanted}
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
        if met and (stat := procfs.stat(pid)) and not stat.name.startswith("hangdoctor"):
            found += 1
            if any(end.mode != "peer" for end, _ in met):
                yield Member(pid, stat.started)
            else:
                state = (ProcessSample(state=stat.state),)
                yield Process(pid, name=stat.name, in_job=False, files=tuple(file for _, file in met), samples=state)
