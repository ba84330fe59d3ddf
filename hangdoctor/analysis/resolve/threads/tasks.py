"""Whom an asyncio task waits for. Sockets, pipes and children are as for a thread."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, TaskNode, ThreadNode, alike
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family, serving
from hangdoctor.analysis.parties.holders import is_called_by_the_job, is_searched_for
from hangdoctor.analysis.resolve import candidates, failed_parties
from hangdoctor.analysis.resolve.candidates import guesses, unexplained
from hangdoctor.analysis.resolve.io import files
from hangdoctor.analysis.resolve.registry import RESOLVERS
from hangdoctor.analysis.resolve.threads import locks

T = TypeVar("T", bound=ThreadNode)


def only_ticks(task: TaskNode) -> bool:
    """A logger or a heartbeat, which never ends and does nothing for the others."""
    loop = progress.enclosing_loop(task) if progress.pauses(task) else None
    goes_on = loop is not None and (loop.is_endless or loop.source.until_stopped)
    return progress.is_chatter(task) or (goes_on and progress.is_heartbeat(task))


def own_tasks(node: ThreadNode) -> list[TaskNode]:
    """A few from each place in the job's own code."""
    found = (each for each in node.proc.typical_tasks if each is not node and progress.runs_user_code(each))
    return [each for each in found if not (each.is_idle or only_ticks(each))]


def run_by(thread: ThreadNode) -> list[TaskNode]:
    return [each for each in own_tasks(thread) if each.loop is thread] if thread.is_between_tasks else []


def _able(task: TaskNode, others: Iterable[T]) -> tuple[list[T], list[T]]:
    """Those whose code can end its wait, and those of which that is not known."""
    awaited, found = task.awaits.subject or task.awaits.future, list(others)
    is_known = is_searched_for(task)
    unknown = [each for each in found if each.wait.sample.serves is None or not is_known]
    return [each for each in found if awaited in (each.wait.sample.serves or ())], unknown


def _shares_subject(task: TaskNode, other: ThreadNode) -> bool:
    return isinstance(other, TaskNode) and other.awaits.subject == task.awaits.subject is not None


def _others(task: TaskNode) -> list[ThreadNode]:
    found = [*own_tasks(task), *(each for each in candidates.other_threads(task) if each is not task.loop)]
    return [each for each in found if not (_shares_subject(task, each) and each.wait.stack[:1] == task.wait.stack[:1])]


def _lock(job: Job, task: TaskNode) -> Need:
    proc, lock = task.proc, locks.name_of(task)
    held_by = fact("relation.held_by", lock=lock)
    if holders := proc.task_holders.get(task.awaits.subject or 0):
        edges = tuple(Edge(each, relation=held_by) for each in alike(holders))
        return Need(unexplained(task), edges, any_of=True)
    if takers := locks.holders_by_source(task, proc.typical_tasks, task.awaits.subject):
        edges = tuple(Edge(one, "firm", fact("inferred.held_by_source", who=one, lock=lock), held_by) for one in takers)
        return Need(unexplained(task), edges, any_of=True)
    able, unknown = _able(task, _others(task))
    reason, thing = fact("end.holder_gone", who=task), fact("thing.abandoned", lock=lock)
    end = End(Ranking.STUCK, "lock_abandoned", reason, thing, inferred=fact("inferred.no_task_holds"))
    # Had one of these taken it, its source would say so. They reach it because they have started the others.
    suspects = (each for each in (*able, *unknown) if each.mechanism not in ("join", "lock"))
    return Need(end, guesses(suspects, "likely", "inferred.may_hold"), any_of=True)


def died(task: TaskNode) -> End | None:
    """The end of a wait that a task which has failed would have ended."""
    failed = [each for each in task.proc.tasks if each.task.failure and progress.runs_user_code(each)]
    able, unknown = _able(task, failed)
    if feeder := next(iter(able or unknown), None):
        reason = fact("end.task_died", who=task, other=feeder, exception=feeder.task.failure)
        thing = fact("thing.failed_task", who=feeder, exception=feeder.task.failure, place=feeder.wait.place)
        why = fact("inferred.would_have_fed" if able else "inferred.might_have_fed", who=feeder)
        return End(Ranking.STUCK, "queue_starved", reason, thing, inferred=why)
    return None


def _is_in_an_endless_loop(task: TaskNode) -> bool:
    line = task.proc.host.source(task.wait.place)
    return bool(line and line.loop and (line.loop.kind == "endless" or line.loop.until_stopped))


def _by_callbacks(job: Job, task: TaskNode) -> Need | None:
    """What the loop itself watches may end the wait: a connection, a pipe or a timer."""
    if task.awaits.subject and is_called_by_the_job(task) and not _is_in_an_endless_loop(task):
        need = None
    else:
        need = files.watched_by_loop(job, task, task.loop.wait.files)
    others = (each for each in task.proc.typical_tasks if each.record.tid == task.record.tid)
    if need is None and task.loop.wait.timed is not False and not any(each.wait.timed for each in others):
        return Need(End(Ranking.UNCLEAR, "queue_starved", fact("end.timer_pending", who=task)))
    return need


def _unfed(job: Job, task: TaskNode, feeders: list[ThreadNode]) -> Need:
    proc, parks = task.proc, task.has("event") or task.mechanism == "future"
    if end := died(task):
        return Need(end)
    failure = family.logged_failure(proc, family.OF_A_TASK) or family.logged_failure(proc, family.OF_A_THREAD)
    if (parks or _is_in_an_endless_loop(task)) and not failure and serving.listeners(proc):
        return Need(candidates.awaits_request(task))
    if not (feeders or failure) and (need := _by_callbacks(job, task)):
        return need
    if task.mechanism == "future" and not failure and (_is_in_an_endless_loop(task) or not is_called_by_the_job(task)):
        return Need(End(Ranking.UNCLEAR, "unknown", unexplained(task, "why.nobody_named").reason))
    why = fact("inferred.feeders_wait" if feeders else "inferred.no_task_feeds")
    starved = End(Ranking.WAITING, "queue_starved", fact("end.starved", who=task), seen=failure, inferred=why)
    return Need((None if task.awaits.subject else failed_parties.died(task)) or starved)


def _queue(job: Job, task: TaskNode) -> Need:
    """A queue, an event or a plain future."""
    proc = task.proc
    feeders, unknown = _able(task, _others(task))
    feeders += alike(proc.task_at[each] for each in task.awaits.started if each in proc.task_at)
    worker = candidates.worker_below(task)
    if worker and not feeders and (task.has("event") or task.mechanism == "future"):
        return candidates.waits_beside(task, worker)
    need = _unfed(job, task, feeders)
    if rather := need.end if need.end.ranking == Ranking.STUCK else None:
        # The workers that are left wait on the same queue, for want of work.
        feeders = [each for each in feeders if not _shares_subject(task, each) or each.motion != "still"]
    edges = (
        *(edge._replace(end_if_target_idles=rather) for edge in guesses(feeders, "likely", "inferred.can_feed")),
        *guesses([*unknown, *candidates.main_threads_of_children(proc)], "possible", "inferred.may_feed"),
    )
    return Need(need.end, (*need.edges, *edges), any_of=True)


def _join(job: Job, task: TaskNode) -> Need:
    proc = task.proc
    awaited = alike(proc.task_at[each] for each in task.awaits.tasks or task.awaits.started if each in proc.task_at)
    if server := next((each for each in awaited if each.has("listens")), None):
        return Need(candidates.awaits_request(server))
    edges = tuple(map(Edge, [each for each in awaited if not (each.is_idle or only_ticks(each))] or awaited))
    edges += tuple(Edge(each, relation=fact("relation.future")) for each in _runners(task))
    return Need(
        unexplained(task, "why.task_unseen"), edges or guesses(own_tasks(task), "firm", "inferred.may_be_awaited")
    )


def _runners(task: TaskNode) -> list[ThreadNode]:
    return [each for each in task.proc.threads if each.record.tid in task.awaits.threads and each is not task.loop]


def _future(job: Job, task: TaskNode) -> Need:
    if runners := _runners(task):
        return Need(unexplained(task), tuple(Edge(each, relation=fact("relation.future")) for each in runners))
    if task.awaits.pooled:
        busy = [each for each in task.proc.python_threads if "executor" in each.roles or each.mechanism == "pool"]
        edges = guesses((each for each in busy if not each.is_idle), "firm", "inferred.would_run_future")
        if edges:
            return Need(unexplained(task), edges, any_of=True)
        if task.proc.record.pool:
            # A reference to a remote result is awaited through such a future (Ray 2.61, object_ref.pxi).
            return RESOLVERS["cluster"](job, task)
    return _queue(job, task)


def _sleep(job: Job, task: TaskNode) -> Need:
    need = RESOLVERS["sleep"](job, task)
    if need.edges or task not in job.entries:
        return need
    if worker := candidates.worker_below(task):
        return candidates.waits_for(task, worker, fact("relation.sleeps_beside"))
    others = [*_others(task), *candidates.main_threads_of_children(task.proc)]
    edges = guesses(others, "possible", "inferred.may_be_polled")
    return Need(need.end, candidates.edges_to_working_threads(edges) if need.end.ranking == Ranking.UNCLEAR else edges)


_RESOLVERS: dict[str, Callable[[Job, TaskNode], Need]] = {
    "lock": _lock,
    "queue": _queue,
    "join": _join,
    "future": _future,
    "sleep": _sleep,
}


def need_of(job: Job, task: TaskNode, mechanism: str) -> Need:
    if not task.loop.is_between_tasks:
        return candidates.waits_for(task, task.loop, fact("relation.runs_on" if task.is_running else "relation.loop"))
    if task.is_idle and task.awaits.started and not task.has("listens"):
        # It only watches for its client to leave, while the tasks of its group do the work.
        return _join(job, task)
    return _RESOLVERS.get(mechanism, RESOLVERS[mechanism])(job, task)


def need_of_loop(thread: ThreadNode) -> Need | None:
    """A loop that serves nobody waits for the task that it was run for, or for those that no other task awaits."""
    if thread.mechanism != "event_loop" or serving.listens(thread):
        return None
    tasks = run_by(thread)
    awaited = {address for each in tasks for address in each.awaits.tasks}
    roots = [each for each in tasks if each.task.main] or [each for each in tasks if each.task.address not in awaited]
    why = None if len(roots) == 1 else fact("inferred.any_task")
    edges = tuple(Edge(each, "firm", why, fact("relation.runs")) for each in roots)
    return Need(unexplained(thread), edges, any_of=True) if edges else None
