"""Joins the readings of all pasted files into one capture."""

from collections import defaultdict

from msgspec.structs import asdict, replace

from hangdoctor.formats.ps import PsRow
from hangdoctor.importers import nccl_calls
from hangdoctor.importers.logs import with_global_ranks
from hangdoctor.importers.processes import Subject, identify, processes, sources
from hangdoctor.importers.reading import Reading
from hangdoctor.model import CAPTURE_FORMAT, Capture, Driver, FlightRecord, Gap, Gpu, Process, Snapshot, StackTable


def _holder_ids(driver: Driver) -> set[int]:
    return {holder.reported_id for gpu in driver.gpus for holder in gpu.holders or ()}


def _same_machine(first: Driver, second: Driver) -> bool:
    if first.vendor != second.vendor or len(first.gpus) != len(second.gpus):
        return False
    first_ids, second_ids = _holder_ids(first), _holder_ids(second)
    return not first_ids or not second_ids or bool(first_ids & second_ids)


def _joined(old: Gpu, new: Gpu) -> Gpu:
    """Return a GPU with the readings of both tables. Each of nvidia-smi's forms has some that the others lack."""
    known = {name: value for name, value in asdict(old).items() if value is not None}
    both = {"samples": (*old.samples, *new.samples)[-60:], "holders": old.holders or new.holders}
    return replace(new, **known | both)


def _machines(drivers: list[Driver]) -> list[Driver]:
    """Return one table for each machine. Several tables of one machine become its samples."""
    machines: list[Driver] = []
    for driver in sorted(drivers, key=lambda driver: driver.version is None):
        if machines and _same_machine(machines[-1], driver):
            machines[-1] = replace(machines[-1], gpus=tuple(map(_joined, machines[-1].gpus, driver.gpus)))
        else:
            machines.append(driver)
    return machines


def _ranked_by_gpu(job: list[Process], driver: Driver) -> list[Process]:
    """Return the processes with ranks in the GPUs' order, if nothing else numbers them and each has a GPU to itself."""
    if any(process.rank is not None or process.environment for process in job):
        return job
    pids = {process.pid for process in job}
    order = []
    for gpu in driver.gpus:
        users = [holder.pid for holder in gpu.holders or () if holder.pid in pids]
        if len(users) > 1:
            return job
        order += users
    if len(order) < 2 or len(set(order)) < len(order):
        return job
    return [replace(process, rank=order.index(process.pid)) if process.pid in order else process for process in job]


def _subjects(readings: list[Reading]) -> dict[str | None, list[Subject]]:
    """Return the dumped processes by host, without the tracebacks of crashes."""
    by_host: dict[str | None, dict[object, Subject]] = defaultdict(dict)
    for reading in readings:
        for origin, dump in reading.dumps:
            dump.threads = [thread for thread in dump.threads if thread.shows_a_wait or not thread.frames]
            if dump.has_content:
                key, pid = identify(reading.name, origin, dump)
                by_host[origin.host].setdefault(key, Subject(pid, origin.rank)).dumps.append(dump)
    return {host: list(subjects.values()) for host, subjects in by_host.items()}


def _snapshot(host: str | None, subjects: list[Subject], rows: list[PsRow], driver: Driver | None) -> Snapshot:
    table = StackTable()
    job = processes(subjects, rows, table)
    if driver:
        job = _ranked_by_gpu(job, driver)
    reasons = [(subject.dumps[-1].unreadable, subject.pid) for subject in subjects]
    gaps = tuple(Gap("failed", "Python stacks", reason, host, pid) for reason, pid in reasons if reason)
    return Snapshot(
        host, processes=tuple(job), stacks=table.stacks(), sources=sources(subjects), driver=driver, gaps=gaps
    )


def _flight_records(readings: list[Reading]) -> tuple[tuple[FlightRecord, ...], list[Gap]]:
    """Return the records of all files, and what was guessed. NCCL may log each process's calls to a file of its own."""
    logged, guesses = nccl_calls.records_of([end for reading in readings for end in reading.communicators])
    return (*(record for reading in readings for record in reading.flight_records), *logged), guesses


def capture_of(readings: list[Reading]) -> Capture:
    """Return a snapshot for each host. The first also gets all that names no host: tables, logs and records."""
    machines = _machines([driver for reading in readings for driver in reading.drivers])
    rows = [row for reading in readings for row in reading.rows]
    first_host, *other_hosts = (_subjects(readings) or {None: []}).items()
    records, guesses = _flight_records(readings)
    first = _snapshot(*first_host, rows, machines[0] if machines else None)
    first = replace(
        first,
        gaps=(*first.gaps, *guesses),
        logs=tuple(with_global_ranks([log for reading in readings for log in reading.logs])),
        xids=tuple(xid for reading in readings for xid in reading.xids) or None,
        flight_records=records,
        ras=tuple(reply for reading in readings for reply in reading.ras),
    )
    others = [_snapshot(host, subjects, [], None) for host, subjects in other_hosts]
    others += [Snapshot(driver=driver) for driver in machines[1:]]
    return Capture(CAPTURE_FORMAT, (first, *others), inputs=tuple(reading.summary() for reading in readings))
