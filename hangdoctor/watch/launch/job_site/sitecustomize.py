"""Lets one process, and its descendants, read this one under Yama's ptrace_scope 1.

`hangdoctor run` has every Python of the job load this file as `sitecustomize`, so it runs on 3.8 and imports
nothing of hangdoctor's.
"""

import contextlib
import os
import sys

_PR_SET_PTRACER = 0x59616D61


def allow_reading_by(pid: int) -> None:
    import ctypes

    def allow() -> None:
        prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)

    prctl = ctypes.CDLL(None).prctl
    allow()
    # The kernel does not pass the permission on to a forked child.
    os.register_at_fork(after_in_child=allow)


def _load_the_real_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


if __name__ == "sitecustomize":
    with contextlib.suppress(Exception):  # an interpreter without ctypes runs the job all the same
        allow_reading_by(int(os.environ["HANGDOCTOR_WATCHER"]))
    _load_the_real_sitecustomize()
