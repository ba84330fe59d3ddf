"""The nodes that come from the records of collectives: a rank, and a group at its oldest pending call."""

import functools
from dataclasses import dataclass, field

from hangdoctor import model
from hangdoctor.analysis.job.nodes import Group, Node, ProcessNode
from hangdoctor.analysis.job.places import call_site, on_line


@dataclass(eq=False, repr=False)
class RecordedRank(Node):
    """A rank as its records show it. It has no `proc` where only its records were captured, as with dumps."""

    rank: int
    world: Group | None
    proc: ProcessNode | None = None
    source: model.RecordSource | None = None
    calls: tuple[model.Collective, ...] = ()
    groups: dict[str, model.ProcessGroup] = field(default_factory=dict)
    pending: dict["RecordedGroup", model.Collective] = field(default_factory=dict)
    """Its oldest pending call in each group."""
    is_late: bool = False
    """Some group waits for a call that it has not made."""
    in_ras: model.RasRank | None = None
    """Its entry in the reply of NCCL's RAS service, which names its host and PID."""
    is_local: bool = False
    """`rank` is its number in one communicator, and its number in the job is not known."""

    @property
    def has_entries(self) -> bool:
        """Whether the rank's calls are the Flight Recorder's, with their shapes and dtypes."""
        return self.source in ("memory", "dump", "fr_trace")

    @functools.cached_property
    def awaited(self) -> list["RecordedGroup"]:
        """The group of the oldest pending call. There are several for a batch, or where the order is not known."""
        on_gpu = {group: call for group, call in self.pending.items() if group.on_gpu} or self.pending
        first = min([call.order or 0 for call in on_gpu.values()], default=0)
        return [group for group, call in on_gpu.items() if (call.order or 0) == first]

    def add_pending(self, group: "RecordedGroup", call: model.Collective) -> None:
        """Add a call that only NCCL has counted. It is taken as the newest, so that no older call dates the stall."""
        self.pending[group] = call
        self.calls = (*self.calls, call)

    def sources(self, call: model.Collective) -> list[model.SourceLine]:
        """Return the source lines of the call's own stack, innermost first."""
        return self.proc.host.sources(call.stack) if self.proc else []

    def culprit(self, call: model.Collective | None = None) -> model.Culprit:
        """Return the rank as a culprit: at the call's line if that is on record, or else at its main thread's."""
        place = call_site(call) if call else None
        if proc := self.proc:
            who = model.Culprit(proc.host.snapshot.host, self.rank, proc.record.pid, proc.main.record.tid)
            return on_line(who, place or proc.main.wait.place)
        host, pid = (self.in_ras.host, self.in_ras.pid) if self.in_ras else (None, None)
        return on_line(model.Culprit(host, None if self.is_local else self.rank, pid), place)


@dataclass(eq=False, repr=False)
class RecordedGroup(Node):
    """A process group at its oldest pending collective, or two ranks at a send and its receive."""

    name: str
    description: str
    backend: str
    source: model.RecordSource
    sequence: int | None
    """None for a send and its receive."""
    has_members: bool
    """Its members are on record. Otherwise they are taken to be the ranks that have used the group."""
    calls: dict[RecordedRank, model.Collective] = field(default_factory=dict)
    """Each member's call with that sequence number, finished or not."""
    absent: list[RecordedRank] = field(default_factory=list)
    """The members that have not made the call."""
    past: list[RecordedRank] = field(default_factory=list)
    """The members that finished the call too long ago for its record to be kept."""
    unread: list[RecordedRank] = field(default_factory=list)
    unseen: list[int] = field(default_factory=list)
    """The members that are not in the capture. The `unread` members are, but their records say nothing of the call."""

    @functools.cached_property
    def waiting(self) -> list[RecordedRank]:
        return [rank for rank, call in self.calls.items() if not call.finished]

    @property
    def size(self) -> int:
        return sum(map(len, (self.calls, self.absent, self.past, self.unread, self.unseen)))

    @property
    def is_whole(self) -> bool:
        return self.has_members and len(self.calls) == self.size

    @property
    def is_counted(self) -> bool:
        """Whether the calls are NCCL's own, which counts launches and does not note when they end."""
        return self.source in ("communicators", "ras")

    @property
    def on_gpu(self) -> bool:
        return self.backend != "gloo"
