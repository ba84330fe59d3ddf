"""The progress of an event loop's thread, which is that of its tasks. Probes and heartbeats wake it too."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ProcessNode, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import is_listener
from hangdoctor.analysis.job.results import Progress
from hangdoctor.analysis.progress import traffic
from hangdoctor.analysis.progress.loops import own_frames
from hangdoctor.analysis.progress.motion import has_not_run
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.names import HEARTBEAT


def is_named_as_a_heartbeat(task: TaskNode) -> bool:
    return any(HEARTBEAT.search(frame.function) for frame in own_frames(task.wait))


def _ended_children(task: TaskNode) -> int:
    first, tasks = task.task.samples[0].awaits, task.proc.task_at
    return sum(each not in tasks for each in first.tasks if each in task.proc.ended_tasks) if first else 0


def quick_task_progress(task: TaskNode) -> Progress | None:
    """None for the few whose state was read, and that have run. There may be ten thousand others."""
    if not task.lasts:
        return Progress("unread", fact("motion.new_task"))
    if len(task.waits) < 2:
        return Progress()
    if ended := _ended_children(task):
        return Progress("advancing", fact("motion.tasks_ended", count=ended), is_working=True, may_be_working=True)
    # One that is in a blocking call counts as running, and only its thread shows that it stands.
    if has_not_run(task) or (task.is_running and has_not_run(task.loop)):
        return Progress("still")
    is_read = any(each.sample.frame_states for each in task.waits) or not own_frames(task.wait)
    return None if is_read else Progress("unread", fact("motion.state_unread"))


def _of_loop(thread: ThreadNode, own: Progress, judged: dict[ThreadNode, Progress]) -> Progress:
    proc = thread.proc
    tasks = [each for each in proc.tasks if each.record.tid == thread.record.tid and own_frames(each.wait)]
    if worker := next((each for each in tasks if judged[each].is_working), None):
        shown_by = fact("motion.task", who=worker, shown=judged[worker].shown_by)
        return Progress("advancing", shown_by, is_working=True, may_be_working=True)
    if (thread.share("cpu_s") or 0) >= thresholds.BUSY_SHARE:
        return own
    if any(map(is_listener, thread.wait.files)) or thread.mechanism == "idle":
        return Progress("still")
    if ended := sum(not (each.present or each.task.failure or is_named_as_a_heartbeat(each)) for each in tasks):
        return Progress("advancing", fact("motion.tasks_ended", count=ended), is_working=True, may_be_working=True)
    # What is left is the doing of callbacks, unless a task that only ticks explains it.
    ticks = any(each.lasts and not has_not_run(each) for each in tasks)
    return own if traffic.socket_bytes(thread) or not ticks else Progress("still")


def of_loops(proc: ProcessNode, judged: dict[ThreadNode, Progress]) -> dict[ThreadNode, Progress]:
    loops = (each for each in proc.event_loops.values() if each in judged and each.is_between_tasks)
    return {thread: _of_loop(thread, judged[thread], judged) for thread in loops}
