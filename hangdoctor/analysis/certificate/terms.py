"""What the checker is given, and what it answers."""

from typing import Literal, NamedTuple

from hangdoctor.analysis.facts import Fact
from hangdoctor.analysis.job import Node, ThreadNode
from hangdoctor.model import State

Premise = Literal["read", "still", "no way out", "owed", "old enough"]
PREMISES: tuple[Premise, ...] = ("read", "still", "no way out", "owed", "old enough")


class Claim(NamedTuple):
    """Where the resolvers say that the trouble lies. A claim tells the checker where to look, and shows nothing."""

    path: list[Node]
    """From the thread whose wait is the job's to the end of the chain."""
    names_a_fault: bool
    has_a_guess: bool
    """A link or the cause is inferred, which rules out a proof."""

    @property
    def threads(self) -> list[ThreadNode]:
        return [node for node in self.path if isinstance(node, ThreadNode)]


class Objection(NamedTuple):
    """A premise that the capture does not show."""

    premise: Premise
    reason: Fact
    next_step: Fact | None = None
    about: ThreadNode | None = None
    time_may_tell: bool = True
    """Watching for longer may show progress, or may meet the premise."""
    due_s: float | None = None
    """How much longer to watch, where that is known."""
    is_timer: bool = False
    """A timer is about to fire, and is awaited whatever the timeout."""


class Certificate(NamedTuple):
    """The observed facts that show a hang."""

    shown: dict[Premise, Fact]
    is_closed: bool = False
    """Everyone who could end the wait was read, and is stuck, stopped or dead."""
    is_proven: bool = False


class Judgement(NamedTuple):
    state: State
    certificate: Certificate | None = None
    objections: tuple[Objection, ...] = ()
    """The first is the report's sentence."""
    stalled_s: float | None = None
    """For at least how long the chain has been still."""
    shown: dict[Premise, Fact] = {}
    """The premises that hold in spite of the objections."""
    has_ended: bool = False
