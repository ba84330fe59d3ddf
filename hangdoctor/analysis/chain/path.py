"""One chain of waits: its nodes and edges, and what it comes to."""

from typing import NamedTuple

from hangdoctor.analysis.job import Node, RecordedGroup, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Ranking


class Chain(NamedTuple):
    end: End
    path: list[tuple[Node, Edge | None]]

    @property
    def threads(self) -> list[ThreadNode]:
        return [node for node, _ in self.path if isinstance(node, ThreadNode)]

    @property
    def root(self) -> Node | None:
        return self.path[-1][0] if self.path else None

    @property
    def recorded_groups(self) -> list[RecordedGroup]:
        return [node for node, _ in self.path if isinstance(node, RecordedGroup)]

    @property
    def ends_in_records(self) -> bool:
        """Whether the chain ends at a collective, or in a cycle of collectives, and not at what some thread does."""
        if isinstance(self.root, RecordedGroup):
            return True
        return bool(self.recorded_groups) and self.path[-1][1] is not None and self.end.cause == "rank_mismatch"

    @property
    def edges(self) -> list[Edge]:
        return [edge for _, edge in self.path if edge]

    @property
    def is_observed(self) -> bool:
        """Whether neither a link nor the cause is inferred, and no better explanation is to be expected."""
        is_sure = not self.end.inferred and not self.end.guess and self.end.ranking != Ranking.WAITING
        return is_sure and all(edge.is_observed for edge in self.edges)
