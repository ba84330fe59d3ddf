"""What a stall holds up: a server's requests, and the other tasks of an event loop."""

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, TaskNode, ThreadNode
from hangdoctor.knowledge import thresholds


def _unanswered_s(handler: ThreadNode) -> float:
    """Return the least age of a request: for so long its connection was silent, or its handler did not run."""
    link = handler.connection.socket if isinstance(handler, TaskNode) and handler.connection else None
    return max((link.silent_s if link else handler.wait.sample.asleep_s) or 0, handler.proc.watched_s or 0)


def unanswered(job: Job) -> Fact | None:
    stalled = (handler for handler, team in job.requests.items() if not any(member.is_working for member in team))
    ages = list(map(_unanswered_s, stalled))
    if not ages:
        return None
    if min(ages) >= thresholds.MOSTLY * max(ages):
        return fact("owed.alike", count=len(ages), seconds=min(ages))
    return fact("owed.oldest", count=len(ages), seconds=max(ages))


def blocked_loop(thread: ThreadNode) -> Fact | None:
    """Return how many tasks a thread holds up, if it is stuck inside a task or callback of its event loop."""
    if thread.proc.event_loops.get(thread.record.tid) is not thread or thread.is_between_tasks:
        return None
    waiting = sum(task.loop is thread and not task.is_running for task in thread.proc.task_at.values())
    return fact("seen.blocks_loop", who=thread, count=waiting or None)
