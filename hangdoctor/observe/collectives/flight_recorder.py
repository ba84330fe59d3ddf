"""Dumps of torch's Flight Recorder: those already written, and those requested through its pipe."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Generator, Iterator
from typing import BinaryIO

from hangdoctor.formats.collectives.flight_recorder import parse_flight_record
from hangdoctor.knowledge.ranks import standard
from hangdoctor.model import FlightRecord, Gap, Process
from hangdoctor.observe.collectives import dump_pipe
from hangdoctor.observe.collectives.dump_owners import Member, is_any_confirmed, reasons_to_skip
from hangdoctor.observe.files import job_files
from hangdoctor.observe.linux.environment import full_environment
from hangdoctor.observe.memory.reader import Maps
from hangdoctor.phrases import numbered
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

_WHAT = "Flight Recorder dumps"
MOST_DUMP_BYTES = 64 << 20
_SHARED_PATH = re.compile(r"(?:/torch/(?:comm_lib|nccl)|^/tmp/nccl)_trace_rank_\d*$")
_UNCONFIRMED = (
    "all your jobs write to that path, and nothing shows that these are this job's (if so, give them to analyze)"
)


def _prefixes(process: Process) -> list[str]:
    variables = (full_environment(procfs.live_task(process.pid or 0)) or {}) | (process.environment or {})
    if chosen := variables.get("TORCH_FR_DUMP_TEMP_FILE") or variables.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):
        return [chosen]
    cache = variables.get("XDG_CACHE_HOME") or f"{variables.get('HOME', '')}/.cache"
    return [f"{cache}/torch/comm_lib_trace_rank_", f"{cache}/torch/nccl_trace_rank_", "/tmp/nccl_trace_rank_"]


def may_dump(process: Process) -> bool:
    variables = {standard().rank, standard().local_rank, standard().port}
    return bool(process.pid and (process.environment or {}).keys() & variables)


def read_prefixes(ranks: list[Process]) -> Iterator[str | Operation]:
    """Yield the prefixes of the paths to which the ranks will write their dumps."""
    yield Operation(_WHAT)
    for rank in ranks:
        yield from (os.path.join(procfs.link(f"/proc/{rank.pid}/cwd"), prefix) for prefix in _prefixes(rank))


def _dump_files(places: dict[str, int]) -> Iterator[tuple[str, float, BinaryIO]]:
    """Yield each dump's path, the time when it was written, and the open file. `places` has a PID for each prefix."""
    for prefix, pid in places.items():
        folder, start = os.path.split(prefix)
        for name in job_files.listing(pid, folder or "."):
            if re.fullmatch(rf"{re.escape(start)}\d*", name):
                path = os.path.join(folder, name)
                with contextlib.suppress(OSError), job_files.regular_file(pid, path) as file:
                    yield path, os.fstat(file.fileno()).st_mtime, file


class _Dumps:
    def __init__(self, places: dict[str, int]) -> None:
        self.places, self.read_at = places, time.time()
        self.by_path: dict[str, FlightRecord] = {}

    def read(self, is_new: Callable[[str, float], bool]) -> Iterator[Operation]:
        for path, written_at, file in _dump_files(self.places):
            if path not in self.by_path and is_new(path, written_at):
                yield Operation(_WHAT, 2)
                with contextlib.suppress(OSError):
                    if record := parse_flight_record(path, file.read(MOST_DUMP_BYTES), int(self.read_at * 1e9)):
                        self.by_path[path] = record


def _request(job: list[Process], dumps: _Dumps, gil_kept: set[int]) -> Generator[Gap | Operation, None, set[str]]:
    """Ask each rank for a dump, and yield a gap for each that gives none. Return the paths of the new dumps."""
    # A file system's clock lags ours, so a new dump is told by a change of its time.
    before = {path: written_at for path, written_at, _ in _dump_files(dumps.places)}
    until = time.monotonic() + dump_pipe.WAIT_S
    sent = (dump_pipe.request_dump(process) for process in job if not process.forked)
    requests = {request.rank: request for request in sent if request}
    if not requests:
        remedy = "start the job with `hangdoctor run`, or set TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
        yield Gap("skipped", "the Flight Recorder", "no rank has the pipe for dump requests open", remedy=remedy)
    awaited = dict(requests)
    while any(not request.read_within_s for request in awaited.values()) and time.monotonic() < until:
        yield Operation(_WHAT, 2)
        time.sleep(0.05)
        yield from dumps.read(lambda path, written_at: written_at != before.get(path))
        for record in dumps.by_path.values():
            awaited.pop(record.rank or 0, None)
    for _, request in sorted(awaited.items()):
        yield dump_pipe.unanswered(request, request.pid in gil_kept)
    return {path for path, record in dumps.by_path.items() if (record.rank or 0) in requests}


def _gaps(records: list[FlightRecord], reasons: dict[str, str]) -> Iterator[Gap]:
    remedy = "give each job a TORCH_FR_DUMP_TEMP_FILE of its own"
    for why in dict.fromkeys(reasons[record.source] for record in records if record.source in reasons):
        ranks = [record.rank or 0 for record in records if reasons.get(record.source) == why]
        yield Gap("skipped", f"{_WHAT} of {numbered('rank', ranks)}", f"ignored, because {why}", remedy=remedy)


def read_dumps(
    job: list[Process], members: list[Member], gil_kept: set[int], request: bool
) -> Iterator[FlightRecord | Gap | Operation]:
    yield Operation(_WHAT, 2)
    ranks = {process.pid: process for process in job if process.pid and may_dump(process)}
    dumps = _Dumps({prefix: pid for pid, process in ranks.items() for prefix in _prefixes(process)})
    requested = (yield from _request(job, dumps, gil_kept)) if request else set()
    job_began = min((member.began_at for member in members if member.pid in ranks), default=0)
    yield from dumps.read(lambda path, written_at: written_at >= job_began)
    if not (records := list(dumps.by_path.values())):
        return
    yield Operation(_WHAT, 2)
    texts = {pid: procfs.read(f"/proc/{procfs.live_task(pid)}/maps") for pid in ranks}
    maps = {pid: Maps(text) for pid, text in texts.items() if text}
    reasons = reasons_to_skip(records, members, maps, dumps.read_at, requested)
    kept = [record for record in records if record.source not in reasons]
    if not is_any_confirmed(kept, members, requested):
        reasons |= {record.source: _UNCONFIRMED for record in kept if _SHARED_PATH.search(record.source)}
    yield from (record for record in records if record.source not in reasons)
    yield from _gaps(records, reasons)
