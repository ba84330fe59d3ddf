"""Starts the watcher's own process, and lets it read a job under Yama.

A job imports this with `Watchdog` on any system, so what needs Linux is imported where it is used.
"""

import enum

from hangdoctor.system import spawn

BEATS, PAUSES, PHASE, JOB, OUTCOME, WAITED_FOR, TOLD_TO_END, EXIT_STATUS = range(8)
"""The 64-bit cells of the memory that a watcher shares with whoever started it.

The starter sets OUTCOME when the job is over (after EXIT_STATUS, if known), and TOLD_TO_END on a signal such as Ctrl-C.
The watcher sets PHASE, and sets WAITED_FOR to the least outcome after which it has something left to do.
"""
ENDING, FAILED = 1, 2
CELL_BYTES = 64
KILLED_STATUS = 124
WATCHER_NAME = "hangdoctor-dog"
"""A watcher may descend from its job. Only this name keeps it, and its children, out of the job's captures."""


class Phase(enum.IntEnum):
    WATCHING = 0
    REPORTING = 1
    """The watcher writes a bundle, or tells the webhook or `--exec`."""
    KILLING = 2
    RESTARTING = 3
    """The watcher asks `run` to start the job again. `run` then sets JOB, and the phase back to WATCHING."""


def python_command(module: str, *arguments: str) -> list[str]:
    return [*spawn.python_command(f"from {module} import main; main()"), *arguments]


def shared_file(settings: bytes) -> int:
    """Return a file of the cells and then the settings, whose webhook URL must stay off command lines."""
    from hangdoctor.system.libc import memory_file

    fd = memory_file("hangdoctor")
    with open(fd, "wb", closefd=False) as file:
        file.write(bytes(CELL_BYTES) + settings)
    return fd


def open_cells(fd: int) -> tuple["memoryview[int]", bytes]:
    """Return the cells and the settings."""
    import mmap

    shared = mmap.mmap(fd, 0)
    return memoryview(shared)[:CELL_BYTES].cast("q"), shared[CELL_BYTES:]


def must_allow_ptrace() -> bool:
    """Return whether a job must name its tracer. Yama's scope 0 does not need that, and 2 and 3 ignore it."""
    from hangdoctor.system import procfs

    return procfs.yama_scope() == 1
