"""A capture: all that was observed, on one host or many. The verdict is a pure function of it."""

from typing import Literal

from hangdoctor.model.collectives import FlightRecord, RasCommunicator
from hangdoctor.model.communicators import MemberAddress
from hangdoctor.model.gpu import Driver, Xid
from hangdoctor.model.history import History, Silence, Slowdown
from hangdoctor.model.infiniband import Port
from hangdoctor.model.process import Process, Stack
from hangdoctor.model.quoted import QuotedVerdict
from hangdoctor.model.record import Record
from hangdoctor.model.schedulers import PoolStatus
from hangdoctor.model.variables import Inspection

CAPTURE_FORMAT = 1
DEFAULT_TIMEOUT_S = 60.0

LoopKind = Literal["for", "while", "until", "endless"]
GapKind = Literal["denied", "stalled", "failed", "unsupported", "skipped", "unreachable", "abandoned", "mismatch"]
LOCK_HOLDERS = "lock holders"
"""What is missing where a lock's holder can only be inferred."""
UNTRACEABLE = "stacks and memory"
"""The `what` of the gap for a process that there is no right to trace."""


class Gap(Record, frozen=True, omit_defaults=False):
    """Something that could not be read. Gaps are evidence: the unreadable process is often the culprit."""

    kind: GapKind
    what: str
    why: str
    host: str | None = None
    pid: int | None = None
    remedy: str | None = None

    @property
    def denies_a_process(self) -> bool:
        return self.kind == "denied" and self.pid is not None


class Loop(Record, frozen=True):
    kind: LoopKind
    """`until` is `while not ...`; `endless` is `while True` or a `for` over itertools.count()."""
    first: int
    last: int
    exits: bool = False
    """Its body has a break, return or raise."""
    retries: bool = False
    """It leaves when a `try` succeeds, and repeats when that fails."""
    until_stopped: bool = False
    """It runs until a flag such as `stop` is set, which is how workers are written as well as waits."""
    takes_lock_file: bool = False
    calls: tuple[str, ...] = ()
    """What an iteration that does not leave the loop calls, apart from a retry's attempt."""
    tests: tuple[str, ...] = ()
    """The calls and attributes on which leaving depends, those of a retry's attempt included."""
    stores: bool = False
    """Such an iteration assigns to an attribute, an item or a global, or yields."""
    assigns: tuple[str, ...] = ()
    """The variables that it assigns."""
    tallies: tuple[str, ...] = ()
    """The assigned variables on which neither leaving nor a retry's attempt depends."""
    reported: tuple[str, ...] = ()
    """The tallies that it passes to a call or checks against a limit."""
    clocks: tuple[str, ...] = ()
    """What it assigns from a clock."""
    attempt: tuple[int, int] | None = None
    """The lines of a retry's `try` body."""
    nested: bool = False
    """It lies within another loop of its function, and that one is no `for`."""
    counters: tuple[str, ...] = ()
    """The variables that every iteration adds to, or updates in a like way."""
    outer_counters: tuple[str, ...] = ()
    """The counters of the loop directly around it."""
    has_deadline: bool = False
    """A test of a clock can end it, also by raising."""


class Guard(Record, frozen=True):
    """The `if` that a line stands under."""

    line: int
    text: str
    first: int
    last: int
    """The lines of the branch."""
    in_else: bool = False
    after_exit: bool = False
    """The line follows the `if`, whose branch ends in `return` or `continue`. Only a test of the rank is kept so."""


class SourceLine(Record, frozen=True):
    """A line that some frame stands on, and what the code around it says."""

    file: str
    line: int
    text: str | None = None
    loop: Loop | None = None
    """The innermost loop around it in its function. A poll that is only begun again at its deadline counts as one."""
    takes: tuple[str, ...] = ()
    """Expressions that this line enters with `with`, or calls acquire() on."""
    holds: tuple[str, ...] = ()
    """Expressions entered or acquired on the way to this line, and not yet released."""
    on_rank: bool = False
    """It stands under a condition on the rank."""
    conditional: bool = False
    """It stands under an `if` or `except` within its loop, or within its function if there is no loop."""
    rearmed: bool = False
    """When it raises, as a wait does at its timeout, its loop only pauses or logs before it comes back to it."""
    works_at_timeout: bool = False
    """When a wait on it times out, its loop goes on with other work."""
    takes_input: bool | None = None
    """Whether its loop takes the next input here, with no work in hand. None if no loop of its function tells."""
    guard: Guard | None = None
    """The innermost `if` in its function that tests the rank; failing that, the innermost `if`."""
    after_alarm: bool = False
    """An earlier line of its function sets an alarm."""
    excerpt: tuple[tuple[int, str], ...] = ()
    """This line and a few on each side, by number, without comments or the contents of strings. Not of a library."""
    exit_test: Guard | None = None
    """The `while` or `if` that ends its loop. Only where the loop pauses, as one that polls does."""


class Log(Record, frozen=True):
    name: str
    lines: tuple[str, ...] = ()
    pids: tuple[int, ...] = ()
    rank: int | None = None
    new_lines: int | None = None
    """How many of the last lines were written while the job was observed."""
    trimmed: bool = False
    places: tuple[int, ...] = ()
    """For a pasted log, the positions of its last lines in the file, which its other writers share."""
    raised_at: float | None = None
    """When the exception was raised, for a file that holds just one."""
    late_from: int | None = None
    """The place at which the launcher exited, if what follows is its buffer or another host's log, and no new run."""


class CompileCache(Record, frozen=True):
    name: str
    path: str
    filesystem: str


class Machine(Record, frozen=True):
    kernel: str | None = None
    processor: str | None = None
    libc: str | None = None
    in_container: bool | None = None
    addresses: tuple[str, ...] = ()
    py_spy: str | None = None
    iommu: tuple[str, ...] | None = None
    """The types of its groups, such as DMA or identity. Empty where it is off."""
    iommu_options: tuple[str, ...] = ()
    """From the kernel's command line."""


class Checkpoint(Record, frozen=True):
    """The checkpoint that a job wrote last, which tells what ending the job would cost."""

    path: str
    age_s: float
    """The time since it was last written to."""
    step: int | None = None
    """The job's step at that time, where a watchdog saw it."""
    is_own: bool = False
    """Something shows that this job wrote it. Otherwise it is only the newest in the job's folders."""


class Snapshot(Record, frozen=True):
    """One host over one window."""

    host: str | None = None
    live: bool = False
    started_at: float | None = None
    machine: Machine = Machine()
    targets: tuple[int, ...] = ()
    processes: tuple[Process, ...] = ()
    stacks: tuple[Stack, ...] = ()
    sources: tuple[SourceLine, ...] = ()
    logs: tuple[Log, ...] = ()
    packages: dict[str, str] = {}
    caches: tuple[CompileCache, ...] = ()
    driver: Driver | None = None
    xids: tuple[Xid, ...] | None = None
    flight_records: tuple[FlightRecord, ...] = ()
    ras: tuple[RasCommunicator, ...] = ()
    gaps: tuple[Gap, ...] = ()
    ports: tuple[Port, ...] = ()
    """The ports of the RDMA devices that the job has open."""
    pools: tuple[PoolStatus, ...] = ()
    removed: dict[str, int] = {}
    """What was taken out while it was observed. Redaction moves these counts to the capture's."""
    checkpoint: Checkpoint | None = None
    commit: str | None = None
    """The start of the git commit that the job's script is checked out at."""
    inspection: Inspection | None = None
    """The variables that were read after the samples, because the verdict called for them."""
    member_addresses: tuple[MemberAddress, ...] = ()
    """Where the ranks of this host's communicators are. Of a large communicator, only this host's and their peers."""


class Input(Record, frozen=True):
    """What was made of one pasted file."""

    name: str
    read: tuple[str, ...] = ()
    skipped: str | None = None
    taken_from: tuple[str, ...] = ()
    """Any of Windows, macOS and core file that its text shows."""
    earlier_runs: int = 0
    """How many runs were left out, which failed before the one that was kept."""


class Capture(Record, frozen=True):
    format: int
    snapshots: tuple[Snapshot, ...] = ()
    gaps: tuple[Gap, ...] = ()
    inputs: tuple[Input, ...] = ()
    silence: Silence | None = None
    rules: tuple[str, ...] = ()
    """The text of the user's own rule files, so that the bundle alone gives the same verdict."""
    removed: dict[str, int] = {}
    """How much redaction and trimming took out, by kind."""
    history: History | None = None
    slowdown: Slowdown | None = None
    """Set where a watchdog took the capture for this reason. It has then just seen the step change."""
    quoted: QuotedVerdict | None = None
    """Only where nothing was given but a report of hangdoctor's own."""
    timeout_s: float = DEFAULT_TIMEOUT_S
    """How old a stall must be to count as a hang, where its end depends on something that cannot be read."""
    ended: bool = False
    """The job ended while it was watched, after these samples."""


class StackTable:
    """Numbers each distinct stack once, while a snapshot is being built."""

    def __init__(self) -> None:
        self._numbers: dict[Stack, int] = {}

    def add(self, stack: Stack | None) -> int | None:
        return None if stack is None else self._numbers.setdefault(stack, len(self._numbers))

    def stacks(self) -> tuple[Stack, ...]:
        return tuple(self._numbers)
