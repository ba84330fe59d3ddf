"""Bounded reads of another process's memory, and its map."""

import array
import bisect
import ctypes
import errno
import functools
import itertools
import os
import re
import struct
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hangdoctor.system import procfs
from hangdoctor.system.libc import LIBC

_PAGE_BITS = 12
PAGE = 1 << _PAGE_BITS
_MOST_BYTES = 32 << 20
_MOST_CACHED_PAGES = 1024
_MOST_REMEMBERED_PROCESSES = 4096
_IOV_MAX = 1024
_REFUSED = (errno.EPERM, errno.EACCES, errno.ENOSYS)
# How long a map is trusted where it allows a read, and where it forbids one: the job may have mapped more since.
_ALLOWS_FOR_S, _FORBIDS_FOR_S = 0.5, 0.02
# How long a device is taken to be where it was. The job may have put plain memory there since.
_DEVICE_STAYS_S = 1.0
_DEVICE = re.compile(r"/dev/|/sys/|/proc/|/dmabuf|anon_inode:|\[vvar|\[vsyscall")
_PLAIN_MEMORY = re.compile(r"/dev/(shm/|zero\b|hugepages/)")
_GUARD, _PRIVATE = " ---p 00000000 00:00 0", " rw-p 00000000 00:00 0"
_LARGEST_GUARD = 64 << 10

LIBC.process_vm_readv.restype = ctypes.c_ssize_t
_Vector = ctypes.c_size_t * 2
_ONE, _NO_FLAGS = ctypes.c_ulong(1), ctypes.c_ulong(0)
_WORD = struct.Struct("<Q")


class Unreadable(Exception):
    """The address is not mapped, or what is there is not what it should be."""


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    device: str
    inode: int
    path: str

    @property
    def is_private_memory(self) -> bool:
        """Return whether it is a heap or a stack, where a read loads nothing from a file."""
        return self.permissions == "rw-p" and self.inode == 0

    @property
    def is_device(self) -> bool:
        """Return whether the path is a device's; a stat could block. A driver's container has its own dev folder."""
        elsewhere = "s" in self.permissions and "/dev/" in self.path
        return bool(elsewhere or _DEVICE.match(self.path)) and not _PLAIN_MEMORY.match(self.path)


def find_all(data: bytes, wanted: bytes) -> Iterator[int]:
    offset = -1
    while (offset := data.find(wanted, offset + 1)) >= 0:
        yield offset


class _MemoryFile:
    """/proc/PID/mem, limited to what process_vm_readv would read.

    By itself that file reads guard pages too, and hands a read of a device's mapping to the driver, where it can block.
    """

    def __init__(self, pid: int) -> None:
        self._fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd)
        self._pid = pid
        self._read_maps()

    def _read_maps(self) -> None:
        self._maps = Maps(procfs.read(f"/proc/{self._pid}/maps"))
        self._mapped_at = time.monotonic()

    def _allows(self, address: int, end: int) -> bool:
        while address < end:
            mapping = self._maps.at(address)
            if mapping is None or "r" not in mapping.permissions or mapping.is_device:
                return False
            address = mapping.end
        return True

    def read_into(self, target: memoryview, address: int) -> bool:
        age_s, end = time.monotonic() - self._mapped_at, address + len(target)
        if age_s > _ALLOWS_FOR_S or (age_s > _FORBIDS_FOR_S and not self._allows(address, end)):
            self._read_maps()
        try:
            return self._allows(address, end) and os.preadv(self._fd, [target], address) == len(target)
        except (OSError, OverflowError):
            return False


class _Devices:
    """Where a process has devices mapped, by the last map of it that was read."""

    def __init__(self, maps: "Maps") -> None:
        self.mapped_at = time.monotonic()
        self.edges = [edge for mapping in maps.devices() for edge in (mapping.start, mapping.end)]

    def overlap(self, address: int, size: int) -> bool:
        index = bisect.bisect_right(self.edges, address)
        return index % 2 == 1 or (index < len(self.edges) and self.edges[index] < address + size)


_devices: dict[int, _Devices] = {}


def maps_of(pid: int) -> "Maps":
    """Return the process's map. From now on, every read of that process keeps out of the devices in it."""
    maps = Maps(procfs.read(f"/proc/{pid}/maps"))
    if len(_devices) >= _MOST_REMEMBERED_PROCESSES:
        _devices.clear()
    _devices[pid] = _Devices(maps)
    return maps


def _devices_of(pid: int) -> _Devices:
    if pid not in _devices:
        maps_of(pid)
    return _devices[pid]


def _is_in_device(pid: int, address: int, size: int) -> bool:
    devices = _devices_of(pid)
    if not devices.overlap(address, size):
        return False
    if time.monotonic() - devices.mapped_at > _DEVICE_STAYS_S:
        maps_of(pid)
    return _devices_of(pid).overlap(address, size)


class Memory:
    """One instant's view: small reads are served from cached pages.

    No read enters a device's mapping. process_vm_readv refuses most of those itself, but not CUDA's managed memory,
    where a stray pointer would make the driver move a page (open-gpu-kernel-modules 595.45.04, uvm.c). Docker 20.10's
    and containerd 1.6's seccomp profiles refuse that call, and gVisor of 2022 lacks it.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._pages: dict[int, bytes] = {}
        self._buffer = ctypes.create_string_buffer(PAGE)
        self._local, self._remote = _Vector(ctypes.addressof(self._buffer), PAGE), _Vector()
        self._file: _MemoryFile | None = None
        self._refusal: str | None = None

    def _falls_back(self) -> bool:
        """Switch to /proc/PID/mem if process_vm_readv has just been refused, and return whether that file is in use."""
        if ctypes.get_errno() in _REFUSED:
            try:
                self._file = _MemoryFile(self.pid)
            except ProcessLookupError:
                pass
            except OSError as error:
                self._refusal = error.strerror
        return self._file is not None

    def read_fresh(self, address: int, size: int) -> bytes:
        if not (PAGE <= address < 1 << 63 and 0 <= size <= _MOST_BYTES):
            raise Unreadable(address)
        if self._file or size > PAGE:
            return bytes(self.read_joined((address, size)))
        if _is_in_device(self.pid, address, size):
            raise Unreadable(address)
        # Making the arguments anew would cost more than the call.
        self._remote[0], self._remote[1] = address, size
        read = LIBC.process_vm_readv(self.pid, self._local, _ONE, self._remote, _ONE, _NO_FLAGS)
        if read == size:
            return self._buffer.raw[:size]
        if read < 0 and self._falls_back():
            return self.read_fresh(address, size)
        raise Unreadable(address)

    def read_joined(self, *pieces: tuple[int, int]) -> bytearray:
        """Return the pieces, each an address and a size, in one buffer. A copy would cost more than the read."""
        total = sum(size for _, size in pieces)
        if total > _MOST_BYTES or not all(PAGE <= address < 1 << 63 and size >= 0 for address, size in pieces):
            raise Unreadable(pieces[0][0])
        if any(_is_in_device(self.pid, *piece) for piece in pieces):
            raise Unreadable(pieces[0][0])
        buffer = bytearray(total)
        if total and self._read_pieces(buffer, 0, array.array("Q", itertools.chain(*pieces))) != total:
            raise Unreadable(pieces[0][0])
        return buffer

    def _read_pieces(self, buffer: bytearray, offset: int, pieces: "array.array[int]") -> int:
        """Return how many bytes were read. The kernel stops at the first piece that fails."""
        if self._file:
            view, position = memoryview(buffer), offset
            for address, size in zip(pieces[::2], pieces[1::2], strict=True):
                if not self._file.read_into(view[position : position + size], address):
                    break
                position += size
            return position - offset
        local = _Vector(ctypes.addressof(ctypes.c_char.from_buffer(buffer, offset)), len(buffer) - offset)
        remote, count = ctypes.c_void_p(pieces.buffer_info()[0]), ctypes.c_ulong(len(pieces) // 2)
        read: int = LIBC.process_vm_readv(self.pid, local, _ONE, remote, count, _NO_FLAGS)
        return self._read_pieces(buffer, offset, pieces) if read < 0 and self._falls_back() else max(read, 0)

    def gather(self, addresses: Sequence[int], size: int, offset: int = 0) -> bytes:
        """Return `size` bytes at `offset` from each address, a thousand per system call. Unmapped bytes are zeros."""
        if not 0 < size * len(addresses) <= _MOST_BYTES:
            return b""
        starts = [address + offset & (1 << 64) - 1 for address in addresses] if offset else addresses
        if _devices_of(self.pid).edges:
            starts = [0 if _is_in_device(self.pid, start, size) else start for start in starts]
        remote = array.array("Q", [size]) * (2 * len(addresses))
        remote[::2] = array.array("Q", starts)
        buffer, done = bytearray(size * len(addresses)), 0
        while done < len(addresses):
            pieces = remote[2 * done : 2 * (done + _IOV_MAX)]
            done += min(self._read_pieces(buffer, size * done, pieces) // size + 1, len(pieces) // 2)
        return bytes(buffer)

    def refusal(self) -> str | None:
        """Return why the kernel refuses both ways of reading, or None. It checks the right before the address."""
        self.gather([PAGE], 1)
        return self._refusal

    def is_read_as_a_file(self) -> bool:
        return not self.refusal() and self._file is not None

    def forget(self) -> None:
        """Drop the cached pages."""
        self._pages.clear()

    def _page(self, number: int) -> bytes:
        page = self._pages.get(number)
        if page is None:
            if len(self._pages) >= _MOST_CACHED_PAGES:
                self._pages.clear()
            page = self._pages[number] = self.read_fresh(number * PAGE, PAGE)
        return page

    def read(self, address: int, size: int) -> bytes:
        number, offset = address >> _PAGE_BITS, address & (PAGE - 1)
        if not 0 <= size <= PAGE:
            return self.read_fresh(address, size)
        data = (self._pages.get(number) or self._page(number))[offset : offset + size]
        return data if len(data) == size else data + self._page(number + 1)[: size - len(data)]

    def read_some(self, address: int, size: int) -> bytes:
        """Return up to `size` bytes: as many as are mapped."""
        parts = []
        end = address + size
        try:
            while address < end:
                parts.append(self.read(address, min(end - address, PAGE - address % PAGE)))
                address += len(parts[-1])
        except Unreadable:
            pass
        return b"".join(parts)

    def word(self, address: int) -> int:
        # By far the commonest read, so a cached page is used where it lies.
        page, offset = self._pages.get(address >> _PAGE_BITS), address & (PAGE - 1)
        if offset > PAGE - 8:
            page, offset = self.read(address, 8), 0
        elif page is None:
            page = self._page(address >> _PAGE_BITS)
        value: int = _WORD.unpack_from(page, offset)[0]
        return value

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}Q", self.read(address, 8 * count)) if count > 0 else ()

    def integer(self, address: int, size: int = 4) -> int:
        return int.from_bytes(self.read(address, size), "little", signed=True)

    def text(self, address: int, most: int = 256) -> str:
        """Return a C string, or as much of it as is mapped."""
        offset = address % PAGE
        try:
            text, ends, _ = self._page(address >> _PAGE_BITS)[offset : offset + most].partition(b"\0")
        except Unreadable:
            return ""
        if not ends:
            text += self.read_some(address + len(text), most - len(text)).partition(b"\0")[0]
        return text.decode(errors="backslashreplace")


class Maps:
    """/proc/PID/maps. A torch process has about a thousand lines, so each is parsed only when it is asked for."""

    def __init__(self, text: str) -> None:
        self._lines = text.split("\n")[:-1]
        self._last: Mapping | None = None
        self._containing: dict[str, list[Mapping]] = {}

    def _index(self, address: int) -> int:
        return bisect.bisect_right(self._lines, address, key=lambda line: int(line[: line.index("-")], 16)) - 1

    def at(self, address: int) -> Mapping | None:
        if self._last and self._last.start <= address < self._last.end:
            return self._last
        if (index := self._index(address)) < 0:
            return None
        mapping = self._last = _parse(self._lines[index])
        return mapping if address < mapping.end else None

    def containing(self, *words: str) -> list[Mapping]:
        for word in words:
            if word not in self._containing:
                self._containing[word] = self._search(word)
        return [mapping for word in words for mapping in self._containing[word]]

    def _search(self, word: str) -> list[Mapping]:
        # Most words are paths that the process has not mapped, which the list of its distinct paths shows sooner.
        if word.startswith("/") and word not in self._paths:
            return []
        return [_parse(line) for line in self._lines if word in line]

    @functools.cached_property
    def _paths(self) -> str:
        return "\n".join({line[line.find("/") :] for line in self._lines})

    def devices(self) -> list[Mapping]:
        return [mapping for mapping in self.containing("/dev/") if mapping.is_device]

    def thread_stacks(self) -> list[Mapping]:
        """Return the main thread's stack, and each private mapping that has a guard page right below it."""
        pairs = itertools.pairwise(self._lines)
        guarded = ((_parse(below), _parse(line)) for below, line in pairs if _GUARD in below and _PRIVATE in line)
        stacks = [
            stack for guard, stack in guarded if guard.end == stack.start and guard.end - guard.start <= _LARGEST_GUARD
        ]
        return [*self.containing("[stack]"), *stacks]

    def private_memory(self) -> list[Mapping]:
        return self.containing(_PRIVATE)

    def base_of(self, mapping: Mapping) -> Mapping | None:
        """Return the mapping that holds the start of the same file."""
        wanted = f" 00000000 {mapping.device} {mapping.inode} "
        before = reversed(self._lines[: self._index(mapping.start) + 1])
        return next((_parse(line) for line in before if wanted in line), None)


def _parse(line: str) -> Mapping:
    span, permissions, offset, device, inode, *path = line.split(None, 5)
    start, _, end = span.partition("-")
    return Mapping(int(start, 16), int(end, 16), permissions, int(offset, 16), device, int(inode), "".join(path))
