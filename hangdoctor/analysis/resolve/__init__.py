"""Whom each wait needs: one small function per mechanism."""

import functools
import importlib
import pkgutil
from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Group, Job, Node, TaskNode, ThreadNode
from hangdoctor.analysis.job.recorded import RecordedGroup, RecordedRank
from hangdoctor.analysis.needs import Activity, End, Need, Ranking
from hangdoctor.analysis.resolve import scheduled_work, servers
from hangdoctor.analysis.resolve.cycles import cycle_end
from hangdoctor.analysis.resolve.ranks import collectives, recorded
from hangdoctor.analysis.resolve.registry import RESOLVERS, Moving
from hangdoctor.analysis.resolve.threads import full_queues, locks, tasks

__all__ = ["Moving", "cycle_end", "resolve"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


def _only_pauses(thread: ThreadNode) -> bool:
    """`stop.wait(1)` between the rounds of a loop is a sleep, unless the loop is there to wait for that event."""
    if thread.mechanism != "queue" or not progress.pauses(thread):
        return False
    if (loop := progress.enclosing_loop(thread)) is None:
        return (progress.has_not_run(thread) or thread.proc.coverage.lacks_calls) and progress.wakes_soon(thread)
    return (
        thread.may_be_working
        or bool(loop.parties)
        or not loop.only_waits
        or bool(loop.source.assigns)
        or loop.is_endless
    )


def _by_mechanism(job: Job, thread: ThreadNode) -> Need:
    mechanism = "sleep" if _only_pauses(thread) else thread.mechanism
    if isinstance(thread, TaskNode):
        need = tasks.need_of(job, thread, mechanism)
    else:
        need = tasks.need_of_loop(thread) or RESOLVERS[mechanism](job, thread)
    if thread in job.handlers:
        return servers.as_a_handler(job, thread, need)
    is_idle = thread in job.entries and need.end.ranking == Ranking.IDLE and job.watched
    return servers.as_an_idle_entry(job, thread, need) if is_idle else need


def _need_of(job: Job, thread: ThreadNode) -> Need:
    need = _by_mechanism(job, thread)
    need = scheduled_work.with_workers(job, thread, full_queues.for_operation(thread.wait.operation, need))
    if not any(edge.is_observed for edge in need.edges):
        need = locks.keeps_the_gil(thread) or need
    need = need._replace(edges=(*need.edges, *recorded.may_be_awaited(thread, need)))
    waits_idly = need.end.cause in ("queue_starved", "sleeping") or thread.mechanism == "futex"
    if "exiting" in thread.roles and need.end.ranking == Ranking.WAITING and waits_idly:
        reason = fact("end.in_shutdown", stall=need.end.reason)
        return need._replace(end=replace(need.end, cause="exit_blocked", reason=reason))
    return need


@functools.singledispatch
def resolve(node: Node, job: Job, moving: Moving) -> Need:
    raise TypeError(f"no resolver is registered for {type(node).__name__}")


resolve.register(Group, collectives.resolve_group)
resolve.register(RecordedGroup, recorded.resolve_group)
resolve.register(RecordedRank, recorded.resolve_rank)


@resolve.register
def _resolve_thread(thread: ThreadNode, job: Job, moving: Moving) -> Need:
    if moving(thread):
        who = next((each for each in tasks.run_by(thread) if each.is_working), thread)
        reason = fact("end.advances", who=who, place=who.wait.place, shown=who.progress.shown_by)
        need = Need(End(Ranking.MOVING, None, reason))
    else:
        need = _need_of(job, thread)
    return need._replace(activity=Activity(thread.may_be_working, thread.has("mutex"), thread.mechanism == "lock"))
