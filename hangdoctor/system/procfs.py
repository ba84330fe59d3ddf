"""The files of /proc that never block, and the process table."""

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
    """Return the text, with bytes that are not UTF-8 as \\xNN. The usual surrogates would crash the JSON encoder."""
    return data.decode(errors="backslashreplace")


def encode(text: str) -> bytes:
    """Return the bytes that `decode` was given."""
    escaped = re.compile(rb"\\x([89a-f][0-9a-f])")
    return escaped.sub(lambda escape: bytes.fromhex(escape[1].decode()), text.encode(errors="surrogateescape"))


def read(path: str) -> str:
    """Return the file's text, or "" if it cannot be read."""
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
    """Return the fields of a file of `name: value` lines, such as status or fdinfo."""
    return {name: value.strip() for name, _, value in (line.partition(":") for line in read(path).split("\n"))}


class Stat(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    group: int
    session: int
    forked: bool
    """The process was forked, and has not run exec since."""
    user_s: float
    system_s: float
    threads: int
    started: int
    """The start, in ticks since boot. With the PID it identifies a process, although PIDs are reused."""
    resident_bytes: int
    processor: int
    wait_status: int
    """How a zombie ended, or the signal that stopped the process."""
    foreground_group: int
    """The process group that has its terminal, or -1."""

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
        int(row[21]) * os.sysconf("SC_PAGE_SIZE"), int(row[36]), int(row[49]), int(row[5]),
    )  # fmt: skip


class SchedulerCounts(NamedTuple):
    """These change only when the thread runs."""

    cpu_s: float
    queued_s: float
    runs: int


def scheduler_counts(pid: int, tid: int) -> SchedulerCounts | None:
    words = read(f"/proc/{pid}/task/{tid}/schedstat").split()
    if len(words) != 3 or words[2] == "0":
        return None
    return SchedulerCounts(int(words[0]) / 1e9, int(words[1]) / 1e9, int(words[2]))


def process_of(tid: int) -> int | None:
    """Return the PID of a thread's process. nvidia-smi and top may show a thread's id."""
    group = fields(f"/proc/{tid}/status").get("Tgid")
    return int(group) if group else None


def live_task(pid: int) -> int:
    """Return the id of a living thread, by which to read the process. A zombie leader has no maps, cmdline or fd."""
    for tid in (pid, *numbered_entries(f"/proc/{pid}/task")):
        if (thread := stat(pid, tid)) and thread.state not in "ZX":
            return tid
    return pid


def never_had_children(pid: int) -> bool:
    """Return whether the kernel shows that the process has no child, and has collected none."""
    row = read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if len(row) < 9:
        return False
    # A collected child's page faults are added to `cminflt`. gVisor counts none, not even the process's own.
    own_faults, faults_of_collected = row[7:9]
    if own_faults == "0" or faults_of_collected != "0":
        return False
    try:
        return not any(read_bytes(f"/proc/{pid}/task/{tid}/children") for tid in numbered_entries(f"/proc/{pid}/task"))
    except OSError:
        return False


def owner(pid: int) -> int | None:
    ids = fields(f"/proc/{pid}/status").get("Uid")
    return int(ids.split()[0]) if ids else None


def is_pending(pid: int, signal: int) -> bool:
    """Return whether the signal was sent to the process, and has not been delivered yet."""
    return bool(int(fields(f"/proc/{pid}/status").get("ShdPnd", "0"), 16) >> (signal - 1) & 1)


def open_paths(pid: int) -> Iterator[str]:
    return (link(f"/proc/{pid}/fd/{fd}") for fd in numbered_entries(f"/proc/{pid}/fd"))


def has_a_gpu_open(pid: int) -> bool:
    return any(path.startswith("/dev/nvidia") for path in open_paths(pid))


def file_position(pid: int, fd: int) -> int | None:
    """Return the descriptor's offset, from fdinfo, which cannot block as a stat can."""
    position = fields(f"/proc/{pid}/fdinfo/{fd}").get("pos")
    return int(position) if position else None


def yama_scope() -> int | None:
    """Return Yama's ptrace_scope, or None where the kernel has no Yama."""
    text = read("/proc/sys/kernel/yama/ptrace_scope").strip()
    return int(text) if text else None


class Table:
    """Every process, by its parent. /proc/PID/task/TID/children is absent on some kernels."""

    def __init__(self) -> None:
        self.stats = {process.pid: process for pid in numbered_entries("/proc") if (process := stat(pid))}
        self.children: dict[int, list[int]] = defaultdict(list)
        for process in self.stats.values():
            self.children[process.parent].append(process.pid)

    def family(self, pids: Iterable[int], without: Iterable[int] = ()) -> list[int]:
        """Return the processes and all their descendants, but for the branches that begin at `without`."""
        family = [pid for pid in dict.fromkeys(pids) if pid in self.stats]
        skipped = {*family, *without}
        for pid in family:
            family += [child for child in self.children.get(pid, ()) if child not in skipped]
        return family
