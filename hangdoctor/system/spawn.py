"""Starts the child processes in which probes run."""

import contextlib
import os
import subprocess
import sys
import zipimport
from collections.abc import Iterator
from typing import NamedTuple


class Program(NamedTuple):
    name: str
    """The process's name, of at most 15 characters."""
    module: str
    """What the process imports while it waits for its first probe."""
    folder: str | None = "/"
    """Where the process runs. None means our own working folder, which may be on a hung mount."""


_spares: dict[Program, list["subprocess.Popen[bytes]"]] = {}


def start(program: Program) -> "subprocess.Popen[bytes]":
    try:
        return _spares[program].pop()
    except LookupError:
        return _spawn(program)


@contextlib.contextmanager
def started_early(*programs: Program) -> Iterator[None]:
    """Start children for `start` to hand out, so that their start-up overlaps the caller's."""
    with contextlib.suppress(OSError):
        for program in programs:
            _spares.setdefault(program, []).append(_spawn(program))
    try:
        yield
    finally:
        for unused in (child for program in programs for child in _spares.pop(program, ())):
            unused.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                unused.wait(1)


def python_command(code: str, *flags: str) -> list[str]:
    """Return a command that runs `code` on our own import path, without the job's PYTHONPATH or folder."""
    paths = [os.path.dirname(os.path.dirname(os.path.dirname(__file__))), *filter(os.path.isabs, sys.path)]
    # A collector that was sent to a host leaves nothing there, not even bytecode beside Python's own library.
    if isinstance(__spec__.loader, zipimport.zipimporter):
        flags += ("-B",)
    return [sys.executable, "-I", "-S", *flags, "-c", f"import sys; sys.path[:] = {paths!r}; {code}"]


def _spawn(program: Program) -> "subprocess.Popen[bytes]":
    name, module, folder = program
    code = f"from hangdoctor.system.child_main import serve; serve({os.getpid()}, {name!r}, {module!r})"
    # A new session keeps Ctrl-Z away from the child. It must not hold our output, or ssh and srun would wait for it.
    return subprocess.Popen(
        python_command(code, "-X", "utf8"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        cwd=folder,
        start_new_session=True,
    )
