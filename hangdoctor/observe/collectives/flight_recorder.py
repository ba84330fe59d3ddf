"""Dumps of torch's Flight Recorder: those already written, and those requested through its pipe (torch 2.5 to 2.15)."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

from hangdoctor.formats.flight_recorder import parse_flight_record
from hangdoctor.knowledge.ranks import standard
from hangdoctor.model import FlightRecord, Gap, Process
from hangdoctor.observe.files import job_files
from hangdoctor.observe.linux.environment import full_environment
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Step

_WHAT = "Flight Recorder dumps"
_MOST_BYTES = 64 << 20
# The monitor thread polls its pipe once a second, and a first dump takes a second or more.
_DUMP_WAIT_S = 6.0


def _prefixes(process: Process) -> list[str]:
    variables = (full_environment(procfs.live_task(process.pid or 0)) or {}) | (process.environment or {})
    if chosen := variables.get("TORCH_FR_DUMP_TEMP_FILE") or variables.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):
        return [chosen]
    cache = variables.get("XDG_CACHE_HOME") or f"{variables.get('HOME', '')}/.cache"
    return [f"{cache}/torch/comm_lib_trace_rank_", f"{cache}/torch/nccl_trace_rank_", "/tmp/nccl_trace_rank_"]


def _request_dump(process: Process) -> int | None:
    """Only a pipe that the process itself has open, under the name that torch gives it. Returns the rank."""
    stem = (process.environment or {}).get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE")
    for file in process.files if stem and process.pid else ():
        if file.readable and (
            found := re.fullmatch(rf".*{re.escape(os.path.basename(stem or ''))}(\d+)\.pipe", file.path)
        ):
            with (
                contextlib.suppress(OSError),
                job_files.opened(process.pid or 0, file.path, stat.S_IFIFO, os.O_WRONLY) as fd,
            ):
                os.write(fd, b"1")
                return int(found[1])
    return None


def _dump_files(places: dict[str, int]) -> Iterator[tuple[str, float, BinaryIO]]:
    """Each with the time when it was written."""
    for prefix, pid in places.items():
        folder, start = os.path.split(prefix)
        for name in job_files.listing(pid, folder or "."):
            if re.fullmatch(rf"{re.escape(start)}\d*", name):
                path = os.path.join(folder, name)
                with contextlib.suppress(OSError), job_files.regular_file(pid, path) as file:
                    yield path, os.fstat(file.fileno()).st_mtime, file


def _new_records(
    places: dict[str, int], is_new: Callable[[str, float], bool], have: set[str]
) -> Iterator[FlightRecord]:
    for path, written_at, file in _dump_files(places):
        if (
            path not in have
            and is_new(path, written_at)
            and (record := parse_flight_record(path, file.read(_MOST_BYTES)))
        ):
            have.add(path)
            yield record


def read_dumps(job: list[Process], request: bool) -> Iterator[FlightRecord | Gap | Step]:
    yield Step(_WHAT, 2)
    variables = {standard().rank, standard().local_rank, standard().port}
    ranks = [each for each in job if each.pid and (each.environment or {}).keys() & variables]
    places = {prefix: each.pid or 0 for each in ranks for prefix in _prefixes(each)}
    have: set[str] = set()
    if request:
        # A file system's clock lags ours, so a new dump is told by a change of its time.
        before = {path: written_at for path, written_at, _ in _dump_files(places)}
        until = time.monotonic() + _DUMP_WAIT_S
        awaited = {rank for each in job if not each.forked and (rank := _request_dump(each)) is not None}
        if not awaited:
            remedy = "start the job with `hangdoctor run`, or set TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
            yield Gap("skipped", "the Flight Recorder", "no rank has its pipe open", remedy=remedy)
        while awaited and time.monotonic() < until:
            yield Step(_WHAT, 2)
            time.sleep(0.05)
            for record in _new_records(places, lambda path, written_at: written_at != before.get(path), have):
                awaited.discard(record.rank or 0)
                yield record
        for rank in sorted(awaited):
            yield Gap("stalled", f"the Flight Recorder of rank {rank}", "no dump came; writing one needs the GIL")
    job_began = time.time() - max((each.age_s or 0 for each in ranks), default=0)
    yield from _new_records(places, lambda path, written_at: written_at >= job_began, have)
