"""Times a command, and in a separate run watches its memory and whether it stops the job."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.harness import Lab


@contextlib.contextmanager
def scratch_lab():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(folder)) as lab:
        yield lab


def _start(lab, command):
    return subprocess.Popen(
        list(map(str, command)), cwd=lab.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def once_s(lab, command):
    began = time.perf_counter()
    _start(lab, command).wait()
    return time.perf_counter() - began


def median_s(lab, command, runs=3):
    return statistics.median(once_s(lab, command) for _ in range(runs))


def cost(lab, command, runs=3):
    """As a row of a table. The CPU time is that of the whole tree, and varies less than the other on a busy machine."""
    before = os.times()
    wall_s, after = median_s(lab, command, runs), os.times()
    cpu_s = (after.children_user + after.children_system - before.children_user - before.children_system) / runs
    return f"{wall_s:5.2f} s  {cpu_s:5.2f} s of CPU  {peak_mb(lab, command):4.0f} MB"


def family_mb(pid):
    """Proportional set size, which counts a shared page once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (top := psutil.Process(pid), *top.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total / 1e6


def peak_mb(lab, command):
    running, peak = _start(lab, command), 0
    while running.poll() is None:
        peak = max(peak, family_mb(running.pid))
        time.sleep(0.01)
    return peak


def longest_pause_ms(lab, command, pids):
    """How long any of the job's processes is seen stopped. Each is looked at about once a millisecond."""
    running, since, longest = _start(lab, command), {}, 0
    while running.poll() is None:
        for pid in pids:
            now = time.perf_counter()
            if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2][1:2] in b"tT":
                longest = max(longest, now - since.setdefault(pid, now - 0.001))
            else:
                since.pop(pid, None)
    return 1000 * longest
