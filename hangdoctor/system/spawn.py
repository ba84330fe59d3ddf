"""Starts the child processes in which probes run."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

READER = ("hangdoctor-read", "hangdoctor.observe.probe.sampling")
"""The name of the child that reads processes, and the module that it loads first."""

_spares: list["subprocess.Popen[bytes]"] = []


def start(name: str, module: str) -> "subprocess.Popen[bytes]":
    with contextlib.suppress(IndexError):
        if (name, module) == READER:
            return _spares.pop()
    return _spawn(name, module)


@contextlib.contextmanager
def spare_readers(count: int) -> Iterator[None]:
    """They start up while the caller does."""
    with contextlib.suppress(OSError):
        _spares.extend(_spawn(*READER) for _ in range(count))
    try:
        yield
    finally:
        while _spares:
            (unused := _spares.pop()).kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                unused.wait(1)


def python_command(program: str, *flags: str) -> list[str]:
    """Runs `program` on our own import path: whatever the job has put in PYTHONPATH or its folder is kept out."""
    paths = [os.path.dirname(os.path.dirname(os.path.dirname(__file__))), *filter(os.path.isabs, sys.path)]
    return [sys.executable, "-I", "-S", *flags, "-c", f"import sys; sys.path[:] = {paths!r}; {program}"]


def _spawn(name: str, module: str) -> "subprocess.Popen[bytes]":
    program = f"import {module}; from hangdoctor.system.child_main import serve; serve({os.getpid()}, {name!r})"
    # Its own session keeps Ctrl-Z away from it. It has none of our output, for which ssh and srun would wait.
    return subprocess.Popen(
        python_command(program, "-X", "utf8"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        cwd="/",
        start_new_session=True,
    )
