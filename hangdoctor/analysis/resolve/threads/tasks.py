"""What only asyncio has: the tasks of a process, and the waits between a task and the thread that runs its loop."""

from collections.abc import Sequence
from typing import TypeVar

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import TaskNode, ThreadNode, few_of_each_kind
from hangdoctor.analysis.needs import Edge, Need
from hangdoctor.analysis.parties import holders, serving
from hangdoctor.analysis.resolve import base, candidates
from hangdoctor.analysis.resolve.base import leads_on
from hangdoctor.model import Handover

T = TypeVar("T", bound=ThreadNode)


def may_do_work(task: TaskNode) -> bool:
    """Return whether a task is neither idle, nor a logger or heartbeat that never ends and serves no other task."""
    if task.is_idle or progress.only_logs(task):
        return False
    loop = progress.enclosing_loop(task) if progress.pauses(task) else None
    never_ends = loop is not None and (loop.is_endless or loop.source.until_stopped)
    return not (never_ends and progress.is_heartbeat(task))


def own_tasks(thread: ThreadNode) -> list[TaskNode]:
    """Return the other tasks of a thread's process that may do the job's work, a few from each place in its code."""
    others = (task for task in thread.proc.typical_tasks if task is not thread)
    return [task for task in others if progress.runs_user_code(task) and may_do_work(task)]


def run_by(thread: ThreadNode) -> list[TaskNode]:
    return [task for task in own_tasks(thread) if task.loop is thread] if thread.is_between_tasks else []


def living(task: TaskNode, addresses: Sequence[int]) -> list[TaskNode]:
    """Return the living tasks at these addresses in the task's process, a few from each place."""
    return few_of_each_kind(task.proc.task_at[address] for address in addresses if address in task.proc.task_at)


def awaits_the_same(task: TaskNode, peer: ThreadNode) -> bool:
    return isinstance(peer, TaskNode) and peer.awaits.subject == task.awaits.subject is not None


def peers_of(task: TaskNode) -> list[ThreadNode]:
    """Return the other tasks and threads of a task's process, less its loop and the tasks that are in the same wait."""
    peers = [*own_tasks(task), *(thread for thread in candidates.other_threads(task) if thread is not task.loop)]
    return [peer for peer in peers if not (awaits_the_same(task, peer) and peer.wait.stack[:1] == task.wait.stack[:1])]


def wakers_among(task: TaskNode, peers: Sequence[T]) -> tuple[list[T], list[T]]:
    """Return the peers whose code can end the task's wait, and the peers whose code was not searched for that."""
    awaited, is_searched_for = task.awaits.subject or task.awaits.future, holders.is_searched_for(task)
    unsearched = [peer for peer in peers if peer.wait.sample.serves is None or not is_searched_for]
    return [peer for peer in peers if awaited in (peer.wait.sample.serves or ())], unsearched


def running_threads(task: TaskNode) -> list[ThreadNode]:
    """Return the threads that run a function for the task, as with `run_in_executor`."""
    threads = (thread for thread in task.proc.threads if thread is not task.loop)
    return [thread for thread in threads if thread.record.tid in task.awaits.threads]


def _handed_over(thread: ThreadNode, handover: Handover) -> Need | None:
    """Return a thread's wait for a coroutine that it has given to an event loop."""
    if runner := holders.coroutine_runner(thread):
        return base.waits_for("relation.future" if isinstance(runner, TaskNode) else "relation.loop", runner)
    if handover.thread or thread.mechanism not in ("future", "cluster"):
        return None
    thing = fact("thing.loop_without_thread")
    if "exiting" in thread.roles and not thread.proc.record.forked:
        return Need(base.stuck(thread, "exit_blocked", "end.loop_ended_at_exit", thing))
    if thread.proc.record.forked:
        return Need(base.stuck(thread, "lock_abandoned", "end.loop_left_at_fork", thing, fact("inferred.forked")))
    return Need(base.stuck(thread, "queue_starved", "end.loop_not_running", thing))


def through_event_loop(thread: ThreadNode) -> Need | None:
    """Return the wait of a thread for a loop's task, of a task for its blocked loop, or of a loop for its tasks."""
    if handover := thread.wait.sample.handover:
        return _handed_over(thread, handover)
    if isinstance(thread, TaskNode):
        relation = "relation.runs_on" if thread.is_running else "relation.loop"
        return None if thread.loop.is_between_tasks else base.waits_for(relation, thread.loop)
    if thread.mechanism != "event_loop" or serving.listens(thread):
        return None
    # A loop waits for the task that it was run for, or else for the tasks that no other task awaits.
    tasks = run_by(thread)
    awaited = {address for task in tasks for address in task.awaits.tasks}
    roots = [task for task in tasks if task.task.main] or [task for task in tasks if task.task.address not in awaited]
    why = None if len(roots) == 1 else fact("inferred.any_task")
    return leads_on((Edge(task, "firm", why, fact("relation.runs")) for task in roots), any_of=True) if roots else None
