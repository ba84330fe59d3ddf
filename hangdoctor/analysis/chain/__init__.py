"""The chain of waits that says most about the job: from one of its entries to a root."""

import functools
from dataclasses import replace
from typing import NamedTuple

from hangdoctor.analysis.chain.graph import Graph
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Group, Job, Node, TaskNode, ThreadNode, alike
from hangdoctor.analysis.job.recorded import RecordedGroup
from hangdoctor.analysis.needs import Edge, End, Ranking
from hangdoctor.analysis.parties import serving
from hangdoctor.analysis.resolve import Moving, cycle_end, resolve
from hangdoctor.knowledge import thresholds

_SLOW_ENDS = {"socket_wait": "end.slow_network", "storage_stall": "end.slow_storage", "sleeping": "end.slow_sleep"}
_OF_REQUESTS = (
    Ranking.PERMANENT,
    Ranking.STOPPED,
    Ranking.MOVING,
    Ranking.STUCK,
    Ranking.UNCLEAR,
    Ranking.WAITING,
    Ranking.IDLE,
)
# That other requests get on takes nothing from these.
_LASTING = ("lock_cycle", "lock_abandoned", "child_died")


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
        """At a collective, or in a cycle of them, and not at what some thread does."""
        if not self.path:
            return False
        node, edge = self.path[-1]
        return isinstance(node, RecordedGroup) or bool(
            edge and self.recorded_groups and self.end.cause == "rank_mismatch"
        )

    @property
    def edges(self) -> list[Edge]:
        return [edge for _, edge in self.path if edge]

    @property
    def is_observed(self) -> bool:
        """Neither a link nor the cause is inferred, and no better explanation is to be expected."""
        is_sure = not self.end.inferred and not self.end.guess and self.end.ranking != Ranking.WAITING
        return is_sure and all(edge.is_observed for edge in self.edges)


def _follow(job: Job, moving: Moving) -> Chain:
    # Records that were pasted may be of ranks of which no stack was.
    starts: list[Node] = [*job.entries, *(() if job.watched else job.recorded_groups)]
    if not starts:
        return Chain(End(Ranking.UNCLEAR, "unknown", fact("end.no_process"), guess=True), [])
    graph = Graph(starts, functools.partial(resolve, job=job, moving=moving), cycle_end)

    def priority(node: Node) -> tuple[object, ...]:
        end, root, _ = graph.outcomes[node]
        # In a paste a rank that could not be read says less than one whose wait is known.
        ranking = Ranking.WAITING if end.ranking == Ranking.UNCLEAR and not job.watched else end.ranking
        # Nor does one process that is seen to be idle show that the job is.
        is_weak = ranking == Ranking.IDLE and not job.watched
        # Records say more than the stacks of a collective that has none.
        worth = is_weak, ranking, end.cause == "unknown", isinstance(root, Group) and bool(job.recorded_groups)
        if isinstance(node, ThreadNode):
            return *worth, not node.has("communicates"), node is end.blame
        # Of the groups that wait for a rank, the one that lacks the fewest tells it best.
        lacks = (node.sequence is None, len(node.absent)) if isinstance(node, RecordedGroup) else ()
        return *worth, True, root is not node, lacks

    entry = min(starts, key=priority)
    return Chain(graph.outcomes[entry].end, list(graph.path(entry)))


def _follow_requests(job: Job, moving: Moving) -> Chain | None:
    """One that is seen to be stuck says more than any number that may only be waiting."""
    handlers = [each for each in job.requests if not isinstance(each, TaskNode)]
    handlers += alike(each for each in job.requests if isinstance(each, TaskNode))
    graph = Graph(handlers, functools.partial(resolve, job=job, moving=moving), cycle_end)

    def priority(node: Node) -> tuple[object, ...]:
        end, root, _ = graph.outcomes[node]
        ranking = Ranking.PERMANENT if end.ranking == Ranking.STUCK and end.cause in _LASTING else end.ranking
        return _OF_REQUESTS.index(ranking), end.cause == "unknown", root is not node

    entry = min(handlers, key=priority)
    end = graph.outcomes[entry].end
    # That one request will never be answered proves nothing of the server.
    end = replace(end, ranking=Ranking.STUCK) if end.ranking == Ranking.PERMANENT else end
    return None if end.ranking == Ranking.IDLE else Chain(end, list(graph.path(entry)))


def follow_waits(job: Job) -> Chain:
    def moving(thread: ThreadNode) -> bool:
        # Where its owner has declared what progress is, nothing else counts.
        return thread.motion == "advancing" and job.capture.silence is None

    owes = job.requests and all(map(serving.is_parked, job.entries))
    return (_follow_requests(job, moving) if owes else None) or _follow(job, moving)


def _computes(thread: ThreadNode) -> bool:
    waiting = sum(not (wait.has("runs") or wait.mechanism in ("gil", "unseen")) for wait in thread.waits)
    burns = thread.burns_cpu and not thread.has("communicates")
    return burns or waiting < thresholds.MOSTLY * len(thread.waits)


def find_bottleneck(job: Job, advancing: End) -> Chain | None:
    """For a job that advances: the same graph, over what each thread mostly waits in."""
    end, path = _follow(job, _computes)
    root = path[-1][0]
    # A task is nearly always caught waiting, however busy its loop is.
    if end.cause not in _SLOW_ENDS or not isinstance(root, ThreadNode) or isinstance(root, TaskNode):
        return None
    times = sum(wait.mechanism == root.mechanism for wait in root.waits)
    seen = fact("seen.mostly", progress=advancing.reason, who=root, times=times, samples=len(root.waits))
    return Chain(End(Ranking.MOVING, end.cause, fact(_SLOW_ENDS[end.cause], who=root), end.thing, seen=seen), path)
