"""The nodes that records add to the graph: a rank, and a group at its oldest pending collective."""

import functools
from dataclasses import dataclass, field

from hangdoctor.analysis.job import Group, Node, ProcessNode
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Collective, Culprit, Frame, ProcessGroup, RasRank, RecordSource, SourceLine


@dataclass(eq=False, repr=False)
class RecordedRank(Node):
    """A rank as its records show it. Of many, as in dumps, nothing else is known."""

    rank: int
    world: Group | None
    proc: ProcessNode | None = None
    source: RecordSource | None = None
    calls: tuple[Collective, ...] = ()
    groups: dict[str, ProcessGroup] = field(default_factory=dict)
    pending: dict["RecordedGroup", Collective] = field(default_factory=dict)
    """Its oldest pending call in each group."""
    is_late: bool = False
    """Some group waits for a call that it has not made."""
    named: RasRank | None = None

    @property
    def has_entries(self) -> bool:
        """Its calls are the Flight Recorder's, with their shapes and dtypes."""
        return self.source in ("memory", "dump")

    @functools.cached_property
    def awaited(self) -> list["RecordedGroup"]:
        """Where its oldest pending call is. Several for a batch, or where the order is not known."""
        on_gpu = {group: call for group, call in self.pending.items() if group.on_gpu} or self.pending
        first = min((call.order or 0 for call in on_gpu.values()), default=0)
        return [group for group, call in on_gpu.items() if (call.order or 0) == first]

    def sources(self, call: Collective) -> list[SourceLine]:
        """The lines of the call's own stack, innermost first."""
        found = (self.proc.host.source(Frame(*each)) for each in call.stack) if self.proc else ()
        return list(filter(None, found))

    def culprit(self, call: Collective | None = None) -> Culprit:
        """At the call's own line, if the record has one."""
        thread = self.proc.main if self.proc else None
        place = (call_site(call) if call else None) or (thread.wait.place if thread else None)
        line = (place.file, place.line, place.function) if place else ()
        if thread:
            return Culprit(thread.proc.host.snapshot.host, self.rank, thread.proc.record.pid, thread.record.tid, *line)
        host, pid = (self.named.host, self.named.pid) if self.named else (None, None)
        return Culprit(host, self.rank, pid, None, *line)


def call_site(call: Collective) -> Frame | None:
    return next((Frame(*each) for each in call.stack if not is_library(each[1])), None)


@dataclass(eq=False, repr=False)
class RecordedGroup(Node):
    """A process group at its oldest pending collective, or two ranks at a send and its receive."""

    name: str
    description: str
    backend: str
    source: RecordSource
    sequence: int | None
    """None for a send and its receive."""
    has_members: bool
    """Otherwise they are taken to be the ranks that have used it."""
    calls: dict[RecordedRank, Collective] = field(default_factory=dict)
    """Each member's call under that number, finished or not."""
    absent: list[RecordedRank] = field(default_factory=list)
    """They have not made it."""
    past: list[RecordedRank] = field(default_factory=list)
    """They finished it too long ago for its record to be kept."""
    unread: list[RecordedRank] = field(default_factory=list)
    unseen: list[int] = field(default_factory=list)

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
    def on_gpu(self) -> bool:
        return self.backend != "gloo"
