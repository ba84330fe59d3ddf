"""Captures of this host."""

import importlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hangdoctor.errors import TargetError, UsageError
from hangdoctor.model import CAPTURE_FORMAT, Capture, Scan, Snapshot
from hangdoctor.model.phrases import shortened
from hangdoctor.observe import gpu_jobs
from hangdoctor.observe.recorder import Options, record
from hangdoctor.redact import Privacy, redacted

if TYPE_CHECKING:
    from hangdoctor.observe.preflight import Check

__all__ = ["Options", "check", "observe", "only_gpu_job", "scan"]

_SCAN_WINDOW_S = 1.0


def observe(
    pids: Sequence[int],
    options: Options,
    rules: tuple[str, ...] = (),
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Capture:
    def is_proven(snapshot: Snapshot) -> bool:
        from hangdoctor.api import diagnosis

        return diagnosis.is_proven(Capture(CAPTURE_FORMAT, (snapshot,), rules=rules))

    # The analysis is slow to import, so it is loaded while the workers take the first sample.
    snapshot = record(
        pids, options, is_proven, on_progress, lambda: importlib.import_module("hangdoctor.api.diagnosis")
    )
    return Capture(CAPTURE_FORMAT, (snapshot,), rules=rules)


def scan() -> Scan:
    from hangdoctor.api import diagnosis

    return diagnosis.scan_of(
        redacted(Capture(CAPTURE_FORMAT, (gpu_jobs.record_holders(Options(_SCAN_WINDOW_S)),)), Privacy())
    )


def check() -> list["Check"]:
    """Whether this host and user have what attach needs."""
    from hangdoctor.observe.preflight import checks

    return checks()


def only_gpu_job() -> list[int]:
    """The caller's own; root's are everybody's."""
    driver, jobs = gpu_jobs.find()
    user = int(os.environ.get("SUDO_UID") or os.getuid())
    own = [job for job in jobs if job.user == user] or (jobs if os.geteuid() == 0 else [])
    if len(own) == 1:
        return own[0].pids
    if own:
        rows = "".join(f"\n  hangdoctor attach {job.pids[0]}    # {shortened(job.command, 80)}" for job in own[:32])
        raise UsageError(f"There are {len(own)} GPU jobs.", f"Name one:{rows}")
    why = driver.absent or (
        f"{driver.stalled_call} did not return" if driver.stalled_call else "none of your processes is on a GPU"
    )
    raise (TargetError if driver.stalled_call else UsageError)(
        f"No GPU job was found: {why}.", "Name the job: hangdoctor attach PID."
    )
