"""Captures of this host."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hangdoctor.errors import JobEndedError, TargetError, UsageError
from hangdoctor.model import CAPTURE_FORMAT, Capture, Scan, Snapshot
from hangdoctor.observe import gpu_jobs
from hangdoctor.observe.linux.threads import scheduler_counts
from hangdoctor.observe.recorder import Options, record
from hangdoctor.phrases import shortened
from hangdoctor.redact import Privacy, redacted
from hangdoctor.system import procfs

if TYPE_CHECKING:
    from hangdoctor.api.diagnosis import Outlook
    from hangdoctor.observe.preflight import Check

__all__ = ["LocalSource", "Options", "check", "observe", "only_gpu_job", "scan"]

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


class LocalSource:
    """The later captures of a job on this host."""

    def __init__(self, first: Capture) -> None:
        self._first = first
        # A PID alone may be reused by the time of the next capture.
        stats = (procfs.stat(process.pid or 0) for process in first.snapshots[0].processes if process.in_job)
        self._started = {stat.pid: stat.started for stat in stats if stat}

    @functools.cached_property
    def _pids(self) -> list[int]:
        from hangdoctor.api import diagnosis

        return list(dict.fromkeys([*self._first.snapshots[0].targets, *diagnosis.main_pids(self._first)]))

    def _living(self) -> list[int]:
        stats = filter(None, map(procfs.stat, self._pids))
        return [stat.pid for stat in stats if not stat.ended and stat.started == self._started.get(stat.pid)]

    def capture(self, options: Options) -> Capture:
        while living := self._living():
            targets = [pid for pid in living if pid in self._first.snapshots[0].targets] or living
            try:
                return observe(targets, options, self._first.rules)
            except TargetError:
                if self._living() == living:
                    raise
        raise JobEndedError("The job has ended.", "There is nothing left to look at.")

    def signs(self, outlook: "Outlook") -> object:
        return bool(self._living()), [scheduler_counts(pid, tid) for pid, tid in outlook.sleepers]


def scan() -> Scan:
    from hangdoctor.api import diagnosis

    return diagnosis.scan_of(
        redacted(Capture(CAPTURE_FORMAT, (gpu_jobs.record_holders(Options(_SCAN_WINDOW_S)),)), Privacy())
    )


def check() -> list["Check"]:
    """Return whether this host and user have what attach needs."""
    from hangdoctor.observe.preflight import checks

    return checks()


def only_gpu_job() -> list[int]:
    """Return the PIDs of the caller's only GPU job. For root with no job of its own, everybody's jobs count."""
    driver, jobs = gpu_jobs.find()
    user = int(os.environ.get("SUDO_UID") or os.getuid())
    own = [job for job in jobs if job.user == user]
    if not own and os.geteuid() == 0:
        own = jobs
    if len(own) == 1:
        return own[0].pids
    if own:
        # A newline in a job's command would end the comment, and the rest would be pasted as a command.
        lines = (f"hangdoctor attach {job.pids[0]}    # {shortened(job.command, 80)}" for job in own[:32])
        rows = "".join("\n  " + line.replace("\n", " ") for line in lines)
        raise UsageError(f"There are {len(own)} GPU jobs.", f"Name one:{rows}")
    remedy = "Name the job: hangdoctor attach PID."
    if driver.stalled_call:
        why = driver.absent or f"{driver.stalled_call} did not return"
        raise TargetError(f"No GPU job was found: {why}.", remedy)
    raise UsageError(f"No GPU job was found: {driver.absent or 'none of your processes is on a GPU'}.", remedy)
