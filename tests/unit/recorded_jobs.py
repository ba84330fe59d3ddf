"""Makes a capture of ranks and their records of collectives.

ranks([call(5)], [call(5, "broadcast")], [call(4, finished=True)], threads={2: ON_A_SOCKET})
"""

import math

from msgspec.structs import replace

from hangdoctor.model import (
    CAPTURE_FORMAT,
    IN_MEMORY,
    Capture,
    Collective,
    Driver,
    FlightRecord,
    ProcessGroup,
    Snapshot,
    as_runs,
)
from tests.unit.gpu_jobs import IN_CUDA, MIG
from tests.unit.jobs import FUTEX, job, process, waiter

FILE = "/job/train.py"
IN_GLOO = waiter("all_reduce torch/distributed/distributed_c10d.py", call=FUTEX)


def call(sequence, operation="all_reduce", shape=(8,), dtype="Float", group="0", line=7, **more):
    count, is_transfer = math.prod(shape), operation.startswith(("send", "recv"))
    fields = {"elements": (count, count), "age_s": 250.0, "timeout_s": 600.0, "point_to_point": is_transfer}
    stack = (("step", FILE, line),) if line else ()
    return Collective(group, sequence, operation, str(list(shape)), dtype, stack=stack, **fields | more)


def done(sequence, *arguments, **more):
    return call(sequence, *arguments, finished=True, **more)


def records(calls, backend="nccl", groups=None, source=IN_MEMORY):
    """`calls` has each rank's, in its order, or None if they were not read; or its world's counters, as a dict."""
    members = {"0": range(len(calls))} | (groups or {})
    for rank, own in enumerate(calls):
        counters = own if isinstance(own, dict) else {}
        known = (
            ProcessGroup(name, backend, "default_pg" if name == "0" else name, as_runs(listed), **counters)
            for name, listed in members.items()
            if rank in listed
        )
        if own is not None:
            entries = [] if counters else own
            ordered = (replace(each, backend=backend, order=each.order or at) for at, each in enumerate(entries, 1))
            pid = 10 + rank if source == IN_MEMORY else None
            yield FlightRecord(source, rank, entries=tuple(ordered), pid=pid, process_groups=tuple(known))


def ranks(*calls, backend="nccl", groups=None, threads=None, seen=None, record=None, **snapshot):
    """A live job. `threads` and `record` are by rank, for those that differ; `seen` lists the ranks on this host."""
    usual = IN_GLOO if backend == "gloo" else IN_CUDA
    libraries = () if backend == "gloo" else ("libcuda.so.1",)
    here = range(len(calls)) if seen is None else seen
    processes = (
        process(
            10 + rank,
            (threads or {}).get(rank, usual),
            rank=(rank, len(calls)),
            libraries=libraries,
            **(record or {}).get(rank, {}),
        )
        for rank in here
    )
    found = tuple(each for each in records(calls, backend, groups) if each.rank in here)
    # Their GPUs are read, and have no readings.
    driver = {} if backend == "gloo" else {"driver": Driver(gpus=(MIG,))}
    return job(*processes, flight_records=found, **driver | snapshot)


def dumps(*calls, **more):
    found = records([own and [replace(each, age_s=None) for each in own] for own in calls], source="dump", **more)
    return Capture(CAPTURE_FORMAT, (Snapshot(flight_records=tuple(found)),))
