"""What is read once, after the samples: source lines, logs, versions, the kernel's log and NCCL's own records."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import cycle
from typing import Any, TypeVar

from msgspec.structs import replace

from hangdoctor.knowledge.paths import is_library, owner
from hangdoctor.model import FlightRecord, Frame, Gap, Log, Machine, Process, RasCommunicator, Snapshot, SourceLine
from hangdoctor.observe import machine
from hangdoctor.observe.collectives import dump_owners, dump_pipe, flight_recorder, ras_query
from hangdoctor.observe.files import caches, commits, logs, pool_status
from hangdoctor.observe.files.sources import read_sources
from hangdoctor.observe.gpu import kernel_log
from hangdoctor.observe.linux.environment import INLINE
from hangdoctor.observe.packages import read_packages
from hangdoctor.observe.workers import Worker
from hangdoctor.redact.strangers import without_strangers
from hangdoctor.system.child import Outcome
from hangdoctor.system.child_main import Step

T = TypeVar("T")
KERNEL_LOG = kernel_log.NAME
_MOST_PROGRAMS = 4


def _lines_in_use(snapshot: Snapshot) -> dict[str, tuple[int, set[int]]]:
    wanted: dict[str, tuple[int, set[int]]] = {}
    called = {
        record.pid: {Frame(*frame) for entry in record.entries for frame in entry.stack}
        for record in snapshot.flight_records
    }
    for process in snapshot.processes:
        samples = [each.samples for each in process.threads] + [each.samples for each in process.tasks]
        numbers = {sample.stack for each in samples for sample in each if sample.stack is not None}
        for frame in called.get(process.pid, set()).union(*(snapshot.stacks[number] for number in numbers)):
            has_source = frame.file and (frame.file[0] != "<" or frame.file.startswith(INLINE))
            if process.pid and not process.vanished and has_source and frame.file and frame.line:
                wanted.setdefault(frame.file, (process.pid, set()))[1].add(frame.line)
    return dict(sorted(wanted.items()))


def _python_programs(job: list[Process]) -> list[int]:
    """Return a process of each of the job's first few Python programs. Ranks import alike, and a launcher less."""
    pids = {process.command: process.pid for process in job if process.python and not _is_a_daemon(process)}
    return [pid for pid in pids.values() if pid][:_MOST_PROGRAMS]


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
    wanted = {file: lines for file, lines in _lines_in_use(snapshot).items() if not is_library(file)}
    found = worker.call(read_sources, wanted).values
    return replace(snapshot, sources=tuple(each for each in found if isinstance(each, SourceLine)))


def complete(
    snapshot: Snapshot,
    workers: list[Worker],
    log_positions: dict[logs.LogFile, int | None],
    py_spy: str | None,
    ask_nccl: bool,
) -> tuple[Snapshot, list[Gap]]:
    """Each kind is a probe of its own, so that one hung mount costs only what lies on it."""
    snapshot = without_strangers(snapshot)
    in_turn = cycle(workers)
    started: list[Future[Outcome[Any]]] = []

    def start(probe: Callable[..., Iterator[T | Step]], *arguments: object) -> Callable[[], list[T]]:
        work = next(in_turn).begin(probe, *arguments)
        started.append(work)
        return lambda: work.result().values

    job = [process for process in snapshot.processes if process.in_job and not process.vanished and not process.exit]
    first = job[0].pid if job else None
    oldest_s = max((process.age_s or 0 for process in snapshot.processes if process.in_job), default=0)
    files = _lines_in_use(snapshot)
    frameless = any(not (each.stack or each.finished) for record in snapshot.flight_records for each in record.entries)
    own = start(read_sources, {file: lines for file, lines in files.items() if not is_library(file)}, frameless)
    library = start(read_sources, {file: lines for file, lines in files.items() if is_library(file)})
    # A shared cluster's daemons and other jobs write logs that are not this job's to post.
    writers = {each.pid for each in snapshot.processes if each.in_job and not _is_a_daemon(each)}
    positions = log_positions or dict.fromkeys(logs.log_files(job))
    tails = start(logs.read_logs, {log: at for log, at in positions.items() if writers.intersection(log.pids)})
    statuses = start(pool_status.read_statuses, paths) if (paths := pool_status.status_files(job)) else list
    host = start(machine.read_machine, py_spy)
    kernel = start(kernel_log.read_kernel_log, oldest_s)
    programs = _python_programs(job)
    packages = start(read_packages, programs, list(files)) if programs else list
    script = _script(snapshot, job)
    commit = start(commits.read_commit, *script) if script else list
    shared_memory = start(machine.read_shared_memory, first) if first else list
    # A launcher compiles nothing, so the last Python process is asked.
    compiling = next((each.pid for each in reversed(job) if each.python), None)
    folders = start(caches.read_caches, compiling) if compiling else list
    # These two probes need no samples, which would be slow to send.
    outlines = [replace(process, threads=(), tasks=(), samples=()) for process in job]
    gil_kept = {process.pid for process in job if dump_pipe.keeps_the_gil(process)}
    dumps = start(flight_recorder.read_dumps, outlines, dump_owners.members_of(snapshot, job), gil_kept, ask_nccl)
    versions = next(iter(packages()), {})
    replies = start(ras_query.ask, outlines, versions, ras_query.is_initialising(snapshot)) if ask_nccl else list

    results: list[object] = [*own(), *library(), *kernel(), *dumps(), *replies()]
    free = next(iter(shared_memory()), None)
    snapshot = replace(
        snapshot,
        processes=tuple(
            replace(each, shm_free_bytes=free) if each.pid == first else each for each in snapshot.processes
        ),
        sources=tuple(each for each in results if isinstance(each, SourceLine)),
        logs=(*tails(), *(each for each in results if isinstance(each, Log))),
        machine=next(iter(host()), Machine()),
        packages=versions,
        commit=next(iter(commit()), None),
        caches=tuple(folders()),
        pools=tuple(statuses()),
        xids=next((each.xids for each in results if isinstance(each, kernel_log.Xids)), None),
        flight_records=(*snapshot.flight_records, *(each for each in results if isinstance(each, FlightRecord))),
        ras=tuple(each for each in results if isinstance(each, RasCommunicator)),
    )
    gaps = [gap for work in started if (gap := work.result().gap())]
    return snapshot, list(dict.fromkeys([*gaps, *(each for each in results if isinstance(each, Gap))]))
