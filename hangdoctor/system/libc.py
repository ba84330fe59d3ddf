"""The calls into libc that Python does not wrap."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_MFD_CLOEXEC = 1

LIBC = ctypes.CDLL(None, use_errno=True)


def last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def die_with_parent() -> None:
    LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def terminate_with_parent() -> None:
    """Ask for SIGTERM when the parent ends. With SIGKILL, a launcher could not end what it has started."""
    LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)


def name_process(name: str) -> None:
    """Set this process's name, by which hangdoctor's own processes are told from the job's."""
    LIBC.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def outlive_parent() -> None:
    LIBC.prctl(_PR_SET_PDEATHSIG, 0, 0, 0, 0)


def memory_file(name: str) -> int:
    """Return the descriptor of a new file in memory. conda's Python, built for an old glibc, has no os.memfd_create."""
    if (fd := int(LIBC.memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        raise last_error()
    return fd
