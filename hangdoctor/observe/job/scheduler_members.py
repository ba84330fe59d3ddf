"""The rest of a cluster that a job runs on. It may serve others too, so these processes are read and never killed."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from hangdoctor.knowledge import scheduler_rows
from hangdoctor.model import PoolMember, Process
from hangdoctor.observe.job.process_kinds import ProcessKinds
from hangdoctor.system import procfs


def _place(kinds: ProcessKinds, pid: int) -> scheduler_rows.Place | None:
    # The command line is read only where there is cause, since that read can block.
    paths = list(procfs.open_paths(pid))
    return scheduler_rows.place_of(kinds.command(pid), paths) if scheduler_rows.may_belong(paths) else None


def cluster_of(kinds: ProcessKinds, job: Iterable[int]) -> Iterator[int]:
    """Its daemons on this host, under which the workers run; and its clients, unless the job has one of its own."""
    inside = set(kinds.table.family(job))
    places = [place for pid in inside if (place := _place(kinds, pid))]
    folders = {place.folder for place in places}
    lacks_client = all(place.member.part != "client" for place in places)
    for pid, stat in kinds.table.stats.items() if folders else ():
        place = _place(kinds, pid) if pid not in inside and stat.resident_bytes else None
        if place and place.folder in folders:
            is_client = place.member.part == "client" and kinds.is_python(pid)
            if place.member.is_daemon or (is_client and lacks_client):
                yield pid


def _lineage(process: Process, by_pid: dict[int | None, Process]) -> list[Process]:
    """Itself, and then its ancestors."""
    found = [process]
    while (parent := by_pid.get(found[-1].parent)) and len(found) <= len(by_pid):
        found.append(parent)
    return found


def without_other_jobs(processes: list[Process], targets: Iterable[int]) -> list[Process]:
    """Marks the clients and workers of a shared cluster's other jobs as outsiders."""
    if not any(each.pool for each in processes):
        return processes
    by_pid, named = {each.pid: each for each in processes}, set(targets)
    lineages = {each.pid: _lineage(each, by_pid) for each in processes}

    def member(process: Process) -> PoolMember | None:
        return next((each.pool for each in lineages[process.pid] if each.pool), None)

    def is_started_by_target(process: Process) -> bool:
        is_client = process.pool is not None and process.pool.part == "client"
        return is_client and any(each.pid in named for each in lineages[process.pid])

    own = (member(each) for each in processes if each.pid in named or is_started_by_target(each))
    jobs = {each.job for each in own if each and each.job}

    def is_foreign(process: Process) -> bool:
        found = member(process)
        return bool(jobs and found and found.job and found.job not in jobs)

    return [replace(each, in_job=False, environment=None) if is_foreign(each) else each for each in processes]
