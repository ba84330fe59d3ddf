"""The rest of a cluster that a job runs on. It may serve others too, so these processes are read and never killed."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from hangdoctor.knowledge import scheduler_rows
from hangdoctor.model import Process
from hangdoctor.observe.job.process_kinds import ProcessKinds
from hangdoctor.system import procfs


def _place(kinds: ProcessKinds, pid: int) -> scheduler_rows.Place | None:
    # The command line is read only where there is cause, since that read can block.
    paths = list(procfs.open_paths(pid))
    return scheduler_rows.place_of(kinds.command(pid), paths) if scheduler_rows.may_belong(paths) else None


def cluster_of(kinds: ProcessKinds, job: Iterable[int]) -> Iterator[int]:
    """Yield the cluster's daemons on this host, under which its workers run; and its clients, if the job has none."""
    inside = set(kinds.table.family(job))
    places = [place for pid in inside if (place := _place(kinds, pid))]
    if not places:
        return
    folders = {place.folder for place in places}
    lacks_client = all(place.member.part != "client" for place in places)
    for pid, stat in kinds.stats.items():
        place = _place(kinds, pid) if pid not in inside and stat.resident_bytes else None
        if place and place.folder in folders:
            is_client = place.member.part == "client" and kinds.is_python(pid)
            if place.member.is_daemon or (is_client and lacks_client):
                yield pid


def _lineage(process: Process, by_pid: dict[int | None, Process]) -> list[Process]:
    """Return the process, and then its ancestors."""
    lineage = [process]
    while (parent := by_pid.get(lineage[-1].parent)) and len(lineage) <= len(by_pid):
        lineage.append(parent)
    return lineage


def without_other_jobs(processes: list[Process], targets: Iterable[int]) -> list[Process]:
    """Return the processes, with the clients and workers of a shared cluster's other jobs marked as outsiders."""
    if not any(process.pool for process in processes):
        return processes
    by_pid, named = {process.pid: process for process in processes}, set(targets)
    job_of, own_jobs = {}, set()
    for process in by_pid.values():
        lineage = _lineage(process, by_pid)
        job = job_of[process.pid] = next((ancestor.pool.job for ancestor in lineage if ancestor.pool), None)
        is_client = process.pool is not None and process.pool.part == "client"
        is_own = process.pid in named or (is_client and any(ancestor.pid in named for ancestor in lineage))
        if job and is_own:
            own_jobs.add(job)
    others = {pid for pid, job in job_of.items() if job and job not in own_jobs} if own_jobs else set()
    return [
        replace(process, in_job=False, environment=None) if process.pid in others else process for process in processes
    ]
