"""`hangdoctor run`: stands between the caller and the job, and changes as little as it can.

It stays only because a job that the watcher has killed cannot itself exit with 124.
"""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn

from hangdoctor.system import procfs
from hangdoctor.system.libc import name_process
from hangdoctor.watch import spawning
from hangdoctor.watch.spawning import JOB, KILLED_STATUS, KILLING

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
_GROUP_SIGNAL_S = 0.05


def original_environment() -> dict[str, str]:
    """Python adds LC_CTYPE to its own under the C locale."""
    entries = (os.fsdecode(entry).partition("=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}


class _GroupSignalDetector:
    """An idle process beside the job. A signal that reaches it too was sent to all, so the job has it already."""

    def __init__(self) -> None:
        until_we_end, self._kept_open = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            name_process("hangdoctor-sig")
            os.closerange(0, until_we_end)
            os.closerange(until_we_end + 1, 1024)
            os.read(until_we_end, 1)
            os._exit(0)
        os.close(until_we_end)

    def received(self, number: int) -> bool:
        return procfs.is_pending(self.pid, number)

    def end(self) -> None:
        os.close(self._kept_open)
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


def _job_environment(environment: dict[str, str], watcher: int, folder: str) -> dict[str, str]:
    # Not TORCH_NCCL_DUMP_ON_TIMEOUT, although torch reads the pipe only once in minutes without it: with it, every
    # rank polls the store, and one rank's timeout aborts them all (ProcessGroupNCCL.cpp, 2.13).
    added = {}
    if "TORCH_NCCL_DEBUG_INFO_PIPE_FILE" not in environment:
        # Not in `folder`: ranks that are started on other hosts inherit the name, and torch fails if it cannot make it.
        added["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] = f"/tmp/{os.path.basename(folder)}-rank"
    if not environment.keys() & {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}:
        added["TORCH_NCCL_TRACE_BUFFER_SIZE"] = "2000"
    if spawning.must_allow_ptrace():
        shutil.copy(Path(__file__).with_name("allow_ptrace.py"), Path(folder, "sitecustomize.py"))
        added["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, environment.get("PYTHONPATH"))))
        added["HANGDOCTOR_WATCHER"] = str(watcher)
    return environment | added


def _remove_pipes(folder: str) -> None:
    for pipe in Path("/tmp").glob(f"{os.path.basename(folder)}-rank*"):
        with contextlib.suppress(OSError):
            pipe.unlink()


def _wait_for(job: int) -> int:
    detector = _GroupSignalDetector()
    while not (ended := os.waitpid(job, os.WNOHANG))[0]:
        received = signal.sigwaitinfo(_PASSED_ON | {signal.SIGCHLD})
        if received.si_signo != signal.SIGCHLD:
            if not detector.received(received.si_signo):
                time.sleep(_GROUP_SIGNAL_S)
            if detector.received(received.si_signo):
                detector.end()
                detector = _GroupSignalDetector()
            elif received.si_pid != job:
                os.kill(job, received.si_signo)
    detector.end()
    return os.waitstatus_to_exitcode(ended[1])


def _exit_as(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)


def main() -> NoReturn:
    settings, prepare, *command = sys.argv[1:]
    name_process("hangdoctor-run")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON | {signal.SIGCHLD})
    environment, (fd, cells) = original_environment(), spawning.shared_cells()
    quiet = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 1) if number != fd]
    os.set_inheritable(fd, True)
    watching = spawning.python_command("hangdoctor.watch.watcher_main", str(fd), settings)
    watcher = os.posix_spawn(watching[0], watching, environment, file_actions=quiet, setsigmask=mask, setsid=True)
    os.close(fd)
    with contextlib.ExitStack() as cleanup:
        if prepare == "prepare":
            with contextlib.suppress(OSError):
                folder = tempfile.mkdtemp(prefix="hangdoctor-run-")
                cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
                cleanup.callback(_remove_pipes, folder)
                environment = _job_environment(environment, watcher, folder)
        try:
            # Not posix_spawn, after which glibc 2.36 leaves its two internal signals ignored.
            job = subprocess.Popen(
                command,
                env=environment,
                close_fds=False,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
            )
            cells[JOB] = job.pid
            status = _wait_for(job.pid)
        except OSError as error:
            print(
                f"hangdoctor: Cannot run {command[0]!r}: {error.strerror}. Check the command after `--`.",
                file=sys.stderr,
                flush=True,
            )
            status = 127 if isinstance(error, FileNotFoundError) else 126
        if not cells[KILLING]:
            os.kill(watcher, signal.SIGKILL)
        os.waitpid(watcher, 0)
    _exit_as(KILLED_STATUS if cells[KILLING] else status)
