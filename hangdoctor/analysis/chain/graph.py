"""The graph of waits, and what each node's wait comes to. It knows no mechanism, cause or kind of node."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hangdoctor.analysis.job import Node
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.phrases import grouped

Cycle = list[tuple[Node, Edge]]
_MOST_ITERATIONS = 8
_MAY_YET_SERVE = (Ranking.MOVING, Ranking.UNCLEAR)


class Outcome(NamedTuple):
    """Where a node's wait leads: to this end at this root, first along the edge `via`."""

    end: End
    root: Node
    via: Edge | None = None


class Graph:
    def __init__(self, starts: Iterable[Node], resolve: Callable[[Node], Need], cycle_end: Callable[[Cycle], End]):
        self.needs: dict[Node, Need] = {}
        self.outcomes: dict[Node, Outcome] = {}
        self._followed: dict[Node, list[Edge]] = {}
        self._cycle_end = cycle_end
        pending = deque(starts)
        while pending:
            if (node := pending.popleft()) not in self.needs:
                self.needs[node] = need = resolve(node)
                self._followed[node] = [edge for edge in need.edges if edge.strength == "firm"]
                pending.extend(edge.target for edge in need.edges)
        for _ in range(_MOST_ITERATIONS):
            self._settle()
            if not self._follow_guesses():
                break

    def path(self, node: Node) -> Iterator[tuple[Node, Edge | None]]:
        """Yield each node and its edge, from the given node to its root, or once around its cycle."""
        seen = set()
        while node not in seen:
            seen.add(node)
            yield node, (via := self.outcomes[node].via)
            if via is None:
                return
            node = via.target

    def _follow_guesses(self) -> bool:
        """Follow each guessed edge that explains more than its node's own end does. Return whether there was any."""
        has_grown = False
        for node, need in self.needs.items():
            targets = {edge.target for edge in self._followed[node]}
            for edge in need.edges:
                if edge.target not in targets and self._explains(node, edge):
                    self._followed[node].append(edge)
                    has_grown = True
        return has_grown

    def _explains(self, node: Node, edge: Edge) -> bool:
        beyond = self.outcomes[edge.target]
        if beyond.root is node or beyond.end.awaits(node):
            # A guess may close a cycle only if a mutex is part of the cycle.
            return any(self.needs[member].awaits_mutex for member, _ in self.path(edge.target))
        if beyond.end.ranking in (Ranking.PERMANENT, Ranking.STOPPED, Ranking.STUCK):
            return True
        says_more = beyond.end.ranking < Ranking.STUCK or self.needs[node].end.ranking == Ranking.WAITING
        return edge.strength == "likely" and says_more

    def _settle(self) -> None:
        """Work out every node's outcome over the edges that are followed so far."""
        self.outcomes = {}
        for component in _components(self._followed):
            members = set(component)
            if len(component) > 1 or any(edge.target in members for edge in self._followed[component[0]]):
                self._settle_cycle(component, members)
            else:
                self.outcomes[component[0]] = self._best(component[0], self._followed[component[0]])

    def _along(self, node: Node, edge: Edge) -> Outcome:
        end, root, _ = self.outcomes[edge.target]
        if edge.end_if_target_idles and end.waits_idly and not self.needs[root].may_be_working:
            return Outcome(edge.end_if_target_idles, node)
        return Outcome(end, root, edge)

    def _best(self, node: Node, edges: list[Edge]) -> Outcome:
        need = self.needs[node]
        options = [self._along(node, edge) for edge in edges]
        if need.any_of:
            options = [option for option in options if option.end.ranking in _MAY_YET_SERVE] or options
        return min(options, key=lambda option: option.end.priority, default=Outcome(need.end, node))

    def _settle_cycle(self, component: list[Node], members: set[Node]) -> None:
        inner = {node: [edge for edge in self._followed[node] if edge.target in members] for node in component}
        # A cycle is no deadlock while a member has another party that may yet serve it, or that is the real cause.
        ways_out = {}
        for node in component:
            exits = [edge for edge in self._followed[node] if edge.target not in members]
            outcome = self._best(node, exits)
            if exits and self.needs[node].any_of and outcome.end.ranking <= Ranking.STUCK:
                ways_out[node] = outcome
        if ways_out:
            best = min(ways_out, key=lambda node: ways_out[node].end.ranking not in _MAY_YET_SERVE)
            self.outcomes[best] = ways_out[best]
        else:
            start = min(component, key=lambda node: not self.needs[node].starts_cycles)
            cycle = _shortest_cycle(start, inner)
            end = self._cycle_end(cycle)
            self.outcomes |= {node: Outcome(end, start, edge) for node, edge in cycle}
        self._settle_rest(inner)

    def _settle_rest(self, edges: dict[Node, list[Edge]]) -> None:
        """Give each node that has no outcome yet the outcome of the nearest node that has one."""
        entering = grouped((edge.target, (node, edge)) for node, leaving in edges.items() for edge in leaving)
        settled = [node for node in edges if node in self.outcomes]
        for target in settled:
            for node, edge in entering.get(target, ()):
                if node not in self.outcomes:
                    self.outcomes[node] = self.outcomes[target]._replace(via=edge)
                    settled.append(node)


def _shortest_cycle(start: Node, edges: dict[Node, list[Edge]]) -> Cycle:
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
    """Yield the strongly connected components, each after the components that it leads to.

    This is Tarjan's algorithm without recursion, because a chain may be 1,000 threads long.
    """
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
