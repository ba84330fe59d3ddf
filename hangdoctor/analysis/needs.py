"""What a node needs in order to go on: the parties that it waits for, and what its wait comes to without them."""

import enum
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Node, ProcessNode, ThreadNode
from hangdoctor.model import Cause, Culprit


class Ranking(enum.IntEnum):
    """Which of several ends the chain leads to: the lowest. It has no say in the state, which the checker decides.

    Movement comes before any stall that may pass, so that a rank which only waits is not blamed beside one that works.
    """

    PERMANENT = 0
    STOPPED = 1
    MOVING = 2
    UNCLEAR = 3
    STUCK = 4
    IDLE = 5
    WAITING = 6
    """Stuck, but in a way that any better explanation replaces."""


@dataclass(frozen=True)
class End:
    """What a wait comes to when no edge leads further."""

    ranking: Ranking
    cause: Cause | None
    reason: Fact
    thing: Fact | str | None = None
    """What is waited for, as the chain's last row. A string is the job's own text, such as a path."""
    blame: ThreadNode | ProcessNode | Culprit | None = None
    """The node itself, unless given."""
    seen: Fact | None = None
    inferred: Fact | None = None
    guess: bool = False
    now: Fact | None = None
    """Advice that replaces the cause's own."""

    @property
    def priority(self) -> tuple[Ranking, bool]:
        """The lowest explains most."""
        return self.ranking, self.cause == "unknown"

    @property
    def waits_idly(self) -> bool:
        return self.ranking >= Ranking.IDLE or (
            self.ranking == Ranking.UNCLEAR and self.cause in ("sleeping", "queue_starved")
        )

    def awaits(self, node: Node) -> bool:
        """Whether it stands for a wait for this node, as a blocked shutdown does."""
        return self.cause == "exit_blocked" and self.blame is node


class Edge(NamedTuple):
    target: Node
    strength: Literal["firm", "likely", "possible"] = "firm"
    inferred: Fact | None = None
    relation: Fact = fact("relation.waits")
    end_if_target_idles: End | None = None
    """Ends the chain at the target, where that merely waits idly."""

    @property
    def is_observed(self) -> bool:
        return self.strength == "firm" and not self.inferred


class Activity(NamedTuple):
    """What the graph may know of a node besides its edges."""

    may_be_working: bool = False
    awaits_mutex: bool = False
    starts_cycles: bool = False
    """A cycle through it is best told from it."""


class Need(NamedTuple):
    end: End
    edges: tuple[Edge, ...] = ()
    any_of: bool = False
    """One of the targets is enough, as for a queue."""
    activity: Activity = Activity()
