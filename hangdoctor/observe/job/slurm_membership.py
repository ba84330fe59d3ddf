"""Whether a process is in a Slurm job, as a collector that runs in a step of that job can tell."""

import re
from typing import NamedTuple

from hangdoctor.observe.linux.environment import full_environment, maps_of
from hangdoctor.system import procfs

_STEP_GROUP = re.compile(r"^\d+:[^:]*:(.*?)/step_([^/\n]+)", re.MULTILINE)
# The other steps are Slurm's own, such as `extern`, which adopts the user's ssh sessions.
_STEP_WITH_WORK = re.compile(r"\d+|batch")


class _Step(NamedTuple):
    job: str | None
    step: str | None


class _Group(NamedTuple):
    job_folder: str
    step: str


def _by_environment(pid: int) -> _Step:
    task = procfs.live_task(pid)
    variables = full_environment(task)
    # setproctitle 1.3 overwrites every variable in /proc/PID/environ, after it has moved them elsewhere in memory.
    may_be_overwritten = variables is not None and variables.keys().isdisjoint(("SLURM_JOB_ID", "PATH"))
    if may_be_overwritten:
        variables = full_environment(task, maps_of(task))
    variables = variables or {}
    return _Step(variables.get("SLURM_JOB_ID"), variables.get("SLURM_STEP_ID"))


def _by_control_group(pid: int) -> set[_Group]:
    return {_Group(*match) for match in _STEP_GROUP.findall(procfs.read(f"/proc/{pid}/cgroup"))}


class SlurmMembership:
    def __init__(self, job: str, observer: int) -> None:
        self._job = job
        self._own_step = _by_environment(observer)
        self._own_groups = _by_control_group(observer) if self._own_step.job == job else set()

    def _is_the_jobs_folder(self, folder: str) -> bool:
        """Return whether a cgroup is the job's. Slurm 26.05 names it by SLUID (cgroup_v2.c), so try the observer's."""
        is_the_observers = any(folder == group.job_folder for group in self._own_groups)
        return is_the_observers or folder.endswith(f"/job_{self._job}")

    def includes(self, pid: int) -> bool:
        """Return whether the process, even an orphan, is in the job and outside the observer's step."""
        groups = _by_control_group(pid)
        if groups & self._own_groups:
            return False
        step = _by_environment(pid)
        if step.job is not None and step == self._own_step:
            return False
        folders = (group.job_folder for group in groups if _STEP_WITH_WORK.fullmatch(group.step))
        return step.job == self._job or any(map(self._is_the_jobs_folder, folders))
