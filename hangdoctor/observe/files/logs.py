"""The tails of the files that the job's standard output and error go to, and of a scheduler's status log."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from hangdoctor.formats.logs import ray_status
from hangdoctor.formats.text import screen_lines
from hangdoctor.knowledge import scheduler_rows
from hangdoctor.model import Log, PoolStatus, Process
from hangdoctor.observe.files.job_files import regular_file
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

_TAIL_BYTES = 64 << 10
_TAIL_LINES = 200
_STATUS_BYTES = 256 << 10
_MOST_LOGS = 256


class LogFile(NamedTuple):
    path: str
    pids: tuple[int, ...]
    fd: int


Positions = dict[LogFile, int | None]
"""Where each log was being written when the window began."""


def log_files(processes: Iterable[Process]) -> list[LogFile]:
    writers: dict[str, dict[int, int]] = {}
    for process in processes:
        if not (process.in_job and process.pid):
            continue
        for file in process.files:
            if file.kind == "file" and file.fd in (1, 2):
                writers.setdefault(file.path, {})[process.pid] = file.fd
    return [LogFile(path, tuple(fds), next(iter(fds.values()))) for path, fds in writers.items()][:_MOST_LOGS]


def write_position(log: LogFile) -> int | None:
    return procfs.file_position(procfs.live_task(log.pids[0]), log.fd)


def read_sizes(paths: list[str]) -> Iterator[tuple[str, int] | Operation]:
    yield Operation("the sizes of the job's logs")
    for path in paths:
        with contextlib.suppress(OSError):
            yield path, os.stat(procfs.encode(path)).st_size


def tail(file: BinaryIO, position: int, most_bytes: int, most_lines: int) -> tuple[tuple[str, ...], int]:
    """Return the file's last lines, and how many of them begin after `position`."""
    start = file.seek(max(0, file.seek(0, os.SEEK_END) - most_bytes))
    data = file.read(most_bytes)
    # A line that was cut may have lost the words that mark a secret in it.
    lines = screen_lines(procfs.decode(data))[1 if start else 0 :][-most_lines:]
    return tuple(lines), min(len(lines), len(screen_lines(procfs.decode(data[max(0, position - start) :]))))


def read_logs(logs: Positions) -> Iterator[Log | Operation]:
    for log, began_at in logs.items():
        yield Operation(log.path)
        pid = log.pids[0]
        with contextlib.suppress(OSError):
            with regular_file(pid, os.readlink(f"/proc/{procfs.live_task(pid)}/fd/{log.fd}")) as file:
                lines, new_lines = tail(file, began_at or 0, _TAIL_BYTES, _TAIL_LINES)
            if write_position(log) == began_at:
                new_lines = 0
            yield Log(log.path, lines, log.pids, new_lines=None if began_at is None else new_lines)


def status_files(processes: Iterable[Process]) -> dict[str, int]:
    """Return the path of each status log, with a process in whose view of the file system it lies."""
    pids = {}
    for process in processes:
        if not (process.pool and process.pid):
            continue
        place = scheduler_rows.place_of(process.command, [file.path for file in process.files])
        if place and (scheduler := scheduler_rows.pool_named(place.member.pool)) and scheduler.status_file:
            pids[os.path.join(place.folder, scheduler.status_file)] = process.pid
    return pids


def read_statuses(files: dict[str, int]) -> Iterator[PoolStatus | Operation]:
    """Yield a scheduler's account of its resources and of the work that it has not placed. It logs that anyway."""
    for path, pid in files.items():
        yield Operation(path)
        with contextlib.suppress(OSError):
            with regular_file(pid, path) as file:
                written = os.fstat(file.fileno())
                file.seek(max(0, written.st_size - _STATUS_BYTES))
                text = procfs.decode(file.read(_STATUS_BYTES))
            if status := ray_status.parse(text, round(time.time() - written.st_mtime, 1)):
                yield status
