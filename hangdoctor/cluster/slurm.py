"""Asks Slurm's controller about a job, and cancels its steps."""

import contextlib
import os
import re
import subprocess
from typing import NamedTuple

from hangdoctor.cluster import hosts
from hangdoctor.errors import TargetError, UsageError

ASKING_S = 10
# squeue shows a flag in place of the state while one is set, as for a running job that is signalled or resized.
_MAY_RUN = (
    "RUNNING", "PENDING", "CONFIGURING", "SUSPENDED", "STOPPED",
    "REQUEUED", "REQUEUE_HOLD", "RESIZING", "SIGNALING",
)  # fmt: skip
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class SlurmJob(NamedTuple):
    number: str
    state: str
    nodes: list[str]

    @property
    def may_run(self) -> bool:
        return self.state in _MAY_RUN


def environment() -> dict[str, str]:
    """Return the environment without Slurm's variables, which would describe the caller's step and not ours."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_"))
    }


def ask(*command: str, limit_s: float = ASKING_S) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=limit_s,
            env=environment(),
        )
    except OSError as error:
        remedy = "Run this on a login node, or use --hosts."
        raise TargetError(f"Cannot run {command[0]}: {error.strerror}.", remedy) from None
    except subprocess.TimeoutExpired:
        raise TargetError(f"Slurm's controller did not answer {command[0]}.", "Try again, or use --hosts.") from None


def look_up(job: str, limit_s: float = ASKING_S) -> SlurmJob | None:
    """Return the job, or None if Slurm does not know it, or no longer does."""
    if not re.fullmatch(r"[0-9]{1,10}(_[0-9]{1,10})?", job):
        remedy = "Give the number that squeue shows, such as 48211 or 48211_3."
        raise UsageError(f"{job!r} is not a Slurm job id.", remedy)
    done = ask("squeue", "--noheader", "--jobs", job, "--format", "%A|%T|%N|%u", limit_s=limit_s)
    if done.returncode and "Invalid job id" not in done.stderr:
        raise TargetError(f"squeue failed: {done.stderr.strip()[:200]}.", "Try again, or use --hosts.")
    rows = [line.split("|") for line in done.stdout.split() if line.count("|") == 3]
    if not rows:
        return None
    number, state, nodes, _ = next((row for row in rows if row[0] == job), rows[0])
    return SlurmJob(number, state, hosts.expand([nodes]) if nodes else [])


def find(job_id: str, limit_s: float = ASKING_S) -> SlurmJob:
    if (job := look_up(job_id, limit_s)) is None:
        raise TargetError(f"Slurm has no job {job_id}.", "`squeue --me` lists yours.")
    return job


def output_files(job: SlurmJob) -> tuple[list[str], int | None]:
    """Return the files to which slurmstepd writes the tasks' output, and the job's user."""
    with contextlib.suppress(TargetError):
        described = ask("scontrol", "show", "job", job.number).stdout
        user = re.search(r"\bUserId=\S*\((\d+)\)", described)
        paths = re.findall(r"^ +Std(?:Out|Err)=(/.*)$", described, re.M)[:2]
        return list(dict.fromkeys(paths)), int(user[1]) if user else None
    return [], None


def running_steps(job: SlurmJob) -> list[str]:
    """Return the numbers of the job's steps, without the batch script and our own step."""
    done = ask("squeue", "--noheader", "--steps", "--jobs", job.number, "--format", "%i|%j")
    # No answer must not read as "no steps", which would cancel the whole job.
    if done.returncode:
        raise TargetError(f"squeue failed: {done.stderr.strip()[:200]}.", f"End job {job.number} by hand.")
    return re.findall(r"^[\d_]+\.(\d+)\|(?!hangdoctor$)", done.stdout, re.M)


def cancel(job: SlurmJob, names: list[str], *options: str) -> None:
    if (done := ask("scancel", *options, *names)).returncode:
        raise TargetError(f"scancel failed: {done.stderr.strip()[:200]}.", f"End job {job.number} by hand.")
