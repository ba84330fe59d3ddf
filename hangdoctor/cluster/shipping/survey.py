"""Runs on a host, alone, and describes the Python that runs it. It must also work on 3.6, to say what is newer."""

import contextlib
import errno
import glob
import importlib.util
import json
import os
import re
import signal
import sys
import sysconfig

_MFD_CLOEXEC, _MFD_EXEC = 0x1, 0x10


def _obstacle() -> str:
    try:
        for name in ("ctypes", "zlib"):
            importlib.import_module(name)
    except ImportError:
        return "has no module " + name
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(15, b"hangdoctor-node", 0, 0, 0)
    if not hasattr(libc, "memfd_create"):
        return "has a libc without memfd_create"
    # Linux before 6.3 does not know MFD_EXEC.
    if libc.memfd_create(b"hangdoctor", _MFD_CLOEXEC | _MFD_EXEC) >= 0 or ctypes.get_errno() == errno.EINVAL:
        return ""
    if ctypes.get_errno() == errno.EACCES:
        return "may not run programs from memory (vm.memfd_noexec is 2)"
    return "may not call memfd_create (" + os.strerror(ctypes.get_errno()) + ")"


def _running_programs() -> "list[str]":
    """Return what our own user runs, in our own mounts: nobody else may choose a program for us to run."""
    programs = []
    for process in glob.glob("/proc/[0-9]*"):
        with contextlib.suppress(OSError):
            same_mounts = os.readlink(process + "/ns/mnt") == os.readlink("/proc/self/ns/mnt")
            if same_mounts and os.stat(process).st_uid == os.geteuid():
                programs.append(os.readlink(process + "/exe"))
    return programs


def _other_pythons() -> "list[str]":
    """Return the host's other Pythons. A job's is often in an environment that is not on a login's PATH."""
    on_path = [path for folder in os.get_exec_path() for path in sorted(glob.glob(folder + "/python3*"))]
    names = [path for path in _running_programs() + on_path if re.fullmatch(r"/[\w/.+-]*/python(3(\.1\dt?)?)?", path)]
    by_file = {os.path.realpath(path): path for path in names}
    return [path for file, path in by_file.items() if file != os.path.realpath(sys.executable)][:6]


def _glibc() -> int:
    with contextlib.suppress(ValueError, OSError):
        return int((os.confstr("CS_GNU_LIBC_VERSION") or ".0").split(".")[1])
    return 0


def main() -> None:
    # The caller may be gone by the time that a hung mount answers.
    signal.alarm(30)
    obstacle, version = _obstacle(), sys.version_info[:2]
    if sys.implementation.name != "cpython" or sys.maxsize < 1 << 32:
        obstacle = "is not a 64-bit CPython"
    if version < (3, 10):
        obstacle = "is older than 3.10"
    description = {
        "version": version,
        "abi_flags": "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else "",
        "machine": os.uname().machine,
        "glibc": _glibc(),
        "magic": importlib.util.MAGIC_NUMBER.hex(),
        "obstacle": obstacle,
        "others": _other_pythons() if obstacle else [],
    }
    print("hangdoctor:python", json.dumps(description))
