"""`hangdoctor check`: tries what attach needs on a process of our own."""

import os
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.model import Gap, Snapshot
from hangdoctor.model.phrases import counted
from hangdoctor.observe import context
from hangdoctor.observe.cpython import pyspy
from hangdoctor.observe.linux import permissions
from hangdoctor.observe.linux.containers import in_container
from hangdoctor.observe.probe import messages
from hangdoctor.observe.recorder import Options, record
from hangdoctor.system import procfs
from hangdoctor.system.libc import die_with_parent


class Check(NamedTuple):
    name: str
    passed: bool
    detail: str
    remedy: str | None = None
    needed: bool = False
    """Without it there are no stacks."""


def _trial() -> Snapshot:
    """Like a real job, the process is no child of the probes that read it."""
    command = [sys.executable, "-I", "-S", "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=die_with_parent) as child:
        try:
            assert child.stdout
            child.stdout.readline()
            return record([child.pid], Options(0))
        finally:
            child.kill()


def _passed_unless(gap: Gap | None, name: str, detail: str, remedy: str | None = None, needed: bool = False) -> Check:
    return (
        Check(name, False, gap.why, gap.remedy or remedy, needed) if gap else Check(name, True, detail, needed=needed)
    )


def checks() -> Iterator[Check]:
    trial, scope = _trial(), procfs.yama_scope()
    gaps = {gap.what: gap for gap in trial.gaps}
    denied = next((gap for gap in trial.gaps if gap.kind == "denied" and gap.pid), None)
    missing = None if trial.machine.py_spy else Gap("failed", "py-spy", "it was not found, or does not run")
    yield _passed_unless(
        missing or gaps.get(messages.PYTHON),
        "py-spy",
        f"{trial.machine.py_spy}, at {pyspy.find_py_spy()}",
        pyspy.INSTALL,
        True,
    )
    anything = permissions.may_trace_anything()
    yield _passed_unless(
        denied,
        "ptrace",
        "any process can be read" if anything else "your own processes can be read; another user's need sudo",
        needed=True,
    )
    if scope and not anything:
        yield Check("Yama", False, f"ptrace_scope is {scope}", permissions.ptrace_remedy())
    else:
        yield Check("Yama", True, "it is not in use" if scope is None else f"ptrace_scope is {scope}")
    if in_container():
        lacks = os.geteuid() == 0 and not anything
        yield Check(
            "container",
            not lacks,
            "it lacks SYS_PTRACE, so only root's own processes may be readable"
            if lacks
            else "only this container's processes are seen",
            permissions.ptrace_remedy() if lacks else None,
        )
    native = gaps.get(messages.NATIVE) or gaps.get(messages.RUNNING_NATIVE)
    if not denied:
        yield _passed_unless(
            native,
            "native stacks",
            "of blocked and of spinning threads",
            "a spinning thread's wait is then inferred; in Docker, --cap-add PERFMON allows perf events",
        )
    driver = trial.driver
    if driver and driver.stalled_call:
        yield Check(
            "NVML", False, f"{driver.stalled_call} did not return", "the driver is stuck: see `hangdoctor scan`"
        )
    elif driver and not driver.absent:
        yield Check("NVML", True, f"driver {driver.version}, {counted(len(driver.gpus), 'GPU')}")
        yield _passed_unless(gaps.get(context.KERNEL_LOG), "kernel log", "Xids can be read")
    else:
        yield Check(
            "NVML",
            False,
            (driver and driver.absent) or "it could not be asked",
            "all but the GPU readings work without it; a container needs --gpus all",
        )
