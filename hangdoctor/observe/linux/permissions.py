"""Why a process may not be traced, and what to type about it."""

import os
import shlex
import shutil
import sys

from hangdoctor.observe.linux.containers import in_container
from hangdoctor.system import procfs

_CAP_SYS_PTRACE = 19


def _has_ptrace(capability_set: str) -> bool:
    return bool(int(procfs.fields("/proc/self/status").get(capability_set, "0"), 16) >> _CAP_SYS_PTRACE & 1)


def may_trace_anything() -> bool:
    return _has_ptrace("CapEff") and procfs.yama_scope() != 3


def ptrace_remedy() -> str:
    if procfs.yama_scope() == 3:
        return "kernel.yama.ptrace_scope is 3, which forbids tracing until the next boot; set it to 1 and reboot"
    if not _has_ptrace("CapBnd") or (os.geteuid() == 0 and in_container()):
        return (
            "start the container with `--cap-add SYS_PTRACE`, or give the pod "
            "`securityContext: {capabilities: {add: [SYS_PTRACE]}}`, and run hangdoctor as root there"
        )
    installed = shutil.which("hangdoctor", path=os.path.dirname(sys.executable))
    sudo = f"run it as root: sudo {shlex.quote(installed) if installed else 'hangdoctor'} attach PID"
    if procfs.yama_scope() == 1:
        return f"{sudo}; or start the job with `hangdoctor run`; or `sudo sysctl kernel.yama.ptrace_scope=0`"
    return sudo
