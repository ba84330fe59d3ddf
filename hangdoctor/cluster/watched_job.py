"""A Slurm job, as the watchdog sees it."""

import contextlib
from collections.abc import Callable, Collection

from hangdoctor.cluster import gathering, slurm
from hangdoctor.cluster.remote_job import RemoteJob
from hangdoctor.errors import TargetError
from hangdoctor.model import Capture
from hangdoctor.observe.recorder import Options


class WatchedSlurmJob(RemoteJob):
    def __init__(self, job_id: str, remote_command: str | None, timeout_s: float) -> None:
        self._job: slurm.SlurmJob | None = slurm.find(job_id)
        self._id, self._remote_command = job_id, remote_command
        super().__init__(f"Slurm job {job_id}", timeout_s)

    def is_alive(self) -> bool:
        if self._takes_turn_to_ask():
            with contextlib.suppress(TargetError):
                self._job = slurm.look_up(self._id)
        return self._job is not None and self._job.may_run

    def is_suspended(self) -> bool:
        return self._job is None or self._job.state != "RUNNING"

    def output_files(self) -> tuple[list[str], int | None]:
        return slurm.output_files(self._job) if self._job else ([], None)

    def capture(self, options: Options) -> Capture:
        self.outline = gathering.gather(gathering.in_slurm(self._id, self._remote_command), options)
        return self.outline

    def kill(self, say: Callable[[str], None], hosts: Collection[str | None]) -> None:
        """The batch script lives on, so that it can requeue the job; unless it runs the program with no step."""
        if self._job is None:
            return
        steps = slurm.running_steps(self._job)
        names = [f"{self._job.number}.{step}" for step in steps] or [self._job.number]
        say(f"scancel {' '.join(names)}")
        for snapshot in self.outline.snapshots if self.outline else ():
            for each in snapshot.processes:
                in_steps = not steps or (each.environment or {}).get("SLURM_STEP_ID") in steps
                if each.in_job and not each.vanished and in_steps:
                    say(f"scancel ends pid {each.pid} ({each.name}) on {snapshot.host}")
        slurm.cancel(self._job, names)
