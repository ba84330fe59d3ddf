"""The watcher's own process, under `hangdoctor run` and Watchdog."""

import mmap
import os
import signal
import sys
import time

import msgspec

from hangdoctor.errors import TargetError
from hangdoctor.system.libc import name_process
from hangdoctor.watch import follower, heartbeats
from hangdoctor.watch.local_job import LocalJob
from hangdoctor.watch.response import Responder
from hangdoctor.watch.settings import Settings
from hangdoctor.watch.spawning import BEATS, CELL_BYTES, JOB, KILLING, PAUSES


class _Beats:
    what = "beat() was not called"

    def __init__(self, cells: "memoryview[int]") -> None:
        self._cells = cells

    def count(self) -> int | None:
        return self._cells[BEATS] or None


def main() -> None:
    name_process("hangdoctor-dog")
    # Slurm sends its warnings to every process of a job, and they are meant for the job.
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, frame: None)
    settings, parent = msgspec.json.decode(sys.argv[2], type=Settings), os.getppid()
    cells = memoryview(mmap.mmap(int(sys.argv[1]), CELL_BYTES)).cast("q")
    while not cells[JOB] and os.getppid() == parent:
        time.sleep(0.01)
    try:
        job = LocalJob([cells[JOB]], alone=True)
    except TargetError:
        return

    def before_kill() -> None:
        # A launcher that is told to end passes the signal on to all that it started.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        cells[KILLING] = 1

    signs = [*heartbeats.signs(settings, follower.tick_s(settings)), _Beats(cells)]
    follower.follow(
        follower.Follower(job, settings, Responder(settings), signs, before_kill, lambda: cells[PAUSES] > 0), settings
    )
