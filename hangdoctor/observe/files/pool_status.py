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
from hangdoctor.system.child_main import Step

_TAIL_BYTES = 256 << 10


def status_files(processes: Iterable[Process]) -> dict[str, int]:
    """Each with a process in whose view of the file system it lies."""
    found = {}
    for process in processes:
        place = (
            scheduler_rows.place_of(process.command, [file.path for file in process.files]) if process.pool else None
        )
        if place and process.pid and (pool := scheduler_rows.pool_named(place.member.pool)) and pool.status_file:
            found[os.path.join(place.folder, pool.status_file)] = process.pid
    return found


def read_statuses(files: dict[str, int]) -> Iterator[PoolStatus | Step]:
    for path, pid in files.items():
        yield Step(f"reading {path}")
        with contextlib.suppress(OSError):
            with regular_file(pid, path) as file:
                written = os.fstat(file.fileno())
                file.seek(max(0, written.st_size - _TAIL_BYTES))
                text = procfs.decode(file.read(_TAIL_BYTES))
            if status := ray_status.parse(text, round(time.time() - written.st_mtime, 1)):
                yield status
