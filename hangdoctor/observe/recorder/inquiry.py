"""Reads the variables that a verdict calls for, in a worker that can be abandoned."""

import contextlib
import os
import time

from hangdoctor.model import Snapshot
from hangdoctor.model.variables import Inquiry
from hangdoctor.observe.job import discovery
from hangdoctor.observe.probe.inquiry_entry import answer
from hangdoctor.observe.recorder import probe_worker


def inquire(pids: list[int], inquiry: Inquiry, limit_s: float, finds_job: bool = False) -> Snapshot:
    """Return a snapshot with nothing but the answer. With `finds_job`, the PIDs are only some of the job's."""
    with contextlib.closing(probe_worker(deadline=time.monotonic() + limit_s)) as worker:
        if finds_job:
            pids = [member.pid for member in worker.call(discovery.find_job, pids, os.getpid()).last() or ()]
        return Snapshot(inspection=worker.call(answer, inquiry, pids).last())
