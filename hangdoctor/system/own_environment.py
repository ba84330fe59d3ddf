"""The environment that hangdoctor was started with, which `run` must hand to its job as it was."""

import contextlib
import functools
import os
import signal

from hangdoctor.system import procfs

# Set by the `hangdoctor` script.
_KEEPER = "_HANGDOCTOR_KEEPER"


def _take_from_keeper(pid: int) -> bytes:
    """Return the environment of the script's forked shell, and end the shell. Raise OSError if `pid` is no child."""
    os.waitpid(pid, os.WNOHANG)
    try:
        return procfs.read_bytes(f"/proc/{pid}/environ")
    finally:
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
            os.waitpid(pid, 0)


@functools.cache
def original_environment() -> dict[str, str]:
    """Return the variables before Python added LC_CTYPE (under the C locale) and the script's shell changed more."""
    try:
        block = _take_from_keeper(int(os.environ.pop(_KEEPER)))
    except (KeyError, ValueError, OSError):
        block = procfs.read_bytes("/proc/self/environ")
    entries = (os.fsdecode(entry).partition("=") for entry in block.split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals and name != _KEEPER}
