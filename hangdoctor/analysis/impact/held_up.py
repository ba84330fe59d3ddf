"""What a stall holds up: a server's requests, and the other tasks of an event loop."""

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, TaskNode, ThreadNode
from hangdoctor.knowledge import thresholds


def _unanswered_s(handler: ThreadNode) -> float:
    """At the least. Nothing has crossed its connection for so long, or its thread has not run."""
    link = handler.connection.socket if isinstance(handler, TaskNode) and handler.connection else None
    return max((link.silent_s if link else handler.wait.sample.asleep_s) or 0, handler.proc.watched_s or 0)


def unanswered(job: Job) -> Fact | None:
    ages = [_unanswered_s(handler) for handler, team in job.requests.items() if not any(one.is_working for one in team)]
    if not ages:
        return None
    are_alike = min(ages) >= thresholds.MOSTLY * max(ages)
    return fact(
        "owed.alike" if are_alike else "owed.oldest", count=len(ages), seconds=(min if are_alike else max)(ages)
    )


def blocked_loop(thread: ThreadNode) -> Fact | None:
    """For a thread that stands still inside one of its event loop's tasks or callbacks."""
    if thread.proc.event_loops.get(thread.record.tid) is not thread or thread.is_between_tasks:
        return None
    others = sum(each.loop is thread and not each.is_running for each in thread.proc.task_at.values())
    return fact("seen.blocks_loop", who=thread, count=others or None)
