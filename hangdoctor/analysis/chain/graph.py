"""The graph of waits, and what each node's wait comes to. It knows no mechanism, cause or kind of node."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hangdoctor.analysis.job import Node
from hangdoctor.analysis.needs import Edge, End, Need, Ranking

_MOST_ROUNDS = 8


class Outcome(NamedTuple):
    end: End
    root: Node
    via: Edge | None = None


class Graph:
    def __init__(
        self,
        starts: Iterable[Node],
        resolve: Callable[[Node], Need],
        cycle_end: Callable[[list[tuple[Node, Edge]]], End],
    ) -> None:
        self.needs: dict[Node, Need] = {}
        self.outcomes: dict[Node, Outcome] = {}
        self._cycle_end = cycle_end
        pending = deque(starts)
        while pending:
            if (node := pending.popleft()) not in self.needs:
                self.needs[node] = resolve(node)
                pending.extend(edge.target for edge in self.needs[node].edges)
        self._followed = {node: [e for e in need.edges if e.strength == "firm"] for node, need in self.needs.items()}
        for _ in range(_MOST_ROUNDS):
            self._settle()
            if not self._follow_more():
                break

    def path(self, node: Node) -> Iterator[tuple[Node, Edge | None]]:
        """From the node to its root, or once round its cycle."""
        seen = set()
        while node not in seen:
            seen.add(node)
            yield node, (via := self.outcomes[node].via)
            if via is None:
                return
            node = via.target

    def _follow_more(self) -> bool:
        """A guessed edge is followed only where it explains more than the node's own end does."""
        more = False
        for node, need in self.needs.items():
            followed = {edge.target for edge in self._followed[node]}
            for edge in need.edges:
                if edge.target in followed:
                    continue
                if self._explains(node, edge, self.outcomes[edge.target]):
                    self._followed[node].append(edge)
                    more = True
        return more

    def _explains(self, node: Node, edge: Edge, beyond: Outcome) -> bool:
        if beyond.root is node or beyond.end.awaits(node):
            return any(self.needs[each].activity.awaits_mutex for each, _ in self.path(edge.target))
        if beyond.end.ranking in (Ranking.PERMANENT, Ranking.STOPPED, Ranking.STUCK):
            return True
        return edge.strength == "likely" and (
            beyond.end.ranking < Ranking.STUCK or self.needs[node].end.ranking == Ranking.WAITING
        )

    def _settle(self) -> None:
        self.outcomes = {}
        for component in _components(self._followed):
            members = set(component)
            if len(component) > 1 or any(edge.target in members for edge in self._followed[component[0]]):
                self._settle_cycle(component, members)
            else:
                self.outcomes[component[0]] = self._best(component[0], self._followed[component[0]])

    def _best(self, node: Node, edges: list[Edge]) -> Outcome:
        need = self.needs[node]
        options = []
        for edge in edges:
            beyond = self.outcomes[edge.target]
            if (
                edge.end_if_target_idles
                and beyond.end.waits_idly
                and not self.needs[beyond.root].activity.may_be_working
            ):
                options.append(Outcome(edge.end_if_target_idles, node))
            else:
                options.append(Outcome(beyond.end, beyond.root, edge))
        if need.any_of:
            options = [each for each in options if each.end.ranking in (Ranking.MOVING, Ranking.UNCLEAR)] or options
        return min(options, key=lambda each: each.end.priority, default=Outcome(need.end, node))

    def _settle_cycle(self, component: list[Node], members: set[Node]) -> None:
        inner = {node: [edge for edge in self._followed[node] if edge.target in members] for node in component}
        exits = {node: [edge for edge in self._followed[node] if edge.target not in members] for node in component}
        ways_out = {node: self._best(node, exits[node]) for node in component if exits[node]}
        # A cycle is no deadlock while a member has another party that may yet serve it, or that is the real cause.
        open_ends = {n: out for n, out in ways_out.items() if self.needs[n].any_of and out.end.ranking <= Ranking.STUCK}
        if open_ends:
            node = min(open_ends, key=lambda each: open_ends[each].end.ranking not in (Ranking.MOVING, Ranking.UNCLEAR))
            self.outcomes[node] = open_ends[node]
        else:
            start = min(component, key=lambda node: not self.needs[node].activity.starts_cycles)
            cycle = _shortest_cycle(start, inner)
            end = self._cycle_end(cycle)
            self.outcomes |= {node: Outcome(end, start, edge) for node, edge in cycle}
        entering: dict[Node, list[tuple[Node, Edge]]] = {}
        for node in component:
            for edge in inner[node]:
                entering.setdefault(edge.target, []).append((node, edge))
        settled = [node for node in component if node in self.outcomes]
        for target in settled:
            for node, edge in entering.get(target, ()):
                if node not in self.outcomes:
                    self.outcomes[node] = self.outcomes[target]._replace(via=edge)
                    settled.append(node)


def _shortest_cycle(start: Node, edges: dict[Node, list[Edge]]) -> list[tuple[Node, Edge]]:
    reached: dict[Node, tuple[Node, Edge]] = {}
    pending = [start]
    for node in pending:
        for edge in edges[node]:
            if edge.target not in reached:
                reached[edge.target] = node, edge
                pending.append(edge.target)
    cycle = [reached[start]]
    while cycle[-1][0] is not start:
        cycle.append(reached[cycle[-1][0]])
    return cycle[::-1]


def _components(edges: dict[Node, list[Edge]]) -> Iterator[list[Node]]:
    """Tarjan's strongly connected components, each after those that it leads to. A chain may be 1,000 threads long."""
    order: dict[Node, int] = {}
    low: dict[Node, int] = {}
    stack: list[Node] = []
    for start in edges:
        work = [] if start in order else [(start, iter(edges[start]), len(stack))]
        while work:
            node, rest, height = work[-1]
            if node not in order:
                order[node] = low[node] = len(order)
                stack.append(node)
            for edge in rest:
                if edge.target not in order:
                    work.append((edge.target, iter(edges[edge.target]), len(stack)))
                    break
                low[node] = min(low[node], low.get(edge.target, len(order)))
            else:
                work.pop()
                if work:
                    low[work[-1][0]] = min(low[work[-1][0]], low[node])
                if low[node] == order[node]:
                    component = stack[height:]
                    del stack[height:]
                    for member in component:
                        del low[member]
                    yield component
