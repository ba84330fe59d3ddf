"""What the stages find out about one thread or task: its waits, and its progress."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from hangdoctor.analysis.facts import Fact
from hangdoctor.knowledge.mechanisms import MECHANISMS, Mechanism, Trait
from hangdoctor.knowledge.paths import owner
from hangdoctor.knowledge.rows import Role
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
    """Innermost first, and without the frames that a forked child inherited."""
    inherited: int = 0
    traits: tuple[Trait, ...] = ()
    """The traits that this wait has in addition to its mechanism's."""
    operation: str = ""
    rules: tuple[str, ...] = ()
    """The names of the rows that applied, for --explain."""
    inferred: Fact | None = None
    may_be_torn: bool = False
    """The thread moved on while it was read, so the wait may be of one line and the stack of another."""

    def has(self, trait: Trait) -> bool:
        return trait in self.traits or trait in MECHANISMS[self.mechanism].traits

    def in_samples(self, samples: Iterable[ThreadSample]) -> list["Wait"]:
        """Return the same wait in each of these samples. On thousands of ranks `_replace` would take too long."""
        position = self._fields.index("sample")
        before, after = self[:position], self[position + 1 :]
        return [tuple.__new__(Wait, (*before, sample, *after)) for sample in samples]

    @property
    def files(self) -> tuple[OpenFile, ...]:
        return self.sample.call.files if self.sample.call else ()

    @property
    def timed(self) -> bool | None:
        return self.sample.call.timed if self.sample.call else self.sample.timed

    @property
    def place(self) -> Frame | None:
        """The innermost frame in the user's own code; failing that, in a package; failing that, in a framework."""
        for kinds in (("user",), ("package",), ("framework", "stdlib")):
            for frame in self.stack:
                if owner(frame.file or "") in kinds:
                    return frame
        return None

    def depth(self, position: int) -> int:
        """Return the depth, counted from the outermost frame, of the frame at a position in `stack`."""
        return self.inherited + len(self.stack) - 1 - position

    def frame_at(self, depth: int) -> Frame | None:
        position = self.depth(0) - depth
        return self.stack[position] if 0 <= position < len(self.stack) else None

    def value(self, position: int, name: str) -> Value | None:
        depth, values = self.depth(position), reversed(self.sample.values)
        return next((value for value in values if value.depth == depth and value.name == name), None)

    def values_in(self, function: str, name: str) -> Iterator[Value]:
        if not self.sample.values:
            return
        for position, frame in enumerate(self.stack):
            if frame.name == function and (value := self.value(position, name)):
                yield value


class ThreadWaits(NamedTuple):
    """What the stage `recognise` finds of a thread."""

    by_sample: list[Wait]
    usual: Wait
    """The last sample of the kind of wait that the thread was most often seen in."""
    roles: frozenset[Role]


class Progress(NamedTuple):
    """What the stage `progress` finds of a thread."""

    motion: Motion = "unknown"
    shown_by: Fact | None = None
    is_working: bool = False
    """The thread advances, and is more than a heartbeat."""
    may_be_working: bool = False
    """Nothing that was seen rules out that the thread does the job's work."""
    disguised_wait: Wait | None = None
    """What the thread really waits in although it runs, as in a spin in libcuda."""
