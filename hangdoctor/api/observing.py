"""Captures of this host."""

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hangdoctor.bundle import atomic_write
from hangdoctor.errors import TargetError, UsageError
from hangdoctor.knowledge import libraries
from hangdoctor.model import CAPTURE_FORMAT, Capture, Scan, Snapshot
from hangdoctor.observe import programs
from hangdoctor.observe.recorder import Options, record
from hangdoctor.observe.recorder.kept_workers import KeptWorkers
from hangdoctor.observe.recorder.sampler import first_worker_count
from hangdoctor.phrases import shortened
from hangdoctor.system import memory_limit, spawn

if TYPE_CHECKING:
    from hangdoctor.observe.preflight import Check

__all__ = ["KeptWorkers", "Options", "check", "observe", "only_gpu_job", "scan", "within_memory", "workers_forked"]

_SCAN_WINDOW_S = 1.0


def _load_the_analysis() -> None:
    importlib.import_module("hangdoctor.api.diagnosis")


def observe(
    pids: Sequence[int],
    options: Options,
    rules: tuple[str, ...] = (),
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    meanwhile: Callable[[], object] = _load_the_analysis,
    kept: KeptWorkers | None = None,
) -> Capture:
    """Return a capture of one window. `meanwhile` is called each time that the workers begin to read."""

    def is_proven(snapshot: Snapshot) -> bool:
        from hangdoctor.api import diagnosis

        return diagnosis.is_proven(Capture(CAPTURE_FORMAT, (snapshot,), rules=rules))

    snapshot = record(pids, options, is_proven, on_progress, meanwhile, kept=kept)
    return Capture(CAPTURE_FORMAT, (snapshot,), rules=rules)


def within_memory(options: Options, pids: Sequence[int]) -> Options:
    """Return the options, with fewer workers if the job's own container is short of memory. Raise if none fit."""
    if not any(map(memory_limit.is_shared_with, pids)):
        return options
    try:
        most = memory_limit.workers_that_fit()
    except TargetError as error:
        raise TargetError(f"The job's container was not read: {error.problem}.", "") from None
    return dataclasses.replace(options, workers=min(most, options.workers or most)) if most else options


def workers_forked() -> contextlib.AbstractContextManager[None]:
    """Return a context in which the first capture and its bundle find their workers ready. No thread may run yet."""
    importlib.import_module(programs.READER.module)
    libraries.built_in()
    memory_limit.offer_to_be_killed_first()
    readers = [programs.READER] * first_worker_count()
    return spawn.forked_early(*readers, programs.NVML, atomic_write.WRITER)


def scan() -> Scan:
    from hangdoctor.analysis.pipeline import survey
    from hangdoctor.observe import gpu_jobs
    from hangdoctor.redact import Privacy, redacted
    from hangdoctor.report.render.scan import scan_of

    holders = Capture(CAPTURE_FORMAT, (gpu_jobs.record_holders(Options(_SCAN_WINDOW_S)),))
    return scan_of(survey(redacted(holders, Privacy())))


def check() -> list["Check"]:
    """Return whether this host and user have what attach needs."""
    from hangdoctor.observe.preflight import checks

    return checks()


def only_gpu_job() -> list[int]:
    """Return the PIDs of the caller's only GPU job. For root with no job of its own, everybody's jobs count."""
    from hangdoctor.observe import gpu_jobs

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
        raise UsageError(f"There are {len(own)} GPU jobs.", f"Choose one:{rows}")
    remedy = "Name the job: hangdoctor attach PID."
    if driver.stalled_call:
        why = driver.absent or f"{driver.stalled_call} did not return"
        raise TargetError(f"No GPU job was found: {why}.", remedy)
    raise UsageError(f"No GPU job was found: {driver.absent or 'none of your processes is on a GPU'}.", remedy)
