"""From any PID of a job to all of it: descendants, sibling ranks and the launcher."""

import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.observe import procfs
from hangdoctor.observe.environment import allowed_environment, command_of, maps_of
from hangdoctor.observe.worker_main import Step

_RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "JSM_NAMESPACE_RANK",
)
# A parent of these kinds has other children than the job.
_NOT_A_LAUNCHER = re.compile(
    r"-?(ba|da|z|k|c|tc|fi)?sh|sshd.*|tmux.*|screen|SCREEN|systemd|init|tini|docker-init|dumb-init|su|sudo|cron"
    r"|slurmd|slurmstepd|raylet|containerd.*|supervisord|jupyter.*|node|code.*|hangdoctor.*"
)
_WORKER_TITLE = re.compile(r"pt_data_worker|VLLM::|sglang::")
_WORKER_COMMAND = re.compile(r"multiprocess(ing)?\.(spawn|forkserver|resource_tracker)|loky\.backend")
_OWN_PROCESS = re.compile(r"hangdoctor-(?!run)\w+")


class Member(NamedTuple):
    pid: int
    started: int


class _Search:
    def __init__(self) -> None:
        self.table = procfs.Table()
        self.command = functools.cache(command_of)
        self.environment = functools.cache(self._environment)

    def _environment(self, pid: int) -> dict[str, str]:
        is_python = re.match(r"python|pt_|ray::|VLLM|sglang", self.table.stats[pid].name)
        return allowed_environment(pid, maps_of(pid) if is_python else None) or {}

    def is_rank(self, pid: int) -> bool:
        variables = self.environment(pid)
        return any(name in variables for name in _RANK_VARIABLES) or variables.get("SLURM_STEP_NUM_TASKS", "1") != "1"

    def identity(self, pid: int) -> tuple[str | None, ...] | None:
        """What the ranks of one job share, and those of another job on this host do not."""
        variables = self.environment(pid)
        names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")
        if not self.is_rank(pid) or not variables.keys() & {"MASTER_PORT", "PMIX_NAMESPACE", "SLURM_STEP_ID"}:
            return None
        return *(variables.get(name) for name in names), procfs.link(f"/proc/{pid}/ns/net")

    def belongs_to_parent(self, pid: int) -> bool:
        stat = self.table.stats[pid]
        parent = self.table.stats.get(stat.parent)
        if parent is None or (stat.parent == 1 and self.command(1)[:1] != self.command(pid)[:1]):
            return False
        if self.is_rank(pid):
            return self.is_rank(parent.pid) or not _NOT_A_LAUNCHER.fullmatch(parent.name)
        if _NOT_A_LAUNCHER.fullmatch(parent.name):
            return False
        if stat.ended or _WORKER_TITLE.match(stat.name):
            return stat.session == parent.session
        command = self.command(pid)
        if stat.forked:
            return command == self.command(parent.pid)
        return bool(_WORKER_COMMAND.search(" ".join(command))) and stat.session == parent.session

    def top(self, pid: int) -> int:
        while self.belongs_to_parent(pid):
            pid = self.table.stats[pid].parent
        return pid

    def fellows(self, pid: int) -> Iterator[int]:
        """Ranks that a shell, Slurm or Ray started, and workers orphaned together."""
        stat, identity, user = self.table.stats[pid], self.identity(pid), procfs.owner(pid)
        for candidate in self.table.stats.values() if identity or stat.forked else ():
            if candidate.pid == pid or not candidate.resident_bytes or procfs.owner(candidate.pid) != user:
                continue
            twin = (
                stat.forked
                and candidate.forked
                and (candidate.parent, candidate.session) == (stat.parent, stat.session)
            )
            if twin and self.command(candidate.pid) == self.command(pid):
                yield candidate.pid
            elif identity and self.identity(candidate.pid) == identity:
                yield self.top(candidate.pid)


def members(table: procfs.Table, roots: list[int], observer: int) -> list[Member]:
    """The roots and their descendants, less hangdoctor itself, which the job may have started."""
    own = [observer, *(stat.pid for stat in table.stats.values() if _OWN_PROCESS.fullmatch(stat.name))]
    return [Member(pid, table.stats[pid].started) for pid in table.family(roots, without=own)]


def find_job(targets: list[int], observer: int) -> Iterator[list[Member] | Step]:
    """The descendants come first, since reading about the relatives can block."""
    search = _Search()
    targets = [pid for pid in targets if pid in search.table.stats]
    yield members(search.table, targets, observer)
    yield Step("looking for the job's other ranks")
    tops = [search.top(pid) for pid in targets]
    yield members(search.table, [*tops, *targets], observer)
    fellows = [other for top in dict.fromkeys(tops) for other in search.fellows(top) if other != observer]
    yield members(search.table, [*tops, *targets, *fellows], observer)


def find_tops(targets: list[int]) -> Iterator[list[Member] | Step]:
    yield Step("looking for the job's launcher")
    yield list(by_job(targets))


def descendants(roots: list[int], observer: int) -> list[procfs.Stat]:
    """As `members`, and only the living. A watchdog asks often, so the whole process table is read only if need be."""
    if not os.path.exists(f"/proc/{observer}/task/{observer}/children"):
        table = procfs.Table()
        return [table.stats[pid] for pid, _ in members(table, roots, observer) if not table.stats[pid].ended]
    pids, found = dict.fromkeys(roots), []
    pending = list(pids)
    for pid in pending:
        if (stat := procfs.stat(pid)) and pid != observer and not stat.ended and not _OWN_PROCESS.fullmatch(stat.name):
            found.append(stat)
            for tid in procfs.numbered_entries(f"/proc/{pid}/task") if stat.threads > 1 else (pid,):
                children = [
                    child
                    for word in procfs.read(f"/proc/{pid}/task/{tid}/children").split()
                    if (child := int(word)) not in pids
                ]
                pids.update(dict.fromkeys(children))
                pending += children
    return found


def by_job(pids: list[int]) -> dict[Member, list[int]]:
    search, jobs = _Search(), dict[object, tuple[Member, list[int]]]()
    for pid in (pid for pid in pids if pid in search.table.stats):
        top = search.top(pid)
        jobs.setdefault(search.identity(top) or top, (Member(top, search.table.stats[top].started), []))[1].append(pid)
    return dict(jobs.values())


def find_slurm_job(job: str, observer: int) -> Iterator[list[int] | Step]:
    """By environment and by control group, each of which also finds orphans."""
    search, found = _Search(), []
    own_step = (search.environment(observer).get("SLURM_JOB_ID"), search.environment(observer).get("SLURM_STEP_ID"))
    yield Step("looking for the Slurm job's processes")
    for pid, stat in search.table.stats.items():
        if stat.resident_bytes and not stat.name.startswith(("slurmstepd", "hangdoctor", "srun")):
            variables = allowed_environment(procfs.live_task(pid)) or {}
            step = (variables.get("SLURM_JOB_ID"), variables.get("SLURM_STEP_ID"))
            in_group = re.search(rf"/job_{re.escape(job)}/step_(\d+|batch)", procfs.read(f"/proc/{pid}/cgroup"))
            if (step[0] == job or in_group) and not (step == own_step and step[0]):
                found.append(pid)
    yield found


def find_matching(pattern: str, observer: int) -> Iterator[list[int] | Step]:
    """As `pgrep -f` would, less hangdoctor and whatever started it, whose arguments hold the pattern too."""
    table, own, found = procfs.Table(), set(), []
    own.update(table.family([observer]))
    while observer in table.stats:
        own.add(observer)
        observer = table.stats[observer].parent
    yield Step("looking for matching processes")
    for pid, stat in table.stats.items():
        if pid not in own and not stat.name.startswith("hangdoctor"):
            command = command_of(pid)
            if "--match" not in command and re.search(pattern, " ".join(command)):
                found.append(pid)
                yield found
    yield found
