"""A small job that really hangs, for `hangdoctor demo`."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from hangdoctor.errors import TargetError
from hangdoctor.system import procfs
from hangdoctor.system.libc import die_with_parent

_START_LIMIT_S = 20


def _wait_until_still(pid: int) -> None:
    until, before = time.monotonic() + _START_LIMIT_S, None
    while time.monotonic() < until:
        tids = procfs.numbered_entries(f"/proc/{pid}/task")
        now = [(stat.state, procfs.scheduler_counts(pid, tid)) for tid in tids if (stat := procfs.stat(pid, tid))]
        if now == before and len(now) > 1 and all(state == "S" for state, _ in now):
            return
        before = now
        time.sleep(0.05)
    raise TargetError("The demo's job did not start.", "`hangdoctor check` shows what this machine lacks.")


@contextlib.contextmanager
def hung_job() -> Iterator[int]:
    # Outside site-packages, it is reported as the user's own code.
    with tempfile.TemporaryDirectory(prefix="hangdoctor-demo-") as folder, open(Path(folder, "train.log"), "wb") as log:
        script = shutil.copy(Path(__file__).with_name("train.py"), folder)
        with subprocess.Popen(
            [sys.executable, "-I", "-u", script],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=die_with_parent,
        ) as job:
            try:
                _wait_until_still(job.pid)
                yield job.pid
            finally:
                job.kill()
