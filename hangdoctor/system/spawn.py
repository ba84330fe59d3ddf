"""Starts the child processes in which probes run."""

import contextlib
import functools
import os
import subprocess
import sys
import zipimport
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.system.forked import Forked


class Program(NamedTuple):
    name: str
    """The process's name, of at most 15 characters."""
    module: str
    """What the process imports while it waits for its first probe."""
    folder: str | None = "/"
    """Where the process runs. None means our own working folder, which may be on a hung mount."""


Started = subprocess.Popen[bytes] | Forked

_spares: dict[Program, list[Forked]] = {}


def start(program: Program) -> Started:
    try:
        return _spares[program].pop()
    except LookupError:
        return _spawn(program)


@contextlib.contextmanager
def forked_early(*programs: Program) -> Iterator[None]:
    """Fork children for `start` to hand out. They share our imports, which are most of the cost of a start.

    Call it before any thread is started, since a fork copies the locks that other threads hold.
    """
    from hangdoctor.system import child_main  # it loads Linux's libc, and this module is imported on every system

    # A child reads the job's paths as UTF-8, which only a new interpreter can be told to do.
    if sys.getfilesystemencoding() == "utf-8":
        with contextlib.suppress(OSError):
            for program in programs:
                serve = functools.partial(child_main.serve, os.getpid(), program.name, program.module)
                _spares.setdefault(program, []).append(Forked(serve, program.folder))
    try:
        yield
    finally:
        for unused in (child for program in programs for child in _spares.pop(program, ())):
            unused.discard()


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
