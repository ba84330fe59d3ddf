"""A scheduler's account of its resources and of the work that it has not placed, from the log that it keeps anyway."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator

from hangdoctor.formats.logs import ray_status
from hangdoctor.knowledge import scheduler_rows
from hangdoctor.model import PoolStatus, Process
from hangdoctor.observe.files.job_files import regular_file
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

_TAIL_BYTES = 256 << 10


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
    for path, pid in files.items():
        yield Operation(f"reading {path}")
        with contextlib.suppress(OSError):
            with regular_file(pid, path) as file:
                written = os.fstat(file.fileno())
                file.seek(max(0, written.st_size - _TAIL_BYTES))
                text = procfs.decode(file.read(_TAIL_BYTES))
            if status := ray_status.parse(text, round(time.time() - written.st_mtime, 1)):
                yield status
