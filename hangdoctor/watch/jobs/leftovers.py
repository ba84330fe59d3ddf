"""What an ended job still holds, and the next run needs: its processes, and their GPU memory."""

import contextlib
import time
from collections.abc import Callable

from hangdoctor.model import Capture, Driver, Gpu
from hangdoctor.observe.gpu.watcher import GpuWatcher
from hangdoctor.observe.recorder import OPERATION_LIMIT_S
from hangdoctor.phrases import duration, size
from hangdoctor.watch.jobs.local_job import LocalJob

_MOST_WAIT_S = 120.0
_POLL_S = 1.0
_READ_LIMIT_S = 25.0


def _unlisted_bytes(gpu: Gpu) -> int:
    """Return the memory in use that belongs to no process in the driver's list."""
    used = gpu.samples[-1].used_bytes if gpu.samples else None
    return (used or 0) - sum(holder.used_bytes or 0 for holder in gpu.holders or ())


def _job_gpus(capture: Capture) -> list[tuple[Gpu, dict[int, int]]]:
    """Return each GPU that the job is on, with the bytes of each of its holders, by the driver's id for it."""
    used = []
    for snapshot in capture.snapshots:
        pids = {process.pid for process in snapshot.processes if process.in_job and not process.pool}
        gpus = snapshot.driver.gpus if snapshot.driver else ()
        for gpu in gpus:
            held = {holder.reported_id: holder.used_bytes or 0 for holder in gpu.holders or () if holder.pid in pids}
            if held:
                used.append((gpu, held))
    return used


def held_memory(hung: Capture, driver: Driver) -> str | None:
    """Return what the driver shows to be left of the hung job's GPU memory, or None if that is free."""
    gpus_now = {gpu.index: gpu for gpu in driver.gpus}
    for before, held in _job_gpus(hung):
        gpu = gpus_now.get(before.index)
        if gpu is None or driver.stalled_call:
            return f"GPU {before.index} cannot be read"
        for holder in gpu.holders or ():
            if holder.reported_id in held:
                return f"GPU {gpu.index} still lists the job's pid {holder.reported_id}"
        lost = _unlisted_bytes(gpu) - _unlisted_bytes(before)
        if lost > sum(held.values()) / 2 > 0:
            return f"GPU {gpu.index} still has {size(lost)} in use, which the driver lists under no process"
    return None


def _left_over(job: LocalJob) -> str | None:
    if pids := job.living_pids():
        return f"pid {pids[0]} has not ended"
    hung = job.outline
    if hung is None or not _job_gpus(hung):
        return None
    with contextlib.closing(GpuWatcher(OPERATION_LIMIT_S, time.monotonic() + _READ_LIMIT_S)) as watcher:
        return held_memory(hung, watcher.result()[0])


def await_release(job: LocalJob, say: Callable[[str], None], is_called_off: Callable[[], bool]) -> str | None:
    """Return what is still held when the time is up or the restart is called off, or None once all is free."""
    until, is_said = time.monotonic() + _MOST_WAIT_S, False
    while (left := _left_over(job)) and time.monotonic() < until and not is_called_off():
        if not is_said:
            say(f"{left}; the restart waits for up to {duration(_MOST_WAIT_S)}")
            is_said = True
        time.sleep(_POLL_S)
    return left
