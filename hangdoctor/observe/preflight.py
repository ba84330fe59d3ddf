"""`hangdoctor check`: tries what attach needs on a process of our own. An ability passes only by what was read."""

import os
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.model import Gap, Snapshot, ThreadSample
from hangdoctor.observe.cpython import pyspy
from hangdoctor.observe.gpu import kernel_log
from hangdoctor.observe.linux import permissions
from hangdoctor.observe.linux.permissions import in_container
from hangdoctor.observe.memory.reader import Memory
from hangdoctor.observe.probe import messages
from hangdoctor.observe.recorder import Options, record
from hangdoctor.phrases import counted
from hangdoctor.system import procfs
from hangdoctor.system.libc import die_with_parent

# There is no hurry, and under emulation the trial takes over a minute.
_DEADLINE_S = 240
# One thread spins while it holds a lock. It writes a byte once the other thread sleeps on that lock.
_TRIAL = """
import _thread, os, time
def blocked():
    waiting.append(_thread.get_native_id())
    with lock:
        pass
def state(tid):
    with open(f"/proc/self/task/{tid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0]
lock, waiting, asleep = _thread.allocate_lock(), [], 0
with lock:
    _thread.start_new_thread(blocked, ())
    for _ in range(500):
        time.sleep(0.01)
        asleep = asleep + 1 if waiting and state(waiting[0]) == "S" else 0
        if asleep == 3:
            break
    os.write(1, b".")
    while True:
        pass
"""


class Check(NamedTuple):
    name: str
    passed: bool
    detail: str
    remedy: str | None = None
    needed: bool = False
    """Without this ability there are no stacks."""


def checks() -> list[Check]:
    """Return what a snapshot of a trial process shows. Like a real job, that process is no child of the probes."""
    command = [sys.executable, "-I", "-S", "-c", _TRIAL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=die_with_parent) as child:
        try:
            assert child.stdout
            child.stdout.read(1)
            snapshot = record([child.pid], Options(0, _DEADLINE_S))
        finally:
            child.kill()
    return checks_of(snapshot)


class _Trial:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._gaps = {gap.what: gap for gap in snapshot.gaps}
        self.denied = next((gap for gap in snapshot.gaps if gap.kind == "denied" and gap.pid), None)
        threads = (thread for process in snapshot.processes if process.in_job for thread in process.threads)
        self.blocked = next((thread.samples[-1] for thread in threads if not thread.main), ThreadSample())

    def gap(self, *operations: str) -> Gap | None:
        return next((self._gaps[operation] for operation in operations if operation in self._gaps), None)

    def failure(self, name: str, *operations: str, needed: bool = False) -> Check:
        """Return a failed check, explained by a gap of these operations or by what kept them from being tried."""
        if gap := self.gap(*operations):
            remedy = f"to attach, {gap.remedy}" if gap.remedy == messages.ADD_PAUSE else gap.remedy
            return Check(name, False, gap.why, None if gap.kind == "skipped" else remedy, needed)
        if self.denied:
            return Check(name, False, "needs permission to trace (see ptrace above)", needed=needed)
        early = next((gap for gap in self.snapshot.gaps if gap.kind in ("stalled", "skipped", "failed")), None)
        detail = f"could not be tested ({early.what}: {early.why})" if early else "the test read nothing"
        return Check(name, False, detail, needed=needed)


def _py_spy(trial: _Trial) -> Check:
    path, version = pyspy.find_py_spy(), trial.snapshot.machine.py_spy
    if path and not trial.snapshot.machine.kernel:
        return trial.failure("py-spy", needed=True)
    if not version:
        return Check("py-spy", False, f"{path} does not run" if path else "not found", pyspy.INSTALL, True)
    if gap := trial.gap(messages.PYTHON):
        return Check("py-spy", False, gap.why, gap.remedy or pyspy.INSTALL, True)
    return Check("py-spy", True, f"{version}, at {path}", needed=True)


def _rights(trial: _Trial) -> Iterator[Check]:
    scope, may_trace_all = procfs.yama_scope(), permissions.may_trace_anything()
    if trial.denied:
        yield Check("ptrace", False, trial.denied.why, trial.denied.remedy, True)
    elif not any(process.python for process in trial.snapshot.processes):
        yield trial.failure("ptrace", messages.MEMORY, needed=True)
    else:
        others = "other users' cannot" if in_container() else "other users' need sudo"
        detail = "any process can be read" if may_trace_all else f"your own processes can be read; {others}"
        yield Check("ptrace", True, detail, needed=True)
    remedy = None if trial.denied else permissions.ptrace_remedy()
    if scope and not may_trace_all:
        yield Check("Yama", False, f"ptrace_scope is {scope}", remedy)
    else:
        yield Check("Yama", True, "not in use" if scope is None else f"ptrace_scope is {scope}")
    if in_container() and os.geteuid() == 0 and not may_trace_all:
        yield Check("container", False, "no SYS_PTRACE, so probably only root's own processes can be read", remedy)
    elif in_container():
        yield Check("container", True, "only this container's processes are visible")


def _native_stacks(trial: _Trial) -> Check:
    name = "native stacks"
    if trial.blocked.native is None:
        return trial.failure(name, messages.NATIVE, messages.SYSTEM_CALLS)
    if gap := trial.gap(messages.RUNNING_NATIVE):
        detail = f"read for blocked threads, but not for running ones, because {gap.why}"
        return Check(name, False, detail, permissions.perf_remedy())
    return Check(name, True, "read for both blocked and running threads")


def _readings(trial: _Trial) -> Iterator[Check]:
    blocked = trial.blocked
    if blocked.stack is None:
        yield trial.failure("Python stacks", needed=True)
    else:
        yield Check("Python stacks", True, "read from a test process", needed=True)
    if blocked.lock and blocked.lock.holder:
        how = "/proc/PID/mem" if Memory(os.getpid()).is_read_as_a_file() else "process_vm_readv"
        yield Check("memory", True, f"read from a test process, through {how}")
    else:
        yield trial.failure("memory", messages.LOCKS, messages.MEMORY)
    if not trial.denied:
        yield _native_stacks(trial)
    if blocked.runs is None:
        yield trial.failure(messages.SCHEDULER, messages.SCHEDULER)


def _gpus(trial: _Trial) -> Iterator[Check]:
    driver = trial.snapshot.driver
    if driver and driver.stalled_call:
        remedy = "the driver is stuck: see `hangdoctor scan`"
        yield Check("NVML", False, f"{driver.stalled_call} did not return", remedy)
    elif driver and driver.absent:
        remedy = "only the GPU readings need it; in Docker, add --gpus all"
        yield Check("NVML", False, driver.absent, remedy)
    elif driver and (driver.version or driver.gpus):
        version = driver.version or "of unknown version"
        yield Check("NVML", True, f"driver {version}, {counted(len(driver.gpus), 'GPU')}")
        gap = trial.gap(kernel_log.NAME)
        yield (
            Check("kernel log", False, gap.why, gap.remedy)
            if gap
            else Check("kernel log", True, "Xid errors can be read")
        )
    else:
        yield Check("NVML", False, "could not be queried")


def checks_of(snapshot: Snapshot) -> list[Check]:
    trial = _Trial(snapshot)
    return [_py_spy(trial), *_rights(trial), *_readings(trial), *_gpus(trial)]
