"""The jobs on this host's GPUs, for commands that are given no PID."""

import contextlib
import os
import shlex
import socket
import time
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.errors import TargetError
from hangdoctor.model import Driver, Gap, Snapshot
from hangdoctor.observe.gpu.watcher import GpuWatcher
from hangdoctor.observe.job import discovery
from hangdoctor.observe.linux.environment import command_of
from hangdoctor.observe.recorder import OPERATION_LIMIT_S, Options, probe_worker, record
from hangdoctor.redact.secrets import scrubbed_command
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation


class GpuJob(NamedTuple):
    top: discovery.Member
    pids: list[int]
    user: int | None
    command: str


def _read_driver() -> tuple[Driver, list[Gap], list[int]]:
    with contextlib.closing(GpuWatcher(OPERATION_LIMIT_S, time.monotonic() + 25)) as watcher:
        driver, gaps = watcher.result()
    holders = (holder for gpu in driver.gpus for holder in gpu.holders or () if holder.kind != "graphics")
    return driver, gaps, list(dict.fromkeys(holder.pid for holder in holders if holder.pid))


def _jobs(pids: list[int]) -> Iterator[GpuJob | Operation]:
    yield Operation("the jobs on the GPUs")
    for top, members in discovery.by_job(pids).items():
        command = scrubbed_command(command_of(procfs.live_task(members[0])))
        yield GpuJob(top, members, procfs.owner(members[0]), shlex.join(command))


def _forked_users() -> Iterator[int | Operation]:
    yield Operation("other processes with a GPU open")
    for pid, stat in procfs.Table().stats.items():
        if stat.forked and stat.resident_bytes and procfs.has_a_gpu_open(pid):
            yield pid


def find() -> tuple[Driver, list[GpuJob]]:
    driver, _, pids = _read_driver()
    if not pids:
        return driver, []
    with contextlib.closing(probe_worker()) as worker:
        return driver, worker.call(_jobs, pids).values


def record_holders(options: Options) -> Snapshot:
    driver, gaps, pids = _read_driver()
    if driver.gpus:
        with contextlib.closing(probe_worker()) as worker:
            pids += worker.call(_forked_users).values
    # A process that has ended since is left out. Its row in the driver's list is still reported.
    if alive := [pid for pid in pids if procfs.process_of(pid) and pid != os.getpid()]:
        with contextlib.suppress(TargetError):
            return record(alive, options)
    return Snapshot(socket.gethostname(), live=True, driver=driver, gaps=tuple(gaps))
