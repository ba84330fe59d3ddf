"""The start of the watcher's own process. What is done here must come before its imports, which take half a second."""

import signal
import sys

from hangdoctor.system.libc import name_process
from hangdoctor.watch.spawning import WATCHER_NAME


def ignore_the_jobs_signals() -> None:
    """Slurm sends its warnings to every process of a job. With SIG_IGN, `--exec` would inherit the setting."""
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, frame: None)


def watch(shared: int) -> None:
    from hangdoctor.watch.launch import watcher

    watcher.watch(shared)


def main() -> None:
    """Watch for a `Watchdog`. `hangdoctor run` forks its watcher, which so has its name from the start."""
    name_process(WATCHER_NAME)
    ignore_the_jobs_signals()
    watch(int(sys.argv[1]))
