"""The part that runs on each host. It always exits 0: Slurm would make any other status the job's own."""

import contextlib
import os
import threading
import time

import msgspec

from hangdoctor.cluster import protocol
from hangdoctor.errors import HangdoctorError, TargetError
from hangdoctor.model import CAPTURE_FORMAT, Capture, Snapshot
from hangdoctor.observe.job import discovery
from hangdoctor.observe.recorder import Options, probe_worker, record
from hangdoctor.observe.recorder.inquiry import inquire
from hangdoctor.redact import Privacy, redacted
from hangdoctor.system import memory_limit
from hangdoctor.system.libc import name_process

_KEEPALIVE_S = 0.5
_printing = threading.Lock()


def _print_line(text: str) -> None:
    """Print a line. An empty keep-alive is skipped while another write blocks, so the deadline is still checked."""
    if _printing.acquire(blocking=bool(text)):
        try:
            print(text, flush=True)
        finally:
            _printing.release()


def _end_with_the_caller(deadline_s: float) -> None:
    """Exit at the deadline, or when a keep-alive line fails: ssh sends no signal when its client has gone."""
    until = time.monotonic() + deadline_s + 1
    with contextlib.suppress(OSError):
        while time.monotonic() < until:
            time.sleep(_KEEPALIVE_S)
            _print_line("")
    os._exit(0)


def _snapshot(request: protocol.Request) -> Snapshot:
    began = time.monotonic()
    memory_limit.offer_to_be_killed_first()
    workers = memory_limit.workers_that_fit()
    with contextlib.closing(probe_worker(deadline=began + request.deadline_s / 2)) as worker:
        if request.slurm_job:
            outcome = worker.call(discovery.find_slurm_job, request.slurm_job, os.getpid())
        else:
            outcome = worker.call(discovery.find_matching, request.match, os.getpid())
    pids = outcome.last()
    if not pids:
        gap = outcome.gap()
        raise TargetError(f"{gap.what}: {gap.why}" if gap else protocol.NO_PROCESS, "")
    time.sleep(min(request.most_wait_s, max(0, request.start_at - time.time())))
    left_s = max(1.5, request.deadline_s - (time.monotonic() - began))
    window_s = min(request.window_s, left_s - 1)
    options = Options(window_s, left_s, request.pause, request.ask_nccl, workers=workers, salt=request.salt)
    snapshot = inquire(pids, request.inquiry, left_s, finds_job=True) if request.inquiry else record(pids, options)
    # Secrets do not leave the host.
    return redacted(Capture(CAPTURE_FORMAT, (snapshot,)), Privacy()).snapshots[0]


def collect(word: str) -> None:
    name_process("hangdoctor-node")
    with contextlib.suppress(OSError):
        print(protocol.hello_line(os.environ.get("SLURMD_NODENAME"), os.environ.get("SLURM_STEP_ID")), flush=True)
        try:
            request = msgspec.json.decode(bytes.fromhex(word), type=protocol.Request)
            threading.Thread(target=_end_with_the_caller, args=(request.deadline_s,), daemon=True).start()
            lines = list(protocol.snapshot_lines(_snapshot(request))) if request.protocol == protocol.PROTOCOL else []
        except Exception as error:
            lines = [protocol.error_line(error.problem if isinstance(error, HangdoctorError) else repr(error))]
        _print_line("\n".join(lines))
