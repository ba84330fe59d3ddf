"""What a job leaves when it dies: the ends of its logs, and the dumps that torch writes at a timeout."""

import contextlib
import glob
import os
import stat
import time
from collections.abc import Iterator
from typing import BinaryIO

from hangdoctor.formats.collectives.flight_recorder import parse_flight_record
from hangdoctor.model import FlightRecord, Log
from hangdoctor.observe.collectives.dump_owners import Member, reasons_to_skip
from hangdoctor.observe.collectives.flight_recorder import MOST_DUMP_BYTES
from hangdoctor.observe.files.logs import tail
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

# The first timeout is followed by every rank's traceback, and then by the launcher's.
_TAIL_BYTES, _TAIL_LINES = 512 << 10, 2000


@contextlib.contextmanager
def _own_file(path: str, user: int | None) -> Iterator[BinaryIO]:
    """Open a regular file. Root opens only what the job's user owns, since no process is left to open it as."""
    handle = os.open(procfs.encode(path), os.O_PATH)
    try:
        status = os.fstat(handle)
        is_forbidden = os.geteuid() == 0 and user not in (0, status.st_uid)
        if is_forbidden or not stat.S_ISREG(status.st_mode):
            raise PermissionError(path)
        with open(f"/proc/self/fd/{handle}", "rb") as file:
            yield file
    finally:
        os.close(handle)


def read_logs(logs: list[Log], sizes: dict[str, int], user: int | None) -> Iterator[Log | Operation]:
    """Yield the end of each log. Lines beyond `sizes`, from when the job was last healthy, count as new."""
    for log in logs:
        yield Operation(log.name)
        with contextlib.suppress(OSError), _own_file(log.name, user) as file:
            lines, new_lines = tail(file, sizes.get(log.name, 0), _TAIL_BYTES, _TAIL_LINES)
            yield Log(log.name, lines, log.pids, new_lines=new_lines)


def read_dumps(
    prefixes: set[str], members: list[Member], since: float, user: int | None
) -> Iterator[FlightRecord | Operation]:
    records, now = list[FlightRecord](), time.time()
    yield Operation("Flight Recorder dumps")
    for path in sorted(path for prefix in prefixes for path in glob.glob(f"{glob.escape(prefix)}[0-9]*")):
        yield Operation(path, 2)
        with contextlib.suppress(OSError), _own_file(path, user) as file:
            if os.fstat(file.fileno()).st_mtime >= since:
                records += filter(None, [parse_flight_record(path, file.read(MOST_DUMP_BYTES), int(now * 1e9))])
    # The records that were read from memory are older than the dumps, and so cannot vouch for them.
    rejected = reasons_to_skip(records, [member._replace(in_memory=()) for member in members], {}, now)
    yield from (record for record in records if record.source not in rejected)
