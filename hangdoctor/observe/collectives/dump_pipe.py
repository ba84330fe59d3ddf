"""Asks a rank for a Flight Recorder dump through its pipe (torch 2.5 to 2.15), and says why none came."""

import contextlib
import fcntl
import os
import re
import stat
import termios
from typing import NamedTuple

from hangdoctor.model import Gap, Process
from hangdoctor.observe.files import job_files

# torch's monitor thread reads the pipe once a second if dump-on-timeout is on, and else once in each heartbeat
# timeout (ProcessGroupNCCL.cpp, 2.13). A first dump takes a second or more.
WAIT_S = 6.0
_HEARTBEAT_S = 480
_OFF = ("0", "n", "no", "f", "false")


class Request(NamedTuple):
    rank: int
    pid: int
    pipe: str
    read_within_s: int | None
    """How often torch reads the pipe, if the job's variables make that too seldom to wait for."""


def _slow_period_s(variables: dict[str, str]) -> int | None:
    timeout = variables.get("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", "")
    period_s = int(timeout) if re.fullmatch(r"[0-9]{1,9}", timeout) else _HEARTBEAT_S
    return period_s if variables.get("TORCH_NCCL_DUMP_ON_TIMEOUT", "").lower() in _OFF and period_s >= WAIT_S else None


def request_dump(process: Process) -> Request | None:
    """Ask for a dump, but only through a pipe that the process has open under the name that torch gives it."""
    variables = process.environment or {}
    if not process.pid or not (stem := variables.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE")):
        return None
    for path in (file.path for file in process.files if file.readable):
        if name := re.fullmatch(rf".*{re.escape(os.path.basename(stem))}(\d+)\.pipe", path):
            with contextlib.suppress(OSError), job_files.opened(process.pid, path, stat.S_IFIFO, os.O_WRONLY) as fd:
                os.write(fd, b"1")
                return Request(int(name[1]), process.pid, path, _slow_period_s(variables))
    return None


def _is_unread(request: Request) -> bool:
    with contextlib.suppress(OSError), job_files.opened(request.pid, request.pipe, stat.S_IFIFO, os.O_WRONLY) as fd:
        return any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))
    return False


def keeps_the_gil(process: Process) -> bool:
    """Return whether one thread had the GIL in every sample, and never left its line."""
    return any(
        len(thread.samples) > 1
        and all(sample.has_gil for sample in thread.samples)
        and len({sample.stack for sample in thread.samples}) == 1
        for thread in process.threads
    )


def unanswered(request: Request, gil_kept: bool) -> Gap:
    what = f"the Flight Recorder of rank {request.rank}"
    later = "attach again in a few minutes, once the dump is written"
    if request.read_within_s:
        why = f"with TORCH_NCCL_DUMP_ON_TIMEOUT off, torch checks for requests only once in {request.read_within_s} s"
        return Gap("skipped", what, why, remedy=later)
    if _is_unread(request):
        cause = "with TORCH_NCCL_DUMP_ON_TIMEOUT off, the default in older versions, that takes minutes"
        return Gap("stalled", what, f"torch has not read the request; {cause}", remedy=later)
    gil = "; writing one needs the GIL, which one thread held in every sample" if gil_kept else ""
    return Gap("stalled", what, f"torch read the request, but wrote no dump within {WAIT_S:.0f} s{gil}")
