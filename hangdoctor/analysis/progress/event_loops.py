"""The progress of an event loop's thread, which is that of its tasks. Probes and heartbeats wake the thread too."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import is_listener
from hangdoctor.analysis.job.results import Progress
from hangdoctor.analysis.progress import traffic
from hangdoctor.analysis.progress.loops import own_frames
from hangdoctor.analysis.progress.motion import has_not_run
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.names import HEARTBEAT


def _is_named_as_a_heartbeat(task: TaskNode) -> bool:
    return any(HEARTBEAT.search(frame.function) for frame in own_frames(task.wait))


def quick_task_progress(task: TaskNode) -> Progress | None:
    """Judge a task without its variables, since there may be ten thousand tasks. Return None if they are needed."""
    if not task.lasts:
        return Progress("unread", fact("motion.new_task"))
    if len(task.waits) < 2:
        return Progress()
    at_first, proc = task.task.samples[0].awaits, task.proc
    awaited = at_first.tasks if at_first else ()
    if ended := sum(child in proc.ended_tasks and child not in proc.task_at for child in awaited):
        return Progress("advancing", fact("motion.tasks_ended", count=ended), is_working=True, may_be_working=True)
    # A task in a blocking call counts as running, and only its thread shows that it is still.
    if has_not_run(task) or (task.is_running and has_not_run(task.loop)):
        return Progress("still")
    is_read = any(wait.sample.frame_states for wait in task.waits) or not own_frames(task.wait)
    return None if is_read else Progress("unread", fact("motion.state_unread"))


def of_loop(thread: ThreadNode, judged: dict[ThreadNode, Progress]) -> Progress:
    """Return the progress of a loop's thread. `judged` has its tasks' progress, and what its own samples show."""
    tasks = [task for task in thread.proc.tasks if task.record.tid == thread.record.tid and own_frames(task.wait)]
    if worker := next((task for task in tasks if judged[task].is_working), None):
        shown_by = fact("motion.task", who=worker, shown=judged[worker].shown_by)
        return Progress("advancing", shown_by, is_working=True, may_be_working=True)
    if (thread.share("cpu_s") or 0) >= thresholds.BUSY_SHARE:
        return judged[thread]
    if any(map(is_listener, thread.wait.files)) or thread.mechanism == "idle":
        return Progress("still")
    if ended := sum(not (task.present or task.task.failure or _is_named_as_a_heartbeat(task)) for task in tasks):
        return Progress("advancing", fact("motion.tasks_ended", count=ended), is_working=True, may_be_working=True)
    # Other activity comes from callbacks, unless a periodic task explains it.
    has_periodic_task = any(task.lasts and not has_not_run(task) for task in tasks)
    return judged[thread] if traffic.socket_bytes(thread) or not has_periodic_task else Progress("still")
