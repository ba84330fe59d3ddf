"""Whether processes that were told to end are saving their work. Their logs do not count."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterable
from typing import NamedTuple

from hangdoctor.system import procfs

_ON_DISK = re.compile(r"/(?!dev/(?!shm/)|proc/|sys/|memfd:)")
_PAGE_BYTES = 4096
# More in one reading than a log takes: a checkpoint that goes to a socket or a pipe.
_BULK_BYTES = 64 << 10
_READ_EVERY_S = 0.5
# The pause between two files of one checkpoint.
_PAUSE_S = 5.0


class _Counts(NamedTuple):
    written: int
    """Bytes, to any descriptor."""
    dirtied: int
    """Bytes of the page cache."""
    logged: int
    """The sum of the process's positions in the files that were open before."""


def _files_being_written(pid: int) -> dict[int, str]:
    """Return the paths by descriptor. The link in /proc shows the mode, so the file itself is not touched."""
    paths = {}
    for fd in procfs.numbered_entries(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{fd}"
        with contextlib.suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR and _ON_DISK.match(path := procfs.link(link)):
                paths[fd] = path
    return paths


def _is_saving(before: _Counts, now: _Counts) -> bool:
    logged = now.logged - before.logged
    by_logs = logged + _PAGE_BYTES if logged else 0
    return now.written - before.written >= _BULK_BYTES or now.dirtied - before.dirtied > by_logs


class Writes:
    def __init__(self, pids: list[int]) -> None:
        """Note the files that are open already, so call this before the signal is sent."""
        self._open_before = {path for pid in pids for path in _files_being_written(pid).values()}
        self._counts: dict[int, _Counts] = {}
        self._read_at = self._wrote_at = float("-inf")
        self.is_saving(pids)

    def _has_written(self, pid: int) -> bool:
        files, io = _files_being_written(pid), procfs.fields(f"/proc/{pid}/io")
        logs = [fd for fd, path in files.items() if path in self._open_before]
        logged = sum(procfs.file_position(pid, fd) or 0 for fd in logs)
        now = _Counts(int(io.get("wchar", 0)), int(io.get("write_bytes", 0)), logged)
        before, self._counts[pid] = self._counts.get(pid, now), now
        return len(files) > len(logs) or _is_saving(before, now)

    def is_saving(self, pids: Iterable[int]) -> bool:
        """Return whether a process has lately written in bulk, or to a file that it opened after the signal."""
        now = time.monotonic()
        if now - self._read_at >= _READ_EVERY_S:
            self._read_at = now
            writers = [pid for pid in pids if self._has_written(pid)]  # not any(): each call updates the counts
            if writers:
                self._wrote_at = now
        return now - self._wrote_at < _PAUSE_S
