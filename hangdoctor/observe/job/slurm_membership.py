"""Which processes are in a Slurm job, as a collector that runs in a step of that job can tell."""

import re
from collections.abc import Iterable, Iterator

from hangdoctor.observe.linux.environment import full_environment
from hangdoctor.observe.memory.reader import maps_of
from hangdoctor.system import procfs

_STEP_GROUP = re.compile(r"^\d+:[^:]*:(.*?)/step_([^/\n]+)", re.MULTILINE)
# The other steps are Slurm's own, such as `extern`, which adopts the user's ssh sessions.
_STEP_WITH_WORK = re.compile(r"\d+|batch")


def _job_and_step(pid: int) -> tuple[str | None, str | None]:
    task = procfs.live_task(pid)
    variables = full_environment(task)
    # setproctitle 1.3 overwrites every variable in /proc/PID/environ, after it has moved them elsewhere in memory.
    if variables is not None and variables.keys().isdisjoint(("SLURM_JOB_ID", "PATH")):
        variables = full_environment(task, maps_of(task))
    variables = variables or {}
    return variables.get("SLURM_JOB_ID"), variables.get("SLURM_STEP_ID")


def _step_groups(pid: int) -> set[tuple[str, str]]:
    """Return the job's folder and the step, for each of the process's control groups that is a step's."""
    return set(_STEP_GROUP.findall(procfs.read(f"/proc/{pid}/cgroup")))


def in_slurm_job(pids: Iterable[int], job: str, observer: int) -> Iterator[int]:
    """Yield the processes, even orphans, that are in the job and outside the observer's step."""
    own_job, own_step = _job_and_step(observer)
    own_groups = _step_groups(observer) if own_job == job else set()
    # Slurm 26.05 names a job's cgroup by SLUID (cgroup_v2.c), so the observer's folders count too.
    own_folders = {folder for folder, _ in own_groups}
    for pid in pids:
        if (groups := _step_groups(pid)) & own_groups:
            continue
        its_job, its_step = _job_and_step(pid)
        if its_job is not None and (its_job, its_step) == (own_job, own_step):
            continue
        folders = (folder for folder, step in groups if _STEP_WITH_WORK.fullmatch(step))
        if its_job == job or any(folder in own_folders or folder.endswith(f"/job_{job}") for folder in folders):
            yield pid
