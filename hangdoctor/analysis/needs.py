"""What a node needs in order to go on: the parties that it waits for, and what its wait comes to without them."""

import enum
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Node, ProcessNode, ThreadNode
from hangdoctor.model import Cause, Culprit

Strength = Literal["firm", "likely", "possible"]


class Ranking(enum.IntEnum):
    """How much an end explains. The chain leads to the lowest end. This has no say in the state: the checker decides.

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
    """The culprit, if that is not the waiting node itself."""
    seen: Fact | None = None
    inferred: Fact | None = None
    guess: bool = False
    now: Fact | None = None
    """Advice that replaces the cause's own."""

    @property
    def priority(self) -> tuple[Ranking, bool]:
        """The key by which ends are compared. The lowest explains most."""
        return self.ranking, self.cause == "unknown"

    @property
    def waits_idly(self) -> bool:
        may_be_idle = self.ranking == Ranking.UNCLEAR and self.cause in ("sleeping", "queue_starved")
        return self.ranking >= Ranking.IDLE or may_be_idle

    def awaits(self, node: Node) -> bool:
        """Return whether this end stands for a wait for the node, as a blocked shutdown does."""
        return self.cause == "exit_blocked" and self.blame is node


class Edge(NamedTuple):
    target: Node
    strength: Strength = "firm"
    inferred: Fact | None = None
    relation: Fact = fact("relation.waits")
    end_if_target_idles: End | None = None
    """The end to use in place of this edge, if the chain beyond the edge only waits idly."""

    @property
    def is_observed(self) -> bool:
        return self.strength == "firm" and not self.inferred


class Need(NamedTuple):
    end: End
    edges: tuple[Edge, ...] = ()
    any_of: bool = False
    """One of the targets is enough, as for a queue."""
    may_be_working: bool = False
    awaits_mutex: bool = False
    starts_cycles: bool = False
    """A cycle through this node is best reported with this node first."""
