"""A child that is forked and runs on in our own code, so that it need not import anything again."""

import contextlib
import os
import signal
import time
from collections.abc import Callable

_LONGEST_EXIT_S = 1.0


class Forked:
    """Has the members of `subprocess.Popen` that `Child` uses. Make one only while the process has a single thread."""

    def __init__(self, work: Callable[[], None], folder: str | None) -> None:
        child_input, our_output = os.pipe()
        our_input, child_output = os.pipe()
        self.stdin, self.stdout = open(our_output, "wb", 0), open(our_input, "rb", 0)  # noqa: SIM115
        self.returncode: int | None = None
        try:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    _detach(child_input, child_output, folder)
                    work()
                finally:
                    os._exit(0)
        finally:
            os.close(child_input)
            os.close(child_output)

    def poll(self) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # SIGCHLD is ignored, so the kernel has collected the child
                pid, status = self.pid, 0
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def discard(self) -> None:
        """End a child that was never given any work."""
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
        until = time.monotonic() + _LONGEST_EXIT_S
        while self.poll() is None and time.monotonic() < until:
            time.sleep(0.001)
        self.stdin.close()
        self.stdout.close()


def _detach(stdin: int, stdout: int, folder: str | None) -> None:
    """Leave the parent's session, folder and files, as a child that `spawn` starts anew does."""
    os.setsid()
    if folder:
        os.chdir(folder)
    os.dup2(stdin, 0)
    os.dup2(stdout, 1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 2:
            with contextlib.suppress(OSError):  # the listing's own descriptor is closed already
                os.close(int(name))
