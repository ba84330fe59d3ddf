"""What the steps find out about one thread or task: its waits, and its progress."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from hangdoctor.analysis.facts import Fact
from hangdoctor.knowledge.mechanisms import MECHANISMS, Mechanism, Trait
from hangdoctor.knowledge.paths import owner
from hangdoctor.knowledge.rules import Role
from hangdoctor.model import Frame, OpenFile, Stack, ThreadSample, Value

Motion = Literal["advancing", "ticking", "busy", "unread", "repeating", "spinning", "still", "unknown"]
"""Only the threads that are `still`, `repeating` or `spinning` can be part of a hang.

`ticking`: something changes, in a loop that may only be waiting. `busy` and `unread`: it runs, at full speed or between
pauses, where a change could have been missed. `spinning` and `repeating`: it runs, and nothing changes.
"""


class Wait(NamedTuple):
    """What a thread was doing in one sample."""

    mechanism: Mechanism
    label: str
    """For people only."""
    sample: ThreadSample
    stack: Stack = ()
    """Less the frames that a forked child inherited."""
    inherited: int = 0
    traits: tuple[Trait, ...] = ()
    """Beyond those of its mechanism."""
    operation: str = ""
    rules: tuple[str, ...] = ()
    """The names of the rows that applied, for --explain."""
    inferred: Fact | None = None

    def has(self, trait: Trait) -> bool:
        return trait in self.traits or trait in MECHANISMS[self.mechanism].traits

    @property
    def files(self) -> tuple[OpenFile, ...]:
        return self.sample.call.files if self.sample.call else ()

    @property
    def timed(self) -> bool | None:
        return self.sample.call.timed if self.sample.call else self.sample.timed

    @property
    def place(self) -> Frame | None:
        """The innermost frame in the user's own code; failing that, the nearest thing to it."""
        for kinds in (("user",), ("package",), ("framework", "stdlib")):
            if frame := next((each for each in self.stack if owner(each.file or "") in kinds), None):
                return frame
        return None

    def depth(self, position: int) -> int:
        return self.inherited + len(self.stack) - 1 - position

    def value(self, position: int, name: str) -> Value | None:
        depth = self.depth(position)
        return next((each for each in reversed(self.sample.values) if each.depth == depth and each.name == name), None)

    def values_in(self, function: str, name: str) -> Iterator[Value]:
        for position, frame in enumerate(self.stack):
            if frame.name == function and (value := self.value(position, name)):
                yield value


class ThreadWaits(NamedTuple):
    """The result of step 1 for a thread."""

    by_sample: list[Wait]
    usual: Wait
    """The last sample of the kind of wait that it was most often seen in."""
    roles: frozenset[Role]


class Progress(NamedTuple):
    """The result of step 3 for a thread."""

    motion: Motion = "unknown"
    shown_by: Fact | None = None
    is_working: bool = False
    """It advances, and is more than a heartbeat."""
    may_be_working: bool = False
    """It may be doing the job's work, for all that was seen."""
    disguised_wait: Wait | None = None
    """The wait that its running stands for, as a spin in libcuda does."""
