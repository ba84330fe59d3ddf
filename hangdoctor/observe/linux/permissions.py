"""Why a process may not be read, and what to type about it."""

import os
import shlex
import shutil
import sys

from hangdoctor.observe.memory.reader import Memory
from hangdoctor.system import procfs

_CAP_SYS_PTRACE, _CAP_PERFMON = 19, 38
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"


def sees_every_process() -> bool:
    return procfs.link("/proc/self/ns/pid") == _INITIAL_PID_NAMESPACE


def in_container() -> bool:
    return not sees_every_process() or os.path.exists("/.dockerenv") or "KUBERNETES_SERVICE_HOST" in os.environ


def _has(capability: int, capability_set: str) -> bool:
    return bool(int(procfs.fields("/proc/self/status").get(capability_set, "0"), 16) >> capability & 1)


def may_trace_anything() -> bool:
    return _has(_CAP_SYS_PTRACE, "CapEff") and procfs.yama_scope() != 3


def ptrace_remedy(owner: int | None = None) -> str:
    """Return what to do about a process that could not be read. `owner` is that process's user."""
    scope = procfs.yama_scope()
    if scope == 3:
        return "kernel.yama.ptrace_scope is 3, which forbids tracing until the next boot; set it to 1 and reboot"
    if may_trace_anything():
        return "run hangdoctor on the host: it has SYS_PTRACE here, so AppArmor, SELinux or a user namespace blocks it"
    is_anothers = owner not in (None, os.geteuid())
    with_run = "; or start the job with `hangdoctor run`" if scope == 1 else ""
    if not _has(_CAP_SYS_PTRACE, "CapBnd") or (os.geteuid() == 0 and in_container()):
        as_owner = ""
        if is_anothers and not scope:  # the only remedy without a restart, which would end the hang
            as_owner = f"run hangdoctor as the job's user (`docker exec -u {owner}`); or "
        return (
            f"{as_owner}start the container with `--cap-add SYS_PTRACE`, or give the pod "
            f"`securityContext: {{capabilities: {{add: [SYS_PTRACE]}}}}`, and run hangdoctor as root there{with_run}"
        )
    installed = shutil.which("hangdoctor", path=os.path.dirname(sys.executable))
    sudo = f"run it as root: sudo {shlex.quote(installed) if installed else 'hangdoctor'} attach PID"
    sudo += " (in a container: `docker exec -u 0`)" if in_container() else ""
    return f"{sudo}{with_run}; or `sudo sysctl kernel.yama.ptrace_scope=0`" if scope == 1 else sudo


def perf_remedy() -> str | None:
    """Return how to allow perf events. Docker's seccomp profile honours PERFMON from 23.0 (moby/moby#43988)."""
    if not os.path.exists("/proc/sys/kernel/perf_event_paranoid"):
        return None
    if not in_container():
        return "run it as root, or `sudo sysctl kernel.perf_event_paranoid=2`" if os.geteuid() else None
    if _has(_CAP_PERFMON, "CapEff") or Memory(os.getpid()).is_read_as_a_file():
        return "allow perf_event_open in the seccomp profile; before Docker 23, it is blocked even with PERFMON"
    if _has(_CAP_PERFMON, "CapBnd") and os.geteuid():
        return "run hangdoctor as root in this container"
    return "start the container with `--cap-add PERFMON` (Docker 23 or later)"
