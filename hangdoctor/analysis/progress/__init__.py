"""Whether each thread advances, and whether that is the job's work. A failure to see progress shows no hang."""

from collections import Counter

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.job.results import Progress
from hangdoctor.analysis.job.scheduler_roles import takes_new_tasks
from hangdoctor.analysis.progress import disguised_waits, event_loops, nccl, processes
from hangdoctor.analysis.progress.changes import Change, changes_of
from hangdoctor.analysis.progress.disguised_waits import has_native_stack
from hangdoctor.analysis.progress.loops import EnclosingLoop, enclosing_loop, own_frames, pauses
from hangdoctor.analysis.progress.measures import step_of
from hangdoctor.analysis.progress.motion import has_not_run, motion_of
from hangdoctor.analysis.progress.timeouts import time_left_s
from hangdoctor.analysis.progress.traffic import streams_data
from hangdoctor.analysis.progress.weighing import is_tally
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.names import HEARTBEAT, STEP
from hangdoctor.knowledge.paths import owner

__all__ = ["EnclosingLoop", "enclosing_loop", "has_native_stack", "has_not_run", "pauses", "step_of", "streams_data"]


def runs_user_code(thread: ThreadNode) -> bool:
    return "background" not in thread.roles and any(owner(frame.file or "") == "user" for frame in thread.wait.stack)


def is_heartbeat(thread: ThreadNode) -> bool:
    names = (thread.record.name or "", *(frame.function for frame in own_frames(thread.wait)))
    return "background" in thread.roles or (thread is not thread.proc.main and any(map(HEARTBEAT.search, names)))


def wakes_soon(thread: ThreadNode) -> bool:
    return thread.may_time_out and (time_left_s(thread.wait) or 0) <= thresholds.LONG_STALL_S


def only_logs(thread: ThreadNode) -> bool:
    """Return whether a thread can only count, log and pause for ever, and so can end no wait of the job's."""
    loop = enclosing_loop(thread) if pauses(thread) else None
    if loop is None or not loop.only_waits or "message" not in loop.effects:
        return False
    return loop.is_endless or (loop.source.nested and not loop.source.exits)


def _is_working(thread: ThreadNode, loop: EnclosingLoop | None, changes: list[Change]) -> bool:
    """Return whether an advancing thread does the job's work, and is not just a periodic logger."""
    if not thread.wait.stack:
        # A program such as tee advances whenever a heartbeat is printed.
        return not thread.proc.record.python and (streams_data(thread) or (thread.cpu_share or 0) > 0.1)
    if "background" in thread.roles:
        return False
    polls_a_queue = thread.wait.timed and thread.mechanism == "queue"
    if not (pauses(thread) or polls_a_queue):
        return True
    is_main = thread is thread.proc.main
    is_a_logger = not is_main and only_logs(thread)
    if is_heartbeat(thread) or is_a_logger or not changes:
        return False
    if loop is None or not loop.is_endless or any(change.depth < loop.depth for change in changes):
        return True
    return is_main and any(STEP.search(change.name) or not is_tally(change, loop) for change in changes)


def _judge_thread(thread: ThreadNode, loop: EnclosingLoop | None, changes: list[Change], shared: set[int]) -> Progress:
    if takes_new_tasks(thread):
        return Progress("advancing", fact("motion.new_tasks"), is_working=True, may_be_working=True)
    progress = motion_of(thread, loop, changes, shared)
    if message_wait := disguised_waits.message_poll(thread, loop, progress.motion):
        return message_wait
    is_working = progress.motion == "advancing" and _is_working(thread, loop, changes)
    may_work = progress.motion in ("advancing", "ticking", "busy", "unread") and runs_user_code(thread)
    return progress._replace(is_working=is_working, may_be_working=is_working or may_work)


def _shared_places(changes: dict[ThreadNode, list[Change]]) -> set[int]:
    """Return the places in memory that more than one thread saw change."""
    seen_by: Counter[int] = Counter()
    for own_changes in changes.values():
        seen_by.update({place for change in own_changes for place in change.places})
    return {place for place, count in seen_by.items() if count > 1}


def _stacks_went_unread(proc: ProcessNode, threads: list[ThreadNode]) -> bool:
    """Return whether a Python process has gaps, and none of these threads has a stack in two samples."""
    # MPI_Finalize is called after the interpreter has shut down, when there is no stack left to read.
    if not (proc.record.python and proc.coverage.gaps) or proc.main.has("leaves"):
        return False
    return not any(sum(bool(wait.stack) for wait in thread.waits) > 1 for thread in threads)


def _judge_together(proc: ProcessNode, nodes: list[ThreadNode]) -> dict[ThreadNode, Progress]:
    """Return the progress of a process's threads, or of its tasks. Each may see changes that another has made."""
    threads = [thread for thread in nodes if len(thread.waits) > 1 and not thread.has("halted")]
    if not threads:
        return {}
    # An idle service's polls and heartbeats go on whether or not the job does.
    active = (thread for thread in threads if not ("service" in thread.roles and thread.mechanism == "idle"))
    loops = {thread: enclosing_loop(thread) for thread in active if not has_not_run(thread)}
    changes = {thread: changes_of(thread, loop) for thread, loop in loops.items()}
    shared, is_unread = _shared_places(changes), _stacks_went_unread(proc, threads)
    judged = dict.fromkeys(threads, Progress("still"))
    for thread, loop in loops.items():
        judged[thread] = _judge_thread(thread, loop, changes[thread], shared)
        if judged[thread].motion == "still" and is_unread:
            judged[thread] = Progress("unread", fact("motion.stack_unread"), may_be_working=True)
    if proc.main in judged:
        judged[proc.main] = processes.with_collectives(proc, processes.with_children(proc, judged[proc.main]))
        judged[proc.main] = nccl.with_communicators(proc, judged[proc.main])
    return judged


def _judge_process(proc: ProcessNode) -> dict[ThreadNode, Progress]:
    judged = _judge_together(proc, proc.threads)
    judged |= {task: progress for task in proc.tasks if (progress := event_loops.quick_task_progress(task))}
    judged |= _judge_together(proc, [task for task in proc.tasks if task not in judged])
    loops = (thread for thread in proc.event_loops.values() if thread in judged and thread.is_between_tasks)
    return judged | {thread: event_loops.of_loop(thread, judged) for thread in loops}


def judge_progress(job: Job) -> dict[ThreadNode, Progress]:
    judged = {thread: progress for proc in job.procs for thread, progress in _judge_process(proc).items()}
    judged |= processes.running_compilers(judged)
    return judged | disguised_waits.pasted_gpu_waits(job, judged) | disguised_waits.watched_gpu_waits(job, judged)
