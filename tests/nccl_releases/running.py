"""Runs tests/jobs/known_communicators.py, and reads its ranks as an attach does."""

import runpy
import sys
from pathlib import Path

from hangdoctor.observe.collectives import ras_query
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.probe import messages, sampling
from hangdoctor.system import procfs
from tests.support import real_nccl
from tests.support.harness import JOBS

RANKS = 3
_OTHER_OPERATIONS = frozenset({messages.PYTHON, messages.LOCKS, messages.COLLECTIVES})


def _calls():
    sys.path.insert(0, str(JOBS))
    try:
        job = runpy.run_path(JOBS / "known_communicators.py")
    finally:
        sys.path.remove(str(JOBS))
    return job["SHARED"], job["UNMATCHED"]


SHARED, UNMATCHED = _calls()


def launches_of(rank):
    return {operation: count + (rank < 2) for operation, count in SHARED.items()}


def kernels_end(lab):
    """Return whether the stand-in has a model of this release's kernels, for which it needs the library's DWARF."""
    return bool(Path(lab.env["LIBNCCL_PYTHON"]).with_name("layout.h").read_text())


def start(lab):
    """Return the ranks' PIDs, once all have made their calls."""
    variables = {"KERNELS_END": "1" if kernels_end(lab) else ""}
    name = "known_communicators.stops_in_a_collective"
    lab.scenario(name, ready=RANKS, still=False, env=variables, **real_nccl.options(lab))
    return [int(lab.text(f"pid.{rank}")) for rank in range(RANKS)]


def read(pid, learnt=None):
    """Return a first sample of the process. `learnt` is what other ranks have shown of the library."""
    member = Member(pid, procfs.stat(pid).started)
    sampling._probes.pop(member, None)
    request = messages.Request(member, 0, 0, True, _OTHER_OPERATIONS, None, b"", False, {}, learnt)
    updates = [update for update in sampling.sample_process(request) if isinstance(update, messages.Update)]
    return messages.joined(updates)


def ras_reply(pid):
    """Return RAS's status, on any release: these are the tests' own ranks, and all of them answer."""
    attempts = ras_query.query_any_rank(pid, "127.0.0.1:28028")
    try:
        while True:
            next(attempts)
    except StopIteration as end:
        return end.value
