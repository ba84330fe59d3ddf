"""`hangdoctor run`: stands between the caller and the job, and changes as little as it can.

It stays because a job that the watcher has killed can neither exit with 124 nor start itself again.
"""

import contextlib
import errno
import functools
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import NoReturn

from hangdoctor.system.libc import name_process
from hangdoctor.system.own_environment import original_environment
from hangdoctor.watch import output, spawning
from hangdoctor.watch.launch import watcher_main
from hangdoctor.watch.launch.preparing import prepared
from hangdoctor.watch.spawning import (
    ENDING,
    EXIT_STATUS,
    FAILED,
    JOB,
    KILLED_STATUS,
    OUTCOME,
    PHASE,
    TOLD_TO_END,
    WAITED_FOR,
    Phase,
)

# Job control reaches the whole process group anyway, and must stop this process as well.
_JOB_CONTROL = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_PASSED_ON = signal.valid_signals() - _JOB_CONTROL - {signal.SIGKILL, signal.SIGCHLD}
_ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_OWN_NAME = "hangdoctor-run"
_GROUP_SIGNAL_S = 0.05
_LAST_BUNDLE_S = 30


def _fork_as(name: str) -> int:
    """Return what `os.fork` does. The child inherits its name, so that it never passes for a process of the job."""
    name_process(name)
    if pid := os.fork():
        name_process(_OWN_NAME)
    return pid


class _GroupSignalDetector:
    """An idle process beside the job. A signal that reaches it too was sent to all, so the job has it already."""

    def __init__(self) -> None:
        self._link, theirs = socket.socketpair()
        self._link.settimeout(1)
        if not _fork_as("hangdoctor-sig"):
            os.closerange(0, theirs.fileno())
            os.closerange(theirs.fileno() + 1, 1024)
            with contextlib.suppress(OSError):
                while asked := theirs.recv(1):
                    theirs.send(asked if signal.sigtimedwait(asked, _GROUP_SIGNAL_S) else b"\0")
            os._exit(0)
        theirs.close()

    def received(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            self._link.send(bytes([number]), socket.MSG_NOSIGNAL)
            return self._link.recv(64)[-1:] == bytes([number])
        return False

    def close(self) -> None:
        self._link.close()


def _start(command: list[str], environment: dict[str, str], mask: Iterable[int]) -> "subprocess.Popen[bytes]":
    def start(words: list[str], program: str | None = None) -> "subprocess.Popen[bytes]":
        restore_mask = functools.partial(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        # Not posix_spawn, after which glibc 2.36 leaves its two internal signals ignored.
        return subprocess.Popen(words, executable=program, env=environment, close_fds=False, preexec_fn=restore_mask)

    # Popen's own search would pass over a script with no `#!`, and run a later program of its name.
    program = shutil.which(command[0], path=environment.get("PATH"))
    try:
        return start(command, program)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # Such a script goes to the shell, as under execvp(3).
    return start(["/bin/sh", program or command[0], *command[1:]])


def _exit_as(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)


def _start_watcher(shared: int, mask: Iterable[int]) -> int:
    """Return the watcher's PID. It is a fork, since an exec would call it `python` until it had named itself."""
    if pid := _fork_as(spawning.WATCHER_NAME):
        return pid
    # A session of its own keeps the terminal's keys away.
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in {0, 1} - {shared}:
        os.dup2(nothing, fd)
    watcher_main.ignore_the_jobs_signals()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    watcher_main.watch(shared)
    sys.exit(0)


class _Supervisor:
    def __init__(self, watcher: int, cells: "memoryview[int]") -> None:
        self._watcher, self._cells = watcher, cells
        self._job: subprocess.Popen[bytes] | None = None
        self._statuses: dict[int, int] = {}
        """The exit statuses of the watcher and the job, once they have ended."""

    def _reap(self) -> None:
        """Reap the children that have ended. As a container's first process, `run` inherits every orphan too."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended[0], os.waitstatus_to_exitcode(ended[1])
                if pid in (self._watcher, self._cells[JOB]):
                    self._statuses.setdefault(pid, status)
                if pid == self._watcher and status and not self._cells[TOLD_TO_END]:
                    how = f"from signal {-status}" if status < 0 else f"with status {status}"
                    output.log(f"the watchdog has died {how}; the job keeps running, but is no longer watched")

    def _was_killed(self) -> bool:
        return self._cells[PHASE] >= Phase.KILLING

    def _wait_for(self, job: int) -> int:
        """Return the job's exit status, and pass signals on to the job meanwhile."""
        with contextlib.closing(_GroupSignalDetector()) as detector:
            self._reap()
            while job not in self._statuses:
                if self._was_killed() and self._statuses.get(self._watcher) == 0:
                    # The job is stuck in the kernel, where not even SIGKILL ends it.
                    return KILLED_STATUS
                received = signal.sigwaitinfo(_PASSED_ON | {signal.SIGCHLD})
                if received.si_signo in _ENDING_SIGNALS and received.si_pid != job:
                    self._cells[TOLD_TO_END] = 1
                is_for_the_job = received.si_signo != signal.SIGCHLD and not detector.received(received.si_signo)
                if is_for_the_job and received.si_pid != job:
                    os.kill(job, received.si_signo)
                self._reap()
        return self._statuses.pop(job)

    def _awaits_restart(self, outcome: int) -> bool:
        """Return whether the watcher asks for a restart, once it has finished its kill, report or post-mortem."""
        cells = self._cells
        cells[OUTCOME] = outcome
        until = time.monotonic() + (_LAST_BUNDLE_S if 0 < cells[WAITED_FOR] <= outcome else 0)
        is_patient = not cells[TOLD_TO_END] or time.monotonic() < until
        while self._watcher not in self._statuses and cells[PHASE] != Phase.RESTARTING:
            is_busy = cells[PHASE] == Phase.REPORTING or time.monotonic() < until
            if cells[PHASE] != Phase.KILLING and not (is_busy and is_patient):
                break
            received = signal.sigtimedwait(_ENDING_SIGNALS | {signal.SIGCHLD}, 0.1)
            if received and received.si_signo != signal.SIGCHLD:
                cells[TOLD_TO_END], is_patient = 1, False
            self._reap()
        return cells[PHASE] == Phase.RESTARTING and not cells[TOLD_TO_END]

    def _run_once(self, command: list[str], environment: dict[str, str], mask: Iterable[int]) -> int:
        try:
            self._job = _start(command, environment, mask)
        except OSError as error:
            problem = f"Cannot run {command[0]!r}: {error.strerror}."
            output.write(output.STDERR, f"hangdoctor: {problem} Check the command after `--`.\n")
            self._cells[PHASE] = self._cells[WAITED_FOR] = 0
            return 127 if isinstance(error, FileNotFoundError) else 126
        self._cells[JOB], self._cells[OUTCOME] = self._job.pid, 0
        self._cells[PHASE] = Phase.WATCHING
        return self._wait_for(self._job.pid)

    def run(self, command: list[str], environment: dict[str, str], mask: Iterable[int]) -> int:
        """Return the exit status of the job's last run."""
        while True:
            status = self._cells[EXIT_STATUS] = self._run_once(command, environment, mask)
            outcome = FAILED if status and not self._cells[TOLD_TO_END] else ENDING
            if not self._awaits_restart(outcome):
                break
        if self._watcher not in self._statuses:
            os.kill(self._watcher, signal.SIGKILL)
            os.waitpid(self._watcher, 0)
        return KILLED_STATUS if self._was_killed() else status


def main() -> NoReturn:
    shared, preparation, *command = sys.argv[1:]
    name_process(_OWN_NAME)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON | {signal.SIGCHLD})
    environment, fd = original_environment(), int(shared)
    cells, _ = spawning.open_cells(fd)
    watcher = _start_watcher(fd, mask)
    os.close(fd)
    with contextlib.ExitStack() as cleanup:
        if preparation != "none":
            environment = cleanup.enter_context(prepared(environment, watcher, asks_nccl=preparation == "ask-nccl"))
        status = _Supervisor(watcher, cells).run(command, environment, mask)
    _exit_as(status)
