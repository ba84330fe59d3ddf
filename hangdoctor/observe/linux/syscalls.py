"""The system call that a thread is blocked in: its name, and the files, child or timeout among its arguments."""

import contextlib
import os
import select
import struct
import time
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.model import SystemCall
from hangdoctor.observe.arch import PROCESSOR
from hangdoctor.observe.linux.descriptors import Descriptors
from hangdoctor.observe.memory.reader import Memory, Unreadable

_WRITES = {"write", "pwrite", "writev", "sendto", "sendmsg", "sendfile"}
_ON_A_DESCRIPTOR = _WRITES | {
    "read", "pread", "readv", "recvfrom", "recvmsg", "connect", "accept", "accept4", "ioctl", "flock", "fcntl",
    "fsync", "fdatasync", "getdents", "fstat", "close", "copy_file_range",
}  # fmt: skip
_ON_A_PATH = {"open", "stat", "lstat", "access", "statfs", "rename", "mkdir", "unlink"}
_ON_A_RELATIVE_PATH = {"openat", "fstatat", "statx", "faccessat", "mkdirat", "unlinkat", "renameat"}
_TIMEOUT_ARGUMENT = {"futex": 3, "nanosleep": 0, "clock_nanosleep": 2, "select": 4, "pselect": 4, "ppoll": 2}
_IS_TIMED = {"sleep": True, "wait4": False, "waitid": False, "flock": False, "pause": False}
_MOST_WATCHED = 64
_FUTEX_WAIT_BITSET, _FUTEX_REALTIME = 9, 256


class Futex(NamedTuple):
    address: int
    command: int
    value: int
    timed: bool
    sp: int


class RawCall(NamedTuple):
    name: str
    arguments: tuple[int, ...]
    sp: int
    pc: int

    def futex(self) -> Futex | None:
        if self.name != "futex":
            return None
        address, operation, value, timeout = self.arguments[:4]
        return Futex(address, operation & 0x7F, value & 0xFFFFFFFF, bool(timeout), self.sp)


def parse(text: str, wchan: str) -> RawCall | None:
    """Return the call that /proc/TID/syscall shows, or None for a running thread."""
    words = text.split()
    if len(words) < 3:
        return None
    *arguments, sp, pc = (int(word, 16) for word in words[1:])
    name = PROCESSOR.system_calls.get(int(words[0]), f"system call {words[0]}") if arguments else "page fault"
    if name == "restart_syscall":
        # A timed call that a debugger or stop signal interrupted resumes under this name, with its arguments.
        name = next((call for call in ("futex", "poll") if call in wchan), "sleep")
    elif name == "ppoll" and not any(arguments[1:3]):
        name = "pause"  # as glibc does it on aarch64, which lacks that call
    return RawCall(name, tuple(arguments), sp, pc)


def _signed(value: int) -> int:
    return (value & 0x7FFFFFFF) - (value & 0x80000000)


def _watched(call: RawCall, memory: Memory, descriptors: Descriptors) -> tuple[list[int], bool]:
    """Return the descriptors of a poll, select or epoll, and whether the call waits only to write."""
    first, second, third = call.arguments[:3]
    if call.name.startswith("epoll"):
        return descriptors.watched_by(_signed(first)), False
    if call.name.endswith("poll"):
        rows = list(struct.iter_unpack("<ih2x", memory.read(first, 8 * min(second, _MOST_WATCHED)))) if second else []
        return [fd for fd, _ in rows], bool(rows) and all(not events & select.POLLIN for _, events in rows)
    count = min(max(_signed(first), 0), 4096)
    fd_sets = (memory.read(address, (count + 7) // 8) if address else b"" for address in (second, third))
    reads, writes = (int.from_bytes(fd_set, "little") for fd_set in fd_sets)
    return [fd for fd in range(count) if (reads | writes) >> fd & 1], bool(writes) and not reads


def _timeout(call: RawCall, memory: Memory, asleep_s: float) -> tuple[bool | None, float | None]:
    """Return whether the call has a timeout (None if that is unknown), and in how many seconds it expires."""
    name, arguments = call.name, call.arguments
    if name in ("poll", "epoll_wait", "epoll_pwait"):
        milliseconds = _signed(arguments[2 if name == "poll" else 3])
        return (True, milliseconds / 1000 - asleep_s) if milliseconds >= 0 else (False, None)
    if (position := _TIMEOUT_ARGUMENT.get(name)) is None:
        return _IS_TIMED.get(name), None
    if not arguments[position]:
        return False, None
    whole, part = struct.unpack("<qq", memory.read(arguments[position], 16))
    seconds = whole + part * (1e-6 if name == "select" else 1e-9)
    if name == "futex" and arguments[1] & 0x7F == _FUTEX_WAIT_BITSET:
        return True, seconds - (time.time() if arguments[1] & _FUTEX_REALTIME else time.monotonic())
    if name == "clock_nanosleep" and arguments[1] & 1:
        return True, seconds - (time.monotonic() if arguments[0] else time.time())
    return True, seconds - asleep_s


def _with_subject(call: RawCall, memory: Memory, descriptors: Descriptors, wchan: str) -> SystemCall:
    """Return the call with the files or the child that it waits on."""
    name, arguments = call.name, call.arguments
    if name in _ON_A_DESCRIPTOR and (file := descriptors.describe(_signed(arguments[0]))):
        is_fifo = file.kind == "file" and "pipe" in wchan
        return SystemCall(name, files=(replace(file, kind="fifo") if is_fifo else file,), writing=name in _WRITES)
    if name in _ON_A_PATH | _ON_A_RELATIVE_PATH:
        is_relative = name in _ON_A_RELATIVE_PATH
        path = memory.text(arguments[1 if is_relative else 0], 1024)
        base = descriptors.describe(_signed(arguments[0])) if is_relative else None
        if base and not path.startswith("/"):
            path = f"{base.path}/{path}"
        return SystemCall(name, files=(descriptors.at_path(path),) if path else ())
    if "poll" in name or "select" in name:
        fds, writing = _watched(call, memory, descriptors)
        files = filter(None, map(descriptors.describe, fds[:_MOST_WATCHED]))
        return SystemCall(name, files=tuple(files), writing=writing)
    if name == "wait4" or (name == "waitid" and arguments[0] == os.P_PID):
        child = _signed(arguments[1 if name == "waitid" else 0])
        return SystemCall(name, child=child if child > 0 else None)
    return SystemCall(name, writing=name in _WRITES)


def describe(call: RawCall, memory: Memory, descriptors: Descriptors, wchan: str, asleep_s: float) -> SystemCall:
    described = SystemCall(call.name, writing=call.name in _WRITES)
    with contextlib.suppress(Unreadable):
        described = _with_subject(call, memory, descriptors, wchan)
        timed, expires_s = _timeout(call, memory, asleep_s)
        return replace(described, timed=timed, expires_s=None if expires_s is None else round(max(0, expires_s), 3))
    return described
