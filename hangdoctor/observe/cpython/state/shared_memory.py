"""Reads shared memory without growing it.

A read through a mapping gives memory to each page that was never used, and that memory counts against the job's
/dev/shm and its control group. A read of the file behind the mapping gives none.
"""

import contextlib
import functools
import mmap
import os

from hangdoctor.observe.memory.reader import Mapping, Maps, Memory, Unreadable
from hangdoctor.system import procfs

# In /proc/PID/maps, shared memory that has no file is "/dev/zero (deleted)", or "[anon_shmem:NAME]" once it is named.
_ANONYMOUS = ("/dev/zero (deleted)", "[anon_shmem")
_PATHS = ("/dev/shm/", "/memfd:", *_ANONYMOUS)
# A page's entry in /proc/PID/pagemap.
_ENTRY_BYTES, _PRESENT = 8, 1 << 63
_END_OF_ADDRESSES = 1 << 57


def is_shared_memory(mapping: Mapping) -> bool:
    return mapping.path.startswith(_PATHS)


@functools.lru_cache(maxsize=1)
def _descriptors(pid: int, maps: Maps) -> dict[str, list[int]]:
    """Return the process's descriptors of shared memory, by path. They are listed once for each reading of its map."""
    by_path: dict[str, list[int]] = {}
    for fd in procfs.numbered_entries(f"/proc/{pid}/fd"):
        if (path := procfs.link(f"/proc/{pid}/fd/{fd}")).startswith(_PATHS):
            by_path.setdefault(path, []).append(fd)
    return by_path


def _open_file(pid: int, maps: Maps, mapping: Mapping) -> int | None:
    """Return a descriptor of the mapping's file. Python's mmap keeps one open, even after the file is deleted."""
    # What the job wrote to a private mapping is not in the file.
    if "s" not in mapping.permissions:
        return None
    for fd in _descriptors(pid, maps).get(mapping.path, ()):
        with contextlib.suppress(OSError):
            # The job may have reused the number for a pipe or a device, which O_PATH does not open.
            handle = os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH)
            try:
                if procfs.link(f"/proc/self/fd/{handle}") == mapping.path and os.fstat(handle).st_ino == mapping.inode:
                    return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
            finally:
                os.close(handle)
    return None


class SharedMemory:
    """One mapping. It is read from its file, or else only where the job has already touched it."""

    def __init__(self, memory: Memory, maps: Maps, mapping: Mapping) -> None:
        self._memory, self._mapping = memory, mapping
        self._file = _open_file(memory.pid, maps, mapping)
        self.may_hide_a_change = False

    def read(self, address: int, size: int) -> bytes:
        # An array that was freed during the read can have any size.
        if not address <= address + size <= _END_OF_ADDRESSES:
            raise Unreadable(address)
        if self._file is None:
            return self._read_touched_pages(address, size)
        try:
            return os.pread(self._file, size, self._mapping.offset + address - self._mapping.start)
        except OSError:
            raise Unreadable(address) from None

    def _page_table(self, pages: range) -> bytes:
        """Return the job's pagemap entries for these pages, or fewer where the kernel does not show them."""
        with contextlib.suppress(OSError), open(f"/proc/{self._memory.pid}/pagemap", "rb", buffering=0) as pagemap:
            return os.pread(pagemap.fileno(), _ENTRY_BYTES * len(pages), _ENTRY_BYTES * pages.start)
        return b""

    def _read_touched_pages(self, address: int, size: int) -> bytes:
        """Return the bytes, with zeros for each page that the process has not touched."""
        end, parts = address + size, []
        pages = range(address // mmap.PAGESIZE, (end - 1) // mmap.PAGESIZE + 1)
        entries = self._page_table(pages)
        if len(entries) < _ENTRY_BYTES * len(pages):
            self.may_hide_a_change = True
            return b""
        for page, entry in zip(pages, memoryview(entries).cast("Q"), strict=True):
            start = max(address, page * mmap.PAGESIZE)
            length = min(end, (page + 1) * mmap.PAGESIZE) - start
            if entry & _PRESENT:
                parts.append(self._memory.read_fresh(start, length))
                continue
            parts.append(bytes(length))
            # Anyone may write a file. Only the job's own forks write anonymous memory, and they are read themselves.
            if not self._mapping.path.startswith(_ANONYMOUS):
                self.may_hide_a_change = True
        return b"".join(parts)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
