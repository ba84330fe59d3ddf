"""Whom each wait needs: one small function per mechanism."""

import importlib
import pkgutil
from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Group, Job, Node, RecordedGroup, RecordedRank, TaskNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import standby
from hangdoctor.analysis.resolve import scheduled_work, servers
from hangdoctor.analysis.resolve.base import RESOLVERS, Moving, leads_on
from hangdoctor.analysis.resolve.cycles import cycle_end
from hangdoctor.analysis.resolve.processes import departed
from hangdoctor.analysis.resolve.ranks import collectives, recorded
from hangdoctor.analysis.resolve.threads import locks, queues, tasks
from hangdoctor.knowledge.mechanisms import Mechanism

__all__ = ["Moving", "cycle_end", "resolve"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


def _only_pauses(thread: ThreadNode) -> bool:
    """Return whether a wait such as `stop.wait(1)` is only a sleep, in a loop that is not there to await the event."""
    if thread.mechanism != "queue" or not progress.pauses(thread):
        return False
    if (loop := progress.enclosing_loop(thread)) is None:
        return (progress.has_not_run(thread) or thread.proc.coverage.lacks_calls) and progress.wakes_soon(thread)
    awaits_the_event = loop.only_waits and not (loop.parties or loop.source.assigns)
    return thread.may_be_working or loop.is_endless or not awaits_the_event


def _mechanism_of(thread: ThreadNode) -> Mechanism:
    has_started_tasks = isinstance(thread, TaskNode) and thread.awaits.started
    if has_started_tasks and thread.is_idle and not thread.has("listens"):
        # The task only watches for its client to leave, while the tasks of its group do the work.
        return "join"
    return "sleep" if _only_pauses(thread) else thread.mechanism


def _need_of(job: Job, thread: ThreadNode) -> Need:
    """Return what the thread's mechanism needs, amended for the thread's part in the job."""
    need = tasks.through_event_loop(thread) or departed.awaited_child(thread)
    need = need or RESOLVERS[_mechanism_of(thread)](job, thread)
    if thread in job.handlers:
        need = servers.as_a_handler(job, thread, need)
    elif thread in job.entries and need.end.ranking == Ranking.IDLE and job.watched:
        need = servers.as_an_idle_entry(job, thread, need)
    if thread.wait.operation == "put":
        need = queues.as_a_put(need)
    need = scheduled_work.with_workers(job, thread, need)
    if not any(edge.is_observed for edge in need.edges):
        need = locks.keeps_the_gil(thread) or need
    if to_pending_calls := recorded.edges_to_pending_calls(job, thread, need):
        need = need._replace(edges=(*need.edges, *to_pending_calls))
    waits_idly = need.end.cause in ("queue_starved", "sleeping") or thread.mechanism == "futex"
    if "exiting" in thread.roles and need.end.ranking == Ranking.WAITING and waits_idly:
        reason = fact("end.in_shutdown", stall=need.end.reason)
        return need._replace(end=replace(need.end, cause="exit_blocked", reason=reason))
    return need


def resolve(node: Node, job: Job, moving: Moving) -> Need:
    if isinstance(node, Group):
        return collectives.resolve_group(job, node, moving)
    if isinstance(node, RecordedGroup):
        return recorded.resolve_group(job, node)
    if isinstance(node, RecordedRank):
        # Part of a batch may be done already, so no one of its calls holds the rank.
        return leads_on(map(Edge, node.awaited), any_of=len(node.awaited) > 1)
    assert isinstance(node, ThreadNode)
    if moving(node):
        who = next((task for task in tasks.run_by(node) if task.is_working), node)
        reason = fact("end.advances", who=who, place=who.wait.place, shown=who.progress.shown_by)
        need = Need(End(Ranking.MOVING, None, reason))
    else:
        need = _need_of(job, node)
    is_at_lock = node.mechanism == "lock"
    awaits_mutex = node.has("mutex") and not (node.has("turn") or standby.awaits_its_turn_to_listen(node))
    return need._replace(may_be_working=node.may_be_working, awaits_mutex=awaits_mutex, starts_cycles=is_at_lock)
