"""`hangdoctor run`: stands between the caller and the job, and changes as little as it can.

It stays only because a job that the watcher has killed cannot itself exit with 124.
"""

import binascii
import contextlib
import errno
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from hangdoctor.system.libc import name_process
from hangdoctor.watch import spawning
from hangdoctor.watch.preparing import prepared
from hangdoctor.watch.spawning import ENDING, FAILED, JOB, KILLED_STATUS, KILLING, OUTCOME, WAITED_FOR

# Job control reaches the whole process group anyway, and must stop this process as well.
_PASSED_ON = signal.valid_signals() - {
    signal.SIGKILL,
    signal.SIGSTOP,
    signal.SIGTSTP,
    signal.SIGTTIN,
    signal.SIGTTOU,
    signal.SIGCHLD,
    signal.SIGCONT,
}
_ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_GROUP_SIGNAL_S = 0.05
_LAST_BUNDLE_S = 30
# Set by the `hangdoctor` script.
_KEPT_ENVIRONMENT = "_HANGDOCTOR_ENVIRONMENT"


def original_environment() -> dict[str, str]:
    """Python adds LC_CTYPE to its own under the C locale, and the `hangdoctor` script's shell changes more."""
    if kept := os.environ.get(_KEPT_ENVIRONMENT):
        block = zlib.decompress(binascii.a2b_base64(kept))
    else:
        block = Path("/proc/self/environ").read_bytes()
    entries = (os.fsdecode(entry).partition("=") for entry in block.split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals and name != _KEPT_ENVIRONMENT}


class _GroupSignalDetector:
    """An idle process beside the job. A signal that reaches it too was sent to all, so the job has it already."""

    def __init__(self) -> None:
        self._link, theirs = socket.socketpair()
        self._link.settimeout(1)
        if not os.fork():
            name_process("hangdoctor-sig")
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


def _collect(living: set[int]) -> dict[int, int]:
    """Takes those that have ended out of `living`, and returns their statuses.

    As a container's first process it also inherits every orphan, which would otherwise stay a zombie.
    """
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    found = {pid: statuses[pid] for pid in living & statuses.keys()}
    living.difference_update(found)
    return found


def _wait_for(job: int, living: set[int]) -> tuple[int, bool]:
    """Its status, and whether it was told to end."""
    detector, is_told = _GroupSignalDetector(), False
    while (status := _collect(living).get(job)) is None:
        received = signal.sigwaitinfo(_PASSED_ON | {signal.SIGCHLD})
        is_told |= received.si_signo in _ENDING_SIGNALS and received.si_pid != job
        if received.si_signo != signal.SIGCHLD and not detector.received(received.si_signo) and received.si_pid != job:
            os.kill(job, received.si_signo)
    return status, is_told


def _end_watcher(watcher: int, living: set[int], cells: "memoryview[int]", outcome: int) -> None:
    """It may be ending the job, or have a bundle to write of a job that has died."""
    cells[OUTCOME] = outcome
    until = time.monotonic() + (_LAST_BUNDLE_S if 0 < cells[WAITED_FOR] <= outcome else 0)
    while watcher in living and (cells[KILLING] or time.monotonic() < until):
        received = signal.sigtimedwait(_ENDING_SIGNALS | {signal.SIGCHLD}, 0.1)
        until = 0 if received and received.si_signo != signal.SIGCHLD else until
        _collect(living)
    if watcher in living:
        os.kill(watcher, signal.SIGKILL)
        os.waitpid(watcher, 0)


def _start(command: list[str], environment: dict[str, str], mask: Iterable[int]) -> "subprocess.Popen[bytes]":
    def start(words: list[str]) -> "subprocess.Popen[bytes]":
        # Not posix_spawn, after which glibc 2.36 leaves its two internal signals ignored.
        return subprocess.Popen(
            words, env=environment, close_fds=False, preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        )

    try:
        return start(command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no `#!` goes to the shell, as under execvp(3).
    return start(["/bin/sh", shutil.which(command[0], path=environment.get("PATH")) or command[0], *command[1:]])


def _exit_as(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)


def main() -> NoReturn:
    shared, prepare, *command = sys.argv[1:]
    name_process("hangdoctor-run")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON | {signal.SIGCHLD})
    environment, fd = original_environment(), int(shared)
    cells, _ = spawning.open_cells(fd)
    quiet = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 1) if number != fd]
    watching = spawning.python_command("hangdoctor.watch.watcher_main", shared)
    try:
        watcher = os.posix_spawn(watching[0], watching, environment, file_actions=quiet, setsigmask=mask, setsid=True)
    except NotImplementedError:
        # conda's Python is built for a glibc that lacks it. A group of its own keeps the terminal's keys away too.
        watcher = os.posix_spawn(watching[0], watching, environment, file_actions=quiet, setsigmask=mask, setpgroup=0)
    os.close(fd)
    living, is_told = {watcher}, False
    with contextlib.ExitStack() as cleanup:
        if prepare == "prepare":
            with contextlib.suppress(OSError):
                environment = cleanup.enter_context(prepared(environment, watcher))
        try:
            job = _start(command, environment, mask)
            cells[JOB] = job.pid
            living.add(job.pid)
            status, is_told = _wait_for(job.pid, living)
        except OSError as error:
            print(
                f"hangdoctor: Cannot run {command[0]!r}: {error.strerror}. Check the command after `--`.",
                file=sys.stderr,
                flush=True,
            )
            status = 127 if isinstance(error, FileNotFoundError) else 126
        _end_watcher(watcher, living, cells, FAILED if status and not is_told else ENDING)
    _exit_as(KILLED_STATUS if cells[KILLING] else status)
