"""The verdict. Its JSON form is a public contract: keys may be added, never changed."""

from typing import Literal

from msgspec import Struct

from hangdoctor.model.capture import Gap
from hangdoctor.model.collectives import RecordSource
from hangdoctor.model.culprit import Culprit
from hangdoctor.model.history import Slowdown
from hangdoctor.model.lateness import Lateness
from hangdoctor.model.process import Stack
from hangdoctor.model.variables import Difference, FrameLocals

VERDICT_FORMAT = 1

State = Literal["hung", "slow", "progressing", "idle", "unknown"]
WaitsIn = Literal["collective", "dataloader", "threading", "subprocess", "io", "gpu", "none"]
Confidence = Literal["high", "medium", "low"]
CertificateKind = Literal["closed", "open"]
Cause = Literal[
    "rank_mismatch", "rank_exited", "rendezvous", "transport",
    "lock_cycle", "lock_abandoned", "gil_held", "queue_starved",
    "pipe_full", "child_died", "exit_blocked", "stopped", "prompt",
    "file_lock", "socket_wait", "storage_stall", "busy_loop", "unschedulable", "sleeping", "zombie",
    "gpu_kernel", "gpu_exclusive", "gpu_fault", "driver_stall", "gpu_context", "unknown",
]  # fmt: skip
HolderStatus = Literal["working", "waiting", "context", "zombie", "orphan", "unknown"]

EXIT_CODES: dict[State, int] = {"progressing": 0, "idle": 0, "hung": 3, "slow": 4, "unknown": 5}


class Link(Struct, frozen=True):
    """A row of the chain of waits: a thread, a group of like ranks, or the thing at the end."""

    who: str
    relation: str | None = None
    """How the row above relates to this one: "waits for", "while", ..."""
    observed: bool = True
    doing: str | None = None
    ranks: tuple[int, ...] = ()
    host: str | None = None
    pid: int | None = None
    tid: int | None = None
    step: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None
    gpu: str | None = None
    within: str | None = None
    """Where it stands in the library that this line has called."""


class Evidence(Struct, frozen=True):
    kind: Literal["seen", "inferred", "note"]
    text: str


class Advice(Struct, frozen=True):
    kind: Literal["now", "fix", "next"]
    text: str


class RankGroup(Struct, frozen=True):
    """Ranks that wait in the same place."""

    ranks: tuple[int, ...]
    doing: str
    place: str | None = None


class RankCall(Struct, frozen=True):
    """Ranks that have made the same call in one collective, or have all not made it."""

    ranks: tuple[int, ...]
    state: Literal["pending", "finished", "not_called", "not_seen"]
    operation: str | None = None
    tensors: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None
    guard: str | None = None
    observed: bool = True
    """False where the place is inferred, since the record has no Python frames."""


class PendingCollective(Struct, frozen=True):
    """A group's oldest pending collective, or a send and its receive, which have no sequence number."""

    group: str
    backend: str | None
    sequence: int | None
    read_from: RecordSource
    pending_s: float | None
    timeout_in_s: float | None
    calls: tuple[RankCall, ...]


class LastCheckpoint(Struct, frozen=True):
    """The newest checkpoint that was found in the job's folders."""

    path: str
    age_s: float
    steps_since: int | None = None


class OtherHang(Struct, frozen=True, kw_only=True):
    """A hang on hosts that have nothing to do with the verdict's own. Its keys are those of a verdict on them alone."""

    proven: bool
    certificate: CertificateKind | None = None
    stalled_s: float | None
    waits_in: WaitsIn
    cause: Cause | None
    confidence: Confidence
    culprit: Culprit
    fingerprint: str | None = None
    summary: str
    chain: tuple[Link, ...]


class Verdict(Struct, frozen=True, kw_only=True):
    format: int = VERDICT_FORMAT
    state: State
    proven: bool = False
    certificate: CertificateKind | None = None
    """`closed`: all who could end the wait were read. `open`: it ends in something that cannot be read."""
    stalled_s: float | None = None
    waits_in: WaitsIn = "none"
    cause: Cause | None = None
    confidence: Confidence = "low"
    culprit: Culprit = Culprit()
    fingerprint: str | None = None
    """The same for the same hang on another day, host or rank."""
    checkpoint: LastCheckpoint | None = None
    summary: str
    chain: tuple[Link, ...] = ()
    ranks: tuple[RankGroup, ...] = ()
    collectives: tuple[PendingCollective, ...] = ()
    lateness: Lateness | None = None
    """None does not mean that no rank is slow: a slow GPU does not show."""
    slowdown: Slowdown | None = None
    """Only in the verdict that a watchdog gives for it."""
    differences: tuple[Difference, ...] = ()
    locals: tuple[FrameLocals, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    advice: tuple[Advice, ...] = ()
    gaps: tuple[Gap, ...] = ()
    bundle: str | None = None
    other_hangs: tuple[OtherHang, ...] = ()
    ended: bool = False
    """The input shows that the job is over."""
    from_text: bool = False
    """The state is `hung` only because pasted text ends in a stall. The job may have recovered since."""


class StackGroup(Struct, frozen=True):
    """Threads with the same stack."""

    who: str
    count: int
    kind: str
    """What is counted: "thread" or "task"."""
    doing: str
    motion: str
    python: Stack
    sources: tuple[str | None, ...]
    native: Stack
    kernel: Stack


class HolderReport(Struct, frozen=True, kw_only=True):
    pid: int | None
    reported_id: int
    status: HolderStatus
    user: str | None = None
    command: str | None = None
    age_s: float | None = None
    used_bytes: int | None = None
    held_by: tuple[int, ...] = ()
    detail: str
    next: str | None = None


class GpuReport(Struct, frozen=True, kw_only=True):
    index: int
    uuid: str | None
    name: str | None
    utilization: int | None
    power_w: float | None
    power_limit_w: float | None
    used_bytes: int | None
    total_bytes: int | None
    holders: tuple[HolderReport, ...]
    notes: tuple[str, ...]


class Scan(Struct, frozen=True, kw_only=True):
    """The answer of `hangdoctor scan`."""

    format: int = VERDICT_FORMAT
    host: str | None
    driver: str | None
    gpus: tuple[GpuReport, ...]
    notes: tuple[str, ...]
    gaps: tuple[Gap, ...]
