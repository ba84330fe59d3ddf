"""What torch and NCCL have on record of each rank's collectives."""

from collections.abc import Iterable
from typing import Literal

from hangdoctor.model.lateness import Arrivals
from hangdoctor.model.record import Record

IN_MEMORY = "memory"
"""The source of a flight record that was read from its process, and not from a dump."""

RecordSource = Literal["memory", "dump", "log", "counters", "ras", "fr_trace", "nccl_log", "communicators"]

Runs = tuple[tuple[int, int, int], ...]
"""Ranks, as the arguments of one range() after another. Each of 16,384 ranks lists the whole world."""


def as_runs(ranks: Iterable[int]) -> Runs:
    runs: list[tuple[int, int, int]] = []
    for rank in ranks:
        start, stop, step = runs[-1] if runs else (0, 0, 0)
        if runs and stop == start + 1 and rank > start:
            runs[-1] = start, rank + 1, rank - start
        elif runs and rank == stop - 1 + step:
            runs[-1] = start, rank + 1, step
        else:
            runs.append((rank, rank + 1, 1))
    return tuple(runs)


def count_ranks(runs: Runs) -> int:
    return sum(len(range(*run)) for run in runs if run[2] > 0)


class Collective(Record, frozen=True):
    """An entry of torch's Flight Recorder."""

    group: str
    sequence: int
    operation: str
    sizes: str = ""
    """The sizes of its first inputs, as in "[1024], [3, 4]"."""
    dtypes: str = ""
    """In torch's C++ names, as in "Float, BFloat16"."""
    finished: bool = False
    point_to_point: bool = False
    stack: tuple[tuple[str, str, int], ...] = ()
    """Function, file and line, innermost first."""
    backend: str = ""
    order: int | None = None
    """Its place among all the calls of its rank, in any group. The members of a batch share one."""
    started: bool = False
    """The GPU was seen to begin it. torch looks only if TORCH_NCCL_ENABLE_TIMING is set."""
    elements: tuple[int, int] | None = None
    """The number of elements in all its inputs, and in all its outputs."""
    age_s: float | None = None
    timeout_s: float | None = None
    thread: int | None = None
    """The ident of the thread that made the call."""


class ProcessGroup(Record, frozen=True):
    """One backend of a group that the rank belongs to."""

    name: str
    """The same on every rank."""
    backend: str = ""
    """As in an entry: "gloo", "nccl", "nccl2", or empty if not known."""
    description: str = ""
    members: Runs | None = None
    """Global ranks, in the group's own order."""
    enqueued: int | None = None
    completed: int | None = None
    """Sends and receives overwrite both numbers, so they are comparable only with each other."""
    last_operation: str = ""
    last_elements: int | None = None
    """`last_operation` and `last_elements` are of the last call enqueued, which need not be the stuck one."""


class FlightRecord(Record, frozen=True):
    """One rank's records."""

    source: str
    rank: int | None = None
    entries: tuple[Collective, ...] = ()
    """For each group, those around the oldest that is pending, and the newest. Most have only one frame."""
    pid: int | None = None
    process_groups: tuple[ProcessGroup, ...] = ()
    form: Literal["dump", "fr_trace", "nccl_log"] = "dump"
    """What a file's records were read from: torch's own dump, its analyser's printout, or NCCL's log of its calls."""
    arrivals: tuple[Arrivals, ...] = ()
    may_lack_calls: bool = False
    """NCCL's log has lost lines, or lost lines would explain why the ranks' calls differ."""


class RasRank(Record, frozen=True):
    rank: int
    host: str | None = None
    pid: int | None = None
    missing: bool = False
    error: bool = False


class RasCount(Record, frozen=True):
    """The ranks that have launched so many of one kind of operation."""

    operation: str
    launched: int
    size: int
    ranks: tuple[int, ...] = ()
    """Empty where the reply does not list them."""


class RasCommunicator(Record, frozen=True):
    """One communicator in a reply of NCCL's RAS service. The text form lists only the ranks that stand out."""

    name: str
    size: int | None = None
    ranks: tuple[RasRank, ...] = ()
    counts: tuple[RasCount, ...] = ()
    """Only for the operations in which the ranks differ."""
