"""The chain of waits that says most about the job: from one of its entries to a root."""

import functools
from dataclasses import replace

from hangdoctor.analysis.chain.both_ends import with_other_end
from hangdoctor.analysis.chain.graph import Graph, Outcome
from hangdoctor.analysis.chain.path import Chain
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Group, Job, Node, RecordedGroup, TaskNode, ThreadNode, few_of_each_kind
from hangdoctor.analysis.needs import End, Ranking
from hangdoctor.analysis.parties import serving
from hangdoctor.analysis.resolve import Moving, cycle_end, resolve
from hangdoctor.knowledge import thresholds

__all__ = ["Chain", "find_bottleneck", "follow_waits"]

_SLOW_ENDS = {"socket_wait": "end.slow_network", "storage_stall": "end.slow_storage", "sleeping": "end.slow_sleep"}
# Among requests, one that is seen to be stuck says more than any number that may only be waiting.
_REQUEST_RANKINGS = (
    Ranking.PERMANENT,
    Ranking.STOPPED,
    Ranking.MOVING,
    Ranking.STUCK,
    Ranking.UNCLEAR,
    Ranking.WAITING,
    Ranking.IDLE,
)
# These causes are permanent, even while the server answers other requests.
_PERMANENT_CAUSES = ("lock_cycle", "lock_abandoned", "child_died")


def _start_order(job: Job, start: Node, outcome: Outcome) -> tuple[object, ...]:
    """Return how little the chain from one start says: by its end, and then by the start. The lowest is chosen."""
    end, root, _ = outcome
    # In a paste a rank that could not be read says less than one whose wait is known.
    ranking = Ranking.WAITING if end.ranking == Ranking.UNCLEAR and not job.watched else end.ranking
    # One pasted process that is idle does not show that the job is.
    is_idle_in_a_paste = ranking == Ranking.IDLE and not job.watched
    # Records say more than the stacks of a collective that has none.
    ignores_records = isinstance(root, Group) and bool(job.recorded_groups)
    by_end = is_idle_in_a_paste, ranking, end.cause == "unknown", ignores_records
    is_outside_communication = not (isinstance(start, ThreadNode) and start.has("communicates"))
    group = start if isinstance(start, RecordedGroup) else None
    is_a_poor_start = root is not start if group else start is end.blame
    is_a_transfer = group is not None and group.sequence is None
    # Of the groups that wait for a rank, the group that lacks the fewest ranks points at it best.
    absent_ranks = len(group.absent) if group else 0
    return by_end, is_outside_communication, is_a_poor_start, is_a_transfer, absent_ranks


def _follow(job: Job, moving: Moving) -> Chain:
    # A paste may have the records of ranks whose stacks it lacks.
    starts: list[Node] = [*job.entries] if job.watched else [*job.entries, *job.recorded_groups]
    if not starts:
        return Chain(End(Ranking.UNCLEAR, "unknown", fact("end.no_process"), guess=True), [])
    graph = Graph(starts, functools.partial(resolve, job=job, moving=moving), functools.partial(cycle_end, job))
    best = min(starts, key=lambda start: _start_order(job, start, graph.outcomes[start]))
    return Chain(graph.outcomes[best].end, list(graph.path(best)))


def _follow_requests(job: Job, moving: Moving) -> Chain | None:
    """Return the chain from the request that says most, or None if all are idle."""
    handlers = [handler for handler in job.requests if not isinstance(handler, TaskNode)]
    handlers += few_of_each_kind(handler for handler in job.requests if isinstance(handler, TaskNode))
    graph = Graph(handlers, functools.partial(resolve, job=job, moving=moving), functools.partial(cycle_end, job))

    def handler_order(handler: Node) -> tuple[int, bool, bool]:
        end, root, _ = graph.outcomes[handler]
        ranking = Ranking.PERMANENT if end.ranking == Ranking.STUCK and end.cause in _PERMANENT_CAUSES else end.ranking
        has_no_cause, waits_for_another = end.cause == "unknown", root is not handler
        return _REQUEST_RANKINGS.index(ranking), has_no_cause, waits_for_another

    best = min(handlers, key=handler_order)
    end = graph.outcomes[best].end
    # One request that will never be answered does not prove that the whole server is stuck for good.
    end = replace(end, ranking=Ranking.STUCK) if end.ranking == Ranking.PERMANENT else end
    return None if end.ranking == Ranking.IDLE else Chain(end, list(graph.path(best)))


def _follow_from_the_top(job: Job, moving: Moving) -> Chain:
    only_serves = job.requests and all(map(serving.is_parked, job.entries))
    from_requests = _follow_requests(job, moving) if only_serves else None
    return from_requests or _follow(job, moving)


def follow_waits(job: Job) -> Chain:
    def moving(thread: ThreadNode) -> bool:
        # Where the job's owner has declared what progress is, nothing else counts.
        return thread.motion == "advancing" and job.capture.silence is None

    follow = functools.partial(_follow_from_the_top, job)
    return with_other_end(job, follow(moving), follow)


def _computes(thread: ThreadNode) -> bool:
    waiting = sum(not (wait.has("runs") or wait.mechanism in ("gil", "unseen")) for wait in thread.waits)
    burns = thread.burns_cpu and not thread.has("communicates")
    return burns or waiting < thresholds.MOSTLY * len(thread.waits)


def find_bottleneck(job: Job, advancing: End) -> Chain | None:
    """Return the chain to what slows an advancing job, by following what each thread mostly waits in."""
    end, path = _follow(job, _computes)
    root = path[-1][0]
    # A task is nearly always caught waiting, however busy its loop is.
    if end.cause not in _SLOW_ENDS or not isinstance(root, ThreadNode) or isinstance(root, TaskNode):
        return None
    times = sum(wait.mechanism == root.mechanism for wait in root.waits)
    seen = fact("seen.mostly", progress=advancing.reason, who=root, times=times, samples=len(root.waits))
    return Chain(End(Ranking.MOVING, end.cause, fact(_SLOW_ENDS[end.cause], who=root), end.thing, seen=seen), path)
