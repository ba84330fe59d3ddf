"""Opens files as the job sees them, and only those that the job's own user may read.

A job chooses the names in its frames and the links in its folders. Root must not follow them with root's rights.
"""

import contextlib
import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterator
from typing import BinaryIO

from hangdoctor.system import procfs
from hangdoctor.system.libc import LIBC, die_with_parent, last_error

_OPENAT2 = 437
_NO_MAGIC_LINKS_IN_ROOT = 0x02 | 0x10


@contextlib.contextmanager
def _as_user(status: dict[str, str]) -> Iterator[None]:
    user = int(status["Uid"].split()[0])
    if os.geteuid() != 0 or user == 0:
        yield
        return
    groups, group = os.getgroups(), os.getegid()
    try:
        os.setgroups([int(number) for number in status["Groups"].split()])
        os.setegid(int(status["Gid"].split()[0]))
        os.seteuid(user)
        die_with_parent()  # each change of user clears this setting
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)
        die_with_parent()


def _open_below(root: int, path: str, flags: int) -> int:
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, 0, _NO_MAGIC_LINKS_IN_ROOT)
    fd: int = LIBC.syscall(ctypes.c_long(_OPENAT2), root, os.fsencode(path), how, ctypes.c_size_t(len(how)))
    if fd >= 0:
        return fd
    if ctypes.get_errno() in (errno.ENOSYS, errno.EPERM):
        # Before Linux 5.6, or under an older seccomp profile. The user's own rights still apply.
        return os.open(path.lstrip("/") or ".", flags, dir_fd=root)
    raise last_error()


@contextlib.contextmanager
def opened(pid: int, path: str, kind: int, flags: int) -> Iterator[int]:
    """Open a file, only if it is of the expected kind: merely opening a FIFO or device would disturb its users."""
    task = procfs.live_task(pid)
    status = procfs.fields(f"/proc/{task}/status")
    if "Uid" not in status or "\0" in path:
        raise FileNotFoundError(errno.ENOENT, "the process has ended")
    path = os.path.join(os.readlink(f"/proc/{task}/cwd"), os.fsdecode(procfs.encode(path)))
    with contextlib.ExitStack() as cleanup:
        root = os.open(f"/proc/{task}/root", os.O_PATH)
        cleanup.callback(os.close, root)
        with _as_user(status):
            handle = _open_below(root, path, os.O_PATH)
            cleanup.callback(os.close, handle)
            info = os.fstat(handle)
            # What /proc shows depends on who opens it, whatever the file's mode says.
            if stat.S_IFMT(info.st_mode) != kind or (kind == stat.S_IFREG and not info.st_size):
                raise FileNotFoundError(errno.ENOENT, "it is empty, or not the kind of file expected")
            fd = os.open(f"/proc/self/fd/{handle}", flags | os.O_NONBLOCK)
            cleanup.callback(os.close, fd)
        yield fd


@contextlib.contextmanager
def regular_file(pid: int, path: str) -> Iterator[BinaryIO]:
    with opened(pid, path, stat.S_IFREG, os.O_RDONLY) as fd, open(fd, "rb", closefd=False) as file:
        yield file


def contents(pid: int, path: str, most_bytes: int) -> bytes:
    """Return the start of a regular file, or nothing if it cannot be read."""
    with contextlib.suppress(OSError), regular_file(pid, path) as file:
        return file.read(most_bytes)
    return b""


def listing(pid: int, folder: str) -> list[str]:
    try:
        with opened(pid, folder, stat.S_IFDIR, os.O_RDONLY) as fd:
            return sorted(os.listdir(fd))
    except OSError:
        return []
