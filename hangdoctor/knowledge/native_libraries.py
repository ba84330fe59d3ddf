"""Which native library a thread waits in."""

import re

from hangdoctor.model import Stack

# These only carry out a wait for their caller.
_RUNTIMES = re.compile(r"lib(c|pthread|stdc\+\+|c\+\+(abi)?|gcc_s)[-.]|ld-|\[")
# From these on, the caller is Python code.
_INTERPRETER = re.compile(r"(lib)?python|libffi|_ctypes|_cffi_backend")
# A version, an ABI tag, and the hash that auditwheel adds to a library that it copies into a wheel.
_SUFFIXES = re.compile(r"(-[0-9a-f]{8})*(\.(cpython-[\w-]+|abi3))?\.so[\d.]*$")


def waiting_library(native: Stack) -> str | None:
    """Return the short name of the library that made a native stack's wait, or None if Python code made it."""
    for frame in native:
        if not frame.library or _RUNTIMES.match(frame.library):
            continue
        is_python = _INTERPRETER.match(frame.library) or frame.function.startswith(("Py", "_Py"))
        return None if is_python else _SUFFIXES.sub("", frame.library)
    return None
