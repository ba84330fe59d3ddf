"""The files of /proc that never block, and the process table."""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

TICKS = os.sysconf("SC_CLK_TCK")
_PF_FORKNOEXEC = 0x40


def read_bytes(path: str, most: int = 1 << 26) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        parts, size = [], 0
        while size < most and (part := os.read(fd, 1 << 16)):
            parts.append(part)
            size += len(part)
        return b"".join(parts)
    finally:
        os.close(fd)


def decode(data: bytes) -> str:
    """Bytes that are not UTF-8 stay visible as \\xNN; the usual surrogates would crash the JSON encoder."""
    return data.decode(errors="backslashreplace")


def encode(text: str) -> bytes:
    """The inverse of `decode`."""
    escaped = re.compile(rb"\\x([89a-f][0-9a-f])")
    return escaped.sub(lambda found: bytes.fromhex(found[1].decode()), text.encode(errors="surrogateescape"))


def read(path: str) -> str:
    """Empty where it cannot be read."""
    try:
        return decode(read_bytes(path))
    except OSError:
        return ""


def link(path: str) -> str:
    try:
        return decode(os.readlink(os.fsencode(path)))
    except OSError:
        return ""


def numbered_entries(path: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(path) if name.isdigit())
    except OSError:
        return []


def fields(path: str) -> dict[str, str]:
    """A file of `name: value` lines, such as status or fdinfo."""
    return {name: value.strip() for name, _, value in (line.partition(":") for line in read(path).split("\n"))}


class Stat(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    group: int
    session: int
    forked: bool
    """It was forked, and has not run exec since."""
    user_s: float
    system_s: float
    threads: int
    started: int
    """In ticks since boot. With the PID it identifies a process, although PIDs are reused."""
    resident_bytes: int
    processor: int
    wait_status: int

    @property
    def age_s(self) -> float:
        return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - self.started / TICKS)

    @property
    def ended(self) -> bool:
        return self.state in "ZX" and self.threads <= 1


def stat(pid: int, tid: int | None = None) -> Stat | None:
    head, _, tail = read(f"/proc/{pid}/task/{tid}/stat" if tid else f"/proc/{pid}/stat").rpartition(")")
    row = tail.split()
    if len(row) < 50:
        return None
    return Stat(
        tid or pid, head.partition("(")[2], row[0], int(row[1]), int(row[2]), int(row[3]),
        bool(int(row[6]) & _PF_FORKNOEXEC), int(row[11]) / TICKS, int(row[12]) / TICKS, int(row[17]), int(row[19]),
        int(row[21]) * os.sysconf("SC_PAGE_SIZE"), int(row[36]), int(row[49]),
    )  # fmt: skip


def process_of(tid: int) -> int | None:
    """nvidia-smi and top may show a thread's id."""
    group = fields(f"/proc/{tid}/status").get("Tgid")
    return int(group) if group else None


def live_task(pid: int) -> int:
    """A zombie leader's own maps, cmdline and fd are empty; a live thread's are not."""
    for tid in (pid, *numbered_entries(f"/proc/{pid}/task")):
        if (found := stat(pid, tid)) and found.state not in "ZX":
            return tid
    return pid


def owner(pid: int) -> int | None:
    ids = fields(f"/proc/{pid}/status").get("Uid")
    return int(ids.split()[0]) if ids else None


def read_and_written(pid: int, tid: int) -> tuple[int, int] | None:
    with contextlib.suppress(IndexError):
        words = read(f"/proc/{pid}/task/{tid}/io").split()
        return int(words[1]), int(words[3])
    return None


def is_pending(pid: int, signal: int) -> bool:
    """Whether the signal was sent to the process, and has not been delivered yet."""
    return bool(int(fields(f"/proc/{pid}/status").get("ShdPnd", "0"), 16) >> (signal - 1) & 1)


def open_paths(pid: int) -> Iterator[str]:
    return (link(f"/proc/{pid}/fd/{fd}") for fd in numbered_entries(f"/proc/{pid}/fd"))


def file_position(pid: int, fd: int) -> int | None:
    """From fdinfo, which cannot block as a stat can."""
    position = fields(f"/proc/{pid}/fdinfo/{fd}").get("pos")
    return int(position) if position else None


def yama_scope() -> int | None:
    """None where the kernel has no Yama."""
    text = read("/proc/sys/kernel/yama/ptrace_scope").strip()
    return int(text) if text else None


class Table:
    """Every process, by its parent. /proc/PID/task/TID/children is absent on some kernels."""

    def __init__(self) -> None:
        self.stats = {found.pid: found for pid in numbered_entries("/proc") if (found := stat(pid))}
        self.children: dict[int, list[int]] = defaultdict(list)
        for found in self.stats.values():
            self.children[found.parent].append(found.pid)

    def family(self, pids: Iterable[int], without: Iterable[int] = ()) -> list[int]:
        """These and all their descendants."""
        skipped = set(without)
        found = [pid for pid in dict.fromkeys(pids) if pid in self.stats]
        seen = set(found)
        for pid in found:
            for child in self.children.get(pid, ()):
                if child not in seen and child not in skipped:
                    seen.add(child)
                    found.append(child)
        return found
