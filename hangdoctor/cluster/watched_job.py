"""A Slurm job, as the watchdog sees it."""

import contextlib
import shlex
import time
from collections.abc import Callable, Collection

from hangdoctor.api.watched_job import RemoteJob
from hangdoctor.cluster import gathering, slurm
from hangdoctor.errors import TargetError
from hangdoctor.knowledge.thresholds import MOST_SAVING_S
from hangdoctor.model import Capture, Process
from hangdoctor.observe.recorder import Options
from hangdoctor.phrases import duration

_POLL_S = 1.0


def _job_processes(capture: Capture | None) -> list[tuple[str | None, Process]]:
    snapshots = capture.snapshots if capture else ()
    return [(snapshot.host, process) for snapshot in snapshots for process in snapshot.processes if process.in_job]


def _files_being_written(capture: Capture | None) -> set[str]:
    files = (file for _, process in _job_processes(capture) for file in process.files)
    return {file.path for file in files if file.kind == "file" and file.writable}


class WatchedSlurmJob(RemoteJob):
    def __init__(self, job_id: str, remote_command: str | None, timeout_s: float, kill_grace_s: float) -> None:
        self._job = slurm.find(job_id)
        self._id, self._remote_command, self._kill_grace_s = job_id, remote_command, kill_grace_s
        super().__init__(f"Slurm job {job_id}", timeout_s)

    def is_alive(self) -> bool:
        if self._takes_turn_to_ask():
            with contextlib.suppress(TargetError):
                self._job = slurm.look_up(self._id) or self._job._replace(state="GONE")
        return self._job.may_run

    def is_suspended(self) -> bool:
        return self._job.state != "RUNNING"

    def output_files(self) -> tuple[list[str], int | None]:
        return slurm.output_files(self._job)

    def capture(self, options: Options) -> Capture:
        self.outline = gathering.gather(gathering.in_slurm(self._id, self._remote_command), options)
        return self.outline

    def kill(self, say: Callable[[str], None], hosts: Collection[str | None]) -> None:
        """End the job's steps. The batch script lives on so that it can requeue, unless the job has no step."""
        steps = slurm.running_steps(self._job)
        names = [f"{self._job.number}.{step}" for step in steps] or [self._job.number]
        say(f"scancel {shlex.join(names)}")
        for host, process in _job_processes(self.outline):
            in_steps = not steps or (process.environment or {}).get("SLURM_STEP_ID") in steps
            if in_steps and not process.vanished:
                say(f"scancel ends pid {process.pid} ({process.name}) on {host}")
        # Without a signal's name scancel kills a step at once, and gives a whole job only Slurm's own KillWait.
        slurm.cancel(self._job, names, "--signal=TERM", *(() if steps else ("--full",)))
        if left := self._await_end(steps, say):
            say(f"scancel {shlex.join(left)}, because the time allowed for saving is up")
            slurm.cancel(self._job, left)

    def _still_running(self, steps: list[str]) -> list[str]:
        """Return the names of the given steps that still run; with no steps, the job's own name if it runs."""
        if steps:
            return [f"{self._job.number}.{step}" for step in slurm.running_steps(self._job) if step in steps]
        now = slurm.look_up(self._job.number)
        return [self._job.number] if now and now.may_run else []

    def _await_end(self, steps: list[str], say: Callable[[str], None]) -> list[str]:
        """Return what still runs when its time to save is up."""
        open_before = _files_being_written(self.outline)
        grace_ends, is_extended = time.monotonic() + self._kill_grace_s, False
        while left := self._still_running(steps):
            overtime_s = time.monotonic() - grace_ends
            if overtime_s >= 0:
                if not self._kill_grace_s or overtime_s >= MOST_SAVING_S or not self._has_new_files(open_before):
                    return self._still_running(steps)
                if not is_extended:
                    say(f"the job is still writing, so it gets up to {duration(MOST_SAVING_S)} more")
                    is_extended = True
            time.sleep(_POLL_S)
        return left

    def _has_new_files(self, open_before: set[str]) -> bool:
        with contextlib.suppress(TargetError):
            return bool(_files_being_written(self.capture(Options(window_s=0))) - open_before)
        return False
