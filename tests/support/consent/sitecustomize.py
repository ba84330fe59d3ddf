"""Lets hangdoctor read a test's job under Yama's ptrace_scope 1, Ubuntu's default, without root.

There only a process's ancestors may read it, unless it names a reader. Each Python of the job loads this file, on 3.8
or later, and names the test's process. That covers its descendants too, and so the hangdoctor that the test starts.
"""

import ctypes
import functools
import os
import subprocess

_PR_SET_PTRACER = 0x59616D61
_READER = ctypes.c_ulong(int(os.environ["TEST_READER"]))
_prctl = ctypes.CDLL(None).prctl


def _consent():
    _prctl(_PR_SET_PTRACER, _READER, 0, 0, 0)


_consent()
# The kernel keeps the consent across exec(), but does not pass it on to a child.
os.register_at_fork(after_in_child=_consent)
subprocess.Popen.__init__ = functools.partialmethod(subprocess.Popen.__init__, preexec_fn=_consent)
