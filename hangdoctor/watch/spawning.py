"""Starts the watcher's own process, and lets it read a job under Yama."""

import os

from hangdoctor.system import procfs, spawn

BEATS, PAUSES, KILLING, JOB = range(4)
"""The 64-bit cells of the memory that a watcher shares with whoever started it."""
CELL_BYTES = 32
KILLED_STATUS = 124


def python_command(module: str, *arguments: str) -> list[str]:
    return [*spawn.python_command(f"from {module} import main; main()"), *arguments]


def shared_cells() -> tuple[int, "memoryview[int]"]:
    import mmap

    fd = os.memfd_create("hangdoctor")
    os.ftruncate(fd, CELL_BYTES)
    return fd, memoryview(mmap.mmap(fd, CELL_BYTES)).cast("q")


def must_allow_ptrace() -> bool:
    """Under Yama's scope 1 a job must name its tracer. At 0 that is not needed, and at 2 and 3 it does not help."""
    return procfs.yama_scope() == 1
