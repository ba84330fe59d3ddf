"""From any PID of a job to all of it: descendants, sibling ranks and the launcher."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.observe.job.process_kinds import ProcessKinds
from hangdoctor.observe.job.relations import Relations
from hangdoctor.observe.job.scheduler_members import cluster_of
from hangdoctor.observe.job.slurm_membership import SlurmMembership
from hangdoctor.observe.linux.environment import command_of
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Step

_OWN_PROCESS = re.compile(r"hangdoctor-(?!run)\w+")


class Member(NamedTuple):
    pid: int
    started: int


def members(table: procfs.Table, roots: list[int], observer: int) -> list[Member]:
    """The roots and their descendants, less hangdoctor itself, which the job may have started."""
    own = [observer, *(stat.pid for stat in table.stats.values() if _OWN_PROCESS.fullmatch(stat.name))]
    return [Member(pid, table.stats[pid].started) for pid in table.family(roots, without=own)]


def find_job(targets: list[int], observer: int) -> Iterator[list[Member] | Step]:
    """Yields ever fuller answers. The descendants come first, since reading about other processes can block."""
    kinds = ProcessKinds()
    relations, table = Relations(kinds), kinds.table
    targets = [pid for pid in targets if pid in table.stats]
    yield members(table, targets, observer)
    yield Step("looking for the job's other ranks")
    yield members(table, relations.with_owners(targets)[::-1], observer)
    job = relations.job(targets)
    if parents := [pid for pid in relations.informative_parents(job) if pid not in job]:
        job = relations.job([*job, *parents])
    yield members(table, _oldest_first(table, job), observer)
    yield Step("looking for the job's cluster")
    if cluster := list(cluster_of(kinds, job)):
        yield members(table, _oldest_first(table, [*job, *cluster]), observer)


def _oldest_first(table: procfs.Table, pids: list[int]) -> list[int]:
    return sorted(pids, key=lambda pid: (table.stats[pid].started, pid))


def find_roots(known: list[Member], earlier: list[Member]) -> Iterator[list[Member] | Step]:
    """The top processes of the job that `known` belong to. `earlier` were found to be its launchers before."""
    yield Step("looking for the job's launcher and other ranks")
    kinds = ProcessKinds()
    present = {Member(pid, stat.started) for pid, stat in kinds.table.stats.items() if not stat.ended}
    job = Relations(kinds).job(
        (each.pid for each in known if each in present), {each.pid for each in earlier if each in present}
    )
    yield [Member(pid, kinds.table.stats[pid].started) for pid in job]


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
    """Groups the PIDs by job. A job's key is its oldest process."""
    kinds, jobs = ProcessKinds(), dict[Member, list[int]]()
    relations, table, top_of = Relations(kinds), kinds.table, dict[int, Member]()
    for pid in _oldest_first(table, [pid for pid in pids if pid in table.stats]):
        if pid not in top_of:
            roots = _oldest_first(table, relations.job([pid]))
            top_of |= dict.fromkeys(table.family(roots), Member(roots[0], table.stats[roots[0]].started))
        jobs.setdefault(top_of[pid], []).append(pid)
    return jobs


def find_slurm_job(job: str, observer: int) -> Iterator[list[int] | Step]:
    """Yields the job's processes on this host, less Slurm's own and hangdoctor's."""
    membership = SlurmMembership(job, observer)
    yield Step("looking for the Slurm job's processes")
    programs = (stat for stat in procfs.Table().stats.values() if stat.resident_bytes)
    candidates = (stat.pid for stat in programs if not stat.name.startswith(("slurmstepd", "hangdoctor", "srun")))
    yield list(filter(membership.includes, candidates))


def _not_ours(table: procfs.Table, observer: int) -> list[int]:
    """All but hangdoctor and whatever started it."""
    own = set(table.family([observer]))
    while observer in table.stats:
        own.add(observer)
        observer = table.stats[observer].parent
    return [pid for pid, stat in table.stats.items() if pid not in own and not stat.name.startswith("hangdoctor")]


def _in_this_pod(kinds: ProcessKinds, pids: list[int], observer: int) -> list[int]:
    """The job's processes, of the first kind that there is: ranks and GPU holders, Python programs, any program."""
    pids = [pid for pid in pids if not kinds.table.stats[pid].ended or kinds.table.stats[pid].threads > 1]
    pids = [pid for pid in pids if not kinds.only_keeps_a_pod_alive(pid)]
    # A pod's containers may share their PIDs. A debug container has no program of its own.
    group = procfs.read(f"/proc/{observer}/cgroup")
    pids = [pid for pid in pids if procfs.read(f"/proc/{pid}/cgroup") == group and not kinds.is_shell(pid)] or pids
    programs = [pid for pid in pids if not kinds.is_service(pid) and not kinds.is_interactive(pid)]
    pythons = list(filter(kinds.is_python, programs))
    holders = [pid for pid in pids if any(path.startswith("/dev/nvidia") for path in procfs.open_paths(pid))]
    ranks = [pid for pid in pythons if kinds.is_known_launcher(pid) or kinds.is_connected_to_store(pid)]
    workers = [pid for pid in holders if kinds.is_python(pid)] + ranks
    others = [pid for pid in pids if not (kinds.is_shell(pid) and kinds.is_interactive(pid))]
    return list(dict.fromkeys(workers or pythons or holders or list(filter(kinds.is_python, pids)) or others))


def find_matching(pattern: str | None, observer: int) -> Iterator[list[int] | Step]:
    """As `pgrep -f` would. With no pattern, the job that this container is there for."""
    kinds, found = ProcessKinds(), []
    pids = _not_ours(kinds.table, observer)
    yield Step("looking for the job's processes")
    if pattern is None:
        yield _in_this_pod(kinds, pids, observer)
        return
    for pid in pids:
        command = command_of(pid)
        if "--match" not in command and re.search(pattern, " ".join(command)):
            found.append(pid)
            yield found
    yield found
