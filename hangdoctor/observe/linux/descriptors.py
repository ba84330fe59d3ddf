"""A process's open files, from readlink and fdinfo alone: a stat of a file on a hung mount could never be killed."""

import functools
import os
import re

from hangdoctor.model import FileKind, OpenFile
from hangdoctor.observe.linux.sockets import sockets_of
from hangdoctor.system import procfs

MOST_FILES = 1024


def _kind(target: str) -> FileKind:
    if target.startswith(("pipe:", "socket:")):
        return "pipe" if target[0] == "p" else "socket"
    if target.startswith(("/dev/pts/", "/dev/tty", "/dev/console")):
        return "terminal"
    if target.startswith("/dev/") and not target.startswith("/dev/shm/"):
        return "device"
    return "file" if target.startswith("/") else "other"


def mounts_of(pid: int) -> dict[str, tuple[str, str]]:
    """Return the point and the type of each mount, by its id."""
    mounts = {}
    for line in procfs.read(f"/proc/{pid}/mountinfo").split("\n")[:-1]:
        own, _, filesystem = line.partition(" - ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), own.split(" ")[4])
        mounts[own.partition(" ")[0]] = point, filesystem.partition(" ")[0]
    return mounts


class Descriptors:
    """The answers are cached, so make a new instance for each sample."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.describe = functools.cache(self._describe)
        self._mounts = functools.cache(lambda: mounts_of(pid))

    def _describe(self, fd: int) -> OpenFile | None:
        if not (target := procfs.link(f"/proc/{self.pid}/fd/{fd}")):
            return None
        kind = _kind(target)
        if kind == "socket":
            key = int(target[8:-1])
            socket = sockets_of(self.pid).get(key) or sockets_of(self.pid, fresh=True).get(key)
            return OpenFile(kind, target, fd, inode=key, readable=True, writable=True, socket=socket)
        if kind in ("other", "device"):
            return OpenFile(kind, target, fd)
        info = procfs.fields(f"/proc/{self.pid}/fdinfo/{fd}")
        access = int(info.get("flags", "0"), 8) & os.O_ACCMODE
        number = target[6:-1] if kind == "pipe" else info.get("ino")
        inode = None if number is None else int(number)
        readable, writable = access != os.O_WRONLY, access != os.O_RDONLY
        filesystem = self._mounts().get(info.get("mnt_id", ""), (None, None))[1] if kind == "file" else None
        return OpenFile(kind, target, fd, inode, readable, writable, filesystem, locked="lock" in info)

    def all(self) -> tuple[OpenFile, ...]:
        return tuple(filter(None, map(self.describe, procfs.numbered_entries(f"/proc/{self.pid}/fd")[:MOST_FILES])))

    def at_path(self, path: str) -> OpenFile:
        """Return a file that a call names and has not opened yet."""
        path = os.path.normpath(os.path.join(procfs.link(f"/proc/{self.pid}/cwd"), path))
        types = dict(self._mounts().values())  # of two mounts at one point, the later hides the earlier
        above = [point for point in types if f"{path}/".startswith(point.rstrip("/") + "/")]
        return OpenFile("file", path, filesystem=types[max(above, key=len)] if above else None)

    def watched_by(self, epoll: int) -> list[int]:
        return [int(fd) for fd in re.findall(r"^tfd:\s*(\d+)", procfs.read(f"/proc/{self.pid}/fdinfo/{epoll}"), re.M)]
