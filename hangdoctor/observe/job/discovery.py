"""From any PID of a job to all of it: descendants, sibling ranks and the launcher."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.observe.job.process_kinds import ProcessKinds
from hangdoctor.observe.job.relations import Relations
from hangdoctor.observe.job.scheduler_members import cluster_of
from hangdoctor.observe.job.slurm_membership import in_slurm_job
from hangdoctor.observe.linux.environment import command_of
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

_OWN_PROCESS = re.compile(r"hangdoctor-(?!run)\w+")


class Member(NamedTuple):
    pid: int
    started: int


def members(table: procfs.Table, roots: list[int], observer: int) -> list[Member]:
    """Return the roots and their descendants, less hangdoctor itself, which the job may have started."""
    own = [observer, *(stat.pid for stat in table.stats.values() if _OWN_PROCESS.fullmatch(stat.name))]
    return [Member(pid, table.stats[pid].started) for pid in table.family(roots, without=own)]


def find_job(targets: list[int], observer: int) -> Iterator[list[Member] | Operation]:
    """Yield ever fuller lists of the job. The descendants come first, since reading other processes can block."""
    relations = Relations()
    table = relations.table
    targets = [pid for pid in targets if pid in table.stats]
    yield members(table, targets, observer)
    yield Operation("the list of the job's ranks")
    yield members(table, relations.with_owners(targets)[::-1], observer)
    job = relations.job(targets)
    if parents := [pid for pid in relations.informative_parents(job) if pid not in job]:
        job = relations.job([*job, *parents])
    yield members(table, _oldest_first(table, job), observer)
    yield Operation("the list of the cluster's processes")
    if cluster := list(cluster_of(relations, job)):
        yield members(table, _oldest_first(table, [*job, *cluster]), observer)


def _oldest_first(table: procfs.Table, pids: list[int]) -> list[int]:
    return sorted(pids, key=lambda pid: (table.stats[pid].started, pid))


def find_roots(known: list[Member], earlier: list[Member]) -> Iterator[list[Member] | Operation]:
    """Yield the top processes of the job that `known` belong to. `earlier` are its launchers as found before."""
    yield Operation("the job's launcher and other ranks")
    relations = Relations()
    present = {Member(pid, stat.started) for pid, stat in relations.stats.items() if not stat.ended}
    launchers = {member.pid for member in earlier if member in present}
    job = relations.job((member.pid for member in known if member in present), launchers)
    yield [Member(pid, relations.stats[pid].started) for pid in job]


def descendants(roots: list[int], observer: int) -> list[procfs.Stat]:
    """Return the living `members`. A watchdog asks often, so the whole process table is read only if need be."""
    if not os.path.exists(f"/proc/{observer}/task/{observer}/children"):
        table = procfs.Table()
        return [table.stats[pid] for pid, _ in members(table, roots, observer) if not table.stats[pid].ended]
    pending, seen, living = list(roots), {observer}, []
    for pid in pending:
        stat = None if pid in seen else procfs.stat(pid)
        seen.add(pid)
        if stat and not stat.ended and not _OWN_PROCESS.fullmatch(stat.name):
            living.append(stat)
            tids = procfs.numbered_entries(f"/proc/{pid}/task") if stat.threads > 1 else [pid]
            for tid in tids:
                pending += map(int, procfs.read(f"/proc/{pid}/task/{tid}/children").split())
    return living


def by_job(pids: list[int]) -> dict[Member, list[int]]:
    """Group the PIDs by job. A job's key is its oldest process."""
    relations, jobs = Relations(), dict[Member, list[int]]()
    table, top_of = relations.table, dict[int, Member]()
    for pid in _oldest_first(table, [pid for pid in pids if pid in table.stats]):
        if pid not in top_of:
            roots = _oldest_first(table, relations.job([pid]))
            top_of |= dict.fromkeys(table.family(roots), Member(roots[0], table.stats[roots[0]].started))
        jobs.setdefault(top_of[pid], []).append(pid)
    return jobs


def find_slurm_job(job: str, observer: int) -> Iterator[list[int] | Operation]:
    """Yield the job's processes on this host, less Slurm's own and hangdoctor's."""
    yield Operation("the list of the Slurm job's processes")
    programs = (stat for stat in procfs.Table().stats.values() if stat.resident_bytes)
    candidates = (stat.pid for stat in programs if not stat.name.startswith(("slurmstepd", "hangdoctor", "srun")))
    yield list(in_slurm_job(candidates, job, observer))


def _not_ours(table: procfs.Table, observer: int) -> list[int]:
    """Return every process but hangdoctor and its ancestors."""
    own = set(table.family([observer]))
    while observer in table.stats:
        own.add(observer)
        observer = table.stats[observer].parent
    return [pid for pid, stat in table.stats.items() if pid not in own and not stat.name.startswith("hangdoctor")]


def _of_this_container(kinds: ProcessKinds, pids: list[int], observer: int) -> list[int]:
    """Return the programs of the observer's container. A debug container has none, so there return the pod's."""
    pids = [pid for pid in pids if not kinds.stats[pid].ended and not kinds.only_keeps_a_pod_alive(pid)]
    # A pod's containers may share their PIDs.
    group = procfs.read(f"/proc/{observer}/cgroup")
    return [pid for pid in pids if procfs.read(f"/proc/{pid}/cgroup") == group and not kinds.is_shell(pid)] or pids


def _likeliest_job(kinds: ProcessKinds, pids: list[int]) -> list[int]:
    """Return the processes of the first kind that there is: ranks and GPU holders, Python programs, any program."""
    pythons = list(filter(kinds.is_python, pids))
    scripts = [pid for pid in pythons if not kinds.is_service(pid) and not kinds.is_interactive(pid)]
    holders = list(filter(procfs.has_a_gpu_open, pids))
    ranks = [pid for pid in scripts if kinds.is_known_launcher(pid) or kinds.is_connected_to_store(pid)]
    workers = list(dict.fromkeys([*filter(kinds.is_python, holders), *ranks]))
    programs = [pid for pid in pids if not (kinds.is_shell(pid) and kinds.is_interactive(pid))]
    return next(filter(None, (workers, scripts, holders, pythons)), programs)


def find_matching(pattern: str | None, observer: int) -> Iterator[list[int] | Operation]:
    """Yield ever fuller lists of what `pgrep -f` would find. With no pattern, yield this container's job."""
    kinds, matches = ProcessKinds(), []
    pids = _not_ours(kinds.table, observer)
    yield Operation("the list of the job's processes")
    if pattern is None:
        yield _likeliest_job(kinds, _of_this_container(kinds, pids, observer))
        return
    for pid in pids:
        command = command_of(pid)
        if "--match" not in command and re.search(pattern, " ".join(command)):
            matches.append(pid)
            yield matches
    yield matches
