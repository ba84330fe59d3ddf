"""A signal that is sent if the watchdog dies at a bad moment, whatever it dies of."""

import contextlib
import signal
import subprocess
from collections.abc import Iterator


@contextlib.contextmanager
def signalled_if_we_die(pid: int, number: signal.Signals) -> Iterator[None]:
    """Have a shell send the signal unless the block ends normally. A negative `pid` is a process group."""
    script = f"read -r _ || kill -s {number.name.removeprefix('SIG')} -- {pid}"
    with subprocess.Popen(
        script,
        shell=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as shell:
        yield
        shell.communicate(b"\n")
