"""Waits for another thread or task to end."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, TaskNode, ThreadNode
from hangdoctor.analysis.needs import Edge, Need
from hangdoctor.analysis.parties import holders
from hangdoctor.analysis.resolve import candidates
from hangdoctor.analysis.resolve.candidates import guesses, unexplained
from hangdoctor.analysis.resolve.processes import shutdown
from hangdoctor.analysis.resolve.registry import resolves
from hangdoctor.analysis.resolve.threads import tasks


def _joined_tasks(waiter: TaskNode) -> Need:
    awaited = tasks.living(waiter, waiter.awaits.tasks or waiter.awaits.started)
    if server := next((task for task in awaited if task.has("listens")), None):
        return Need(candidates.awaits_request(server))
    edges = tuple(map(Edge, list(filter(tasks.may_do_work, awaited)) or awaited))
    edges += tuple(Edge(thread, relation=fact("relation.future")) for thread in tasks.running_threads(waiter))
    edges = edges or guesses(tasks.own_tasks(waiter), "firm", "inferred.may_be_awaited")
    return Need(unexplained(waiter, "why.task_unseen"), edges)


def _likely_joined(waiter: ThreadNode) -> list[ThreadNode]:
    others = candidates.other_threads(waiter)
    if any((frame.file or "").endswith("futures/thread.py") for frame in waiter.wait.stack[:3]):
        return [thread for thread in others if "executor" in thread.roles] or others
    return others


@resolves("join")
def join(job: Job, thread: ThreadNode) -> Need:
    if isinstance(thread, TaskNode):
        return _joined_tasks(thread)
    named = holders.joined_threads(thread)
    joined = named or _likely_joined(thread)
    if blocked := shutdown.blocked_in_join(thread, joined):
        return Need(blocked)
    edges = []
    for edge in tuple(map(Edge, named)) or guesses(joined, "firm", "inferred.may_be_joined"):
        assert isinstance(edge.target, ThreadNode)
        edges.append(edge._replace(end_if_target_idles=shutdown.blocked_by(thread, edge.target)))
    return Need(unexplained(thread, "why.thread_unseen"), tuple(edges))
