"""The child that writes a bundle, since the folder may be on the very mount that hangs.

The file gets its name by link(), once it is whole. That never replaces a file and never follows a symlink.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.bundle.plain_write import candidates
from hangdoctor.system.child_main import Operation
from hangdoctor.system.libc import outlive_parent

_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV)
_MOST_PATH_PARTS = 256


class Result(NamedTuple):
    path: bytes = b""
    error: str = ""


def _fill(fd: int, data: bytes) -> None:
    if os.geteuid() == 0 and os.environ.get("SUDO_UID", "").isdecimal():
        with contextlib.suppress(OSError):  # root is nobody on many NFS mounts
            os.fchown(fd, int(os.environ["SUDO_UID"]), int(os.environ.get("SUDO_GID") or -1))
    with open(fd, "wb", closefd=False) as file:
        file.write(data)
    os.fsync(fd)


def _link(folder: int, source: str, name: str) -> None:
    try:
        os.link(source, name, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=source.startswith("/proc/"))
    except OSError as error:
        if error.errno not in _NO_LINKS or source.startswith("/proc/"):
            raise
        # Object stores have no links: the name is claimed first, so that the rename replaces only our own file.
        os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder))
        os.rename(source, name, src_dir_fd=folder, dst_dir_fd=folder)


def _open_folder(path: str) -> int:
    """Return a descriptor of the folder. Root follows no symlink of another user's, which could lead anywhere."""
    if os.geteuid():
        return os.open(path or ".", os.O_PATH | os.O_DIRECTORY)
    trusted = (0, int(os.environ["SUDO_UID"]) if os.environ.get("SUDO_UID", "").isdecimal() else 0)
    folder, parts = os.open("/" if path.startswith("/") else ".", os.O_PATH), path.split("/")
    for _ in range(_MOST_PATH_PARTS):
        if not parts:
            return folder
        entry = os.open(parts.pop(0) or ".", os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        status = os.fstat(entry)
        if not stat.S_ISLNK(status.st_mode):
            folder = entry
        elif status.st_uid not in trusted:
            raise PermissionError(errno.EPERM, "the path goes through another user's symlink")
        else:
            target = os.readlink("", dir_fd=entry)
            parts = target.split("/") + parts
            if target.startswith("/"):
                folder = os.open("/", os.O_PATH)
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


def _make_folder(path: str) -> None:
    parent, name = os.path.split(path.rstrip("/"))
    if name and not os.path.isdir(path):
        _make_folder(parent)
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=_open_folder(parent))


def _create(target: str, default_name: str, data: bytes) -> str:
    """Return the new file's path. `target` is that path, or a folder in which the file gets a free name."""
    if target.endswith("/"):
        _make_folder(target)
    where, names = candidates(target, default_name)
    folder, hidden = _open_folder(where), None
    try:
        fd = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=folder)
    except OSError:
        hidden = f".hangdoctor-{os.urandom(6).hex()}.part"
        fd = os.open(hidden, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        _fill(fd, data)
        for name in names:
            try:
                _link(folder, hidden or f"/proc/self/fd/{fd}", name)
            except FileExistsError:
                continue
            return os.path.normpath(os.path.join(where, name))
        raise FileExistsError(errno.EEXIST, "a file of that name exists")
    finally:
        if hidden and os.access(hidden, os.F_OK, dir_fd=folder):
            os.unlink(hidden, dir_fd=folder)


def write(target: bytes, default_name: bytes, data: bytes) -> Iterator[Result | Operation]:
    """Write the bundle. Paths travel as bytes, since the child's encoding may differ from its parent's."""
    yield Operation("writing the bundle")
    # All the data is here, and an end in mid-write could leave a part of it behind.
    outlive_parent()
    try:
        yield Result(os.fsencode(_create(os.fsdecode(target), os.fsdecode(default_name), data)))
    except OSError as error:
        yield Result(error=error.strerror or "it failed")
    except ValueError as error:  # a null byte in the path
        yield Result(error=str(error))
