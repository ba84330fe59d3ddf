"""What is read once, after the samples: source lines, logs, versions, the kernel's log and NCCL's own records."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import cycle
from typing import Any, TypeVar

from msgspec.structs import replace

from hangdoctor import model
from hangdoctor.knowledge.paths import is_library, owner
from hangdoctor.model import Frame, Gap, Process, Snapshot, SourceLine
from hangdoctor.observe import machine
from hangdoctor.observe.collectives import dump_owners, dump_pipe, flight_recorder, ras_query
from hangdoctor.observe.files import commits, logs
from hangdoctor.observe.files.sources import read_sources
from hangdoctor.observe.gpu import kernel_log
from hangdoctor.observe.linux.environment import INLINE
from hangdoctor.observe.packages import read_packages
from hangdoctor.observe.workers import Worker
from hangdoctor.redact.strangers import without_strangers
from hangdoctor.system.child import Outcome
from hangdoctor.system.child_main import Operation

T = TypeVar("T")
_MOST_PROGRAMS = 4

_Lines = dict[str, tuple[int, set[int]]]
"""For each file, a process that runs it and the line numbers."""


class _Probes:
    """Runs probes side by side, on the workers in turn."""

    def __init__(self, workers: list[Worker]) -> None:
        self._workers = cycle(workers)
        self._started: list[tuple[object, Future[Outcome[Any]]]] = []

    def start(self, probe: Callable[..., Iterator[Any]], *arguments: object) -> None:
        self._started.append((probe, next(self._workers).begin(probe, *arguments)))

    def answer_of(self, probe: Callable[..., Iterator[T | Operation]]) -> T | None:
        """Wait for one probe, and return its value. A probe that was not started has none."""
        return next((future.result().last() for started, future in self._started if started is probe), None)

    def all_of(self, kind: type[T]) -> tuple[T, ...]:
        """Wait for every probe, and return the values of this type."""
        values = (value for _, future in self._started for value in future.result().values)
        return tuple(value for value in values if isinstance(value, kind))

    def gaps(self) -> list[Gap]:
        failures = filter(None, (future.result().gap() for _, future in self._started))
        return list(dict.fromkeys([*failures, *self.all_of(Gap)]))


def living_job(snapshot: Snapshot) -> list[Process]:
    return [process for process in snapshot.processes if process.in_job and not process.vanished and not process.exit]


def _has_source(file: str) -> bool:
    return not file.startswith("<") or file.startswith(INLINE)


def _lines_in_use(snapshot: Snapshot) -> _Lines:
    """Return the lines in the stacks of threads, tasks and recorded collectives."""
    wanted: _Lines = {}
    call_sites = {
        record.pid: {Frame(*frame) for entry in record.entries for frame in entry.stack}
        for record in snapshot.flight_records
    }
    for process in snapshot.processes:
        if not process.pid or process.vanished:
            continue
        numbers = {sample.stack for thread in process.threads for sample in thread.samples}
        numbers |= {sample.stack for task in process.tasks for sample in task.samples}
        stacks = [snapshot.stacks[number] for number in numbers if number is not None]
        stacks += (spot.frames for thread in process.threads for spot in thread.spots)
        for frame in call_sites.get(process.pid, set()).union(*stacks):
            if frame.file and frame.line and _has_source(frame.file):
                wanted.setdefault(frame.file, (process.pid, set()))[1].add(frame.line)
    return dict(sorted(wanted.items()))


def _own_lines(lines: _Lines) -> _Lines:
    return {file: lines[file] for file in lines if not is_library(file)}


def _is_a_daemon(process: Process) -> bool:
    return bool(process.pool and process.pool.is_daemon)


def _script(snapshot: Snapshot, job: list[Process]) -> tuple[int, str] | None:
    """Return the outermost file of the user's own in a main thread, and a process that runs it."""
    for process in job:
        samples = (sample for thread in process.threads if thread.main for sample in thread.samples)
        stack = next((snapshot.stacks[sample.stack] for sample in samples if sample.stack is not None), ())
        for file in (frame.file or "" for frame in reversed(stack)):
            if process.pid and file.endswith(".py") and owner(file) == "user":
                return process.pid, file
    return None


def with_own_sources(snapshot: Snapshot, worker: Worker) -> Snapshot:
    values = worker.call(read_sources, _own_lines(_lines_in_use(snapshot))).values
    return replace(snapshot, sources=tuple(line for line in values if isinstance(line, SourceLine)))


def _start_files(probes: _Probes, snapshot: Snapshot, lines: _Lines, positions: logs.Positions) -> None:
    """Start the probes of the job's source lines and logs."""
    pending = (entry for record in snapshot.flight_records for entry in record.entries if not entry.finished)
    with_backward = any(not entry.stack for entry in pending)
    probes.start(read_sources, _own_lines(lines), with_backward)
    probes.start(read_sources, {file: lines[file] for file in lines if is_library(file)})
    # A shared cluster's daemons and other jobs write logs that are not this job's to post.
    writers = {process.pid for process in snapshot.processes if process.in_job and not _is_a_daemon(process)}
    positions = positions or dict.fromkeys(logs.log_files(living_job(snapshot)))
    probes.start(logs.read_logs, {log: positions[log] for log in positions if writers.intersection(log.pids)})


def _start_setup(probes: _Probes, snapshot: Snapshot, files: list[str], py_spy: str | None) -> None:
    """Start the probes of what the job runs on: its scheduler, host, packages, commit and caches."""
    job = living_job(snapshot)
    if paths := logs.status_files(job):
        probes.start(logs.read_statuses, paths)
    probes.start(machine.read_machine, py_spy)
    oldest_s = max((process.age_s or 0 for process in snapshot.processes if process.in_job), default=0)
    probes.start(kernel_log.read_kernel_log, oldest_s)
    # One process is asked for each Python program. Ranks import alike, and a launcher less.
    pids = {process.command: process.pid for process in job if process.python and not _is_a_daemon(process)}
    if programs := [pid for pid in pids.values() if pid][:_MOST_PROGRAMS]:
        probes.start(read_packages, programs, files)
    if script := _script(snapshot, job):
        probes.start(commits.read_commit, *script)
    if job and job[0].pid:
        probes.start(machine.read_shared_memory, job[0].pid)
    # A launcher compiles nothing, so the last Python process is asked.
    if last_python := next((process.pid for process in reversed(job) if process.python), None):
        probes.start(machine.read_caches, last_python)


def _start_collectives(probes: _Probes, snapshot: Snapshot, ask_nccl: bool) -> None:
    job = living_job(snapshot)
    # These two probes need no samples, which would be slow to send.
    outlines = [replace(process, threads=(), tasks=(), samples=()) for process in job]
    gil_kept = {process.pid for process in job if dump_pipe.keeps_the_gil(process)}
    probes.start(flight_recorder.read_dumps, outlines, dump_owners.members_of(snapshot, job), gil_kept, ask_nccl)
    if ask_nccl:
        probes.start(ras_query.ask, outlines, ras_query.is_initialising(snapshot))


def complete(
    snapshot: Snapshot,
    workers: list[Worker],
    log_positions: logs.Positions,
    py_spy: str | None,
    ask_nccl: bool,
    meanwhile: Callable[[], object],
) -> tuple[Snapshot, list[Gap]]:
    """Return the snapshot with its context. Each part has its own probe, so a hung mount costs only what is on it."""
    snapshot = without_strangers(snapshot)
    probes, lines = _Probes(workers), _lines_in_use(snapshot)
    _start_files(probes, snapshot, lines, log_positions)
    _start_setup(probes, snapshot, list(lines), py_spy)
    _start_collectives(probes, snapshot, ask_nccl)
    meanwhile()

    first_pid = next((process.pid for process in living_job(snapshot)), None)
    free_bytes = probes.answer_of(machine.read_shared_memory)
    snapshot = replace(
        snapshot,
        processes=tuple(
            replace(process, shm_free_bytes=free_bytes) if process.pid == first_pid else process
            for process in snapshot.processes
        ),
        sources=probes.all_of(SourceLine),
        logs=probes.all_of(model.Log),
        machine=probes.answer_of(machine.read_machine) or model.Machine(),
        packages=probes.answer_of(read_packages) or {},
        commit=probes.answer_of(commits.read_commit),
        caches=probes.all_of(model.CompileCache),
        pools=probes.all_of(model.PoolStatus),
        xids=next((log.xids for log in probes.all_of(kernel_log.Xids)), None),
        flight_records=(*snapshot.flight_records, *probes.all_of(model.FlightRecord)),
        ras=probes.all_of(model.RasCommunicator),
    )
    return snapshot, probes.gaps()
