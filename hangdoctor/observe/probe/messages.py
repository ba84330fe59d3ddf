"""What the recorder asks of a probe, and what it gets back."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from hangdoctor.model import LOCK_HOLDERS, FlightRecord, Gap, MemberAddress, Process, ProcessSample, Stack, TaskSample
from hangdoctor.observe.collectives.nccl.layout import Libraries
from hangdoctor.observe.collectives.recorder_search import Slots
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.linux.threads import ThreadReading
from hangdoctor.system.child_main import Operation

# The operations that can block. A request can skip them by name. A gap says "NAME of pid 33", so each is a noun.
MEMORY, NATIVE, PYTHON, LOCKS = "command line and memory", "native stacks", "Python stacks", LOCK_HOLDERS
TASKS = "asyncio tasks"
STATE = "loop variables"
COLLECTIVES = "torch's collective records"
COMMUNICATORS = "NCCL communicators"
SYSTEM_CALLS, SCHEDULER = "system calls and native stacks", "CPU scheduler counters"
ADD_PAUSE = "add --pause"
RUNNING_NATIVE = "running threads' native stacks"


class Request(NamedTuple):
    member: Member
    number: int
    """The sample's number, from 0."""
    began: float
    in_job: bool
    skip: frozenset[str]
    py_spy: str | None
    salt: bytes
    """The key for digests of the job's values."""
    compared: bool
    """Whether there will be another sample to compare this one with."""
    slots: Slots
    """What any probe has learnt of torch's libraries, so that only one probe has to search them."""
    nccl: Libraries | None = None
    """The same of NCCL's libraries."""
    loop_state_s: float = math.inf
    """The CPU time that the worker has for the state of loops, of all its processes, in this sample."""


class NcclRecords(NamedTuple):
    """What a sample has of NCCL besides its communicators. Only the last sample's addresses and gaps are kept."""

    addresses: list[MemberAddress]
    gaps: list[Gap]
    libraries: Libraries


class Records(NamedTuple):
    """Only the last sample's records and gaps are kept: a read that a running job tore says nothing of the next."""

    flight_record: FlightRecord | None
    gaps: list[Gap]
    slots: Slots


class TaskReading(NamedTuple):
    """A task's sample with its stack, before the stack is replaced by its number in the snapshot's table."""

    address: int
    name: str
    thread: int
    main: bool
    failure: str | None
    stack: Stack
    sample: TaskSample
    reports_to: int | None = None

    def with_sample(self, **changes: object) -> "TaskReading":
        return self._replace(sample=replace(self.sample, **changes))


@dataclass
class Reading:
    process: Process
    sample: ProcessSample
    threads: list[ThreadReading]
    gaps: list[Gap] = field(default_factory=list)
    records: Records | None = None
    nccl: NcclRecords | None = None
    tasks: list[TaskReading] = field(default_factory=list)
    variables: set[tuple[str, str]] = field(default_factory=set, repr=False)
    """The whole environment, only in the sample that read it. It is never stored in a capture."""


class Update(NamedTuple):
    """What an operation has changed in a reading. With many threads, sending whole readings would take longest."""

    fields: dict[str, Any]
    threads: list[ThreadReading]


def as_updates(messages: Iterable[Reading | Operation]) -> Iterator[Update | Operation]:
    sent: dict[object, object] = {}

    def is_new(key: object, value: object) -> bool:
        before, sent[key] = sent.get(key, sent), value
        return before != value

    for message in messages:
        if isinstance(message, Operation):
            yield message
        else:
            fields = {name: value for name, value in vars(message).items() if name != "threads"}
            yield Update(
                {name: value for name, value in fields.items() if is_new(name, copy.copy(value))},
                [thread for thread in message.threads if is_new(thread.tid, tuple(vars(thread).values()))],
            )


def joined(updates: list[Update]) -> Reading | None:
    threads = {thread.tid: thread for update in updates for thread in update.threads}
    fields = {name: value for update in updates for name, value in update.fields.items()}
    return Reading(threads=list(threads.values()), **fields) if updates else None
