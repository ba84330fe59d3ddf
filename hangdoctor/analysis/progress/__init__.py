"""Whether each thread advances, and whether that is the job's work. A failure to see progress shows no hang."""

from collections import Counter

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.job.results import Progress
from hangdoctor.analysis.job.scheduler_roles import takes_new_tasks
from hangdoctor.analysis.progress import event_loops, message_polls, traffic
from hangdoctor.analysis.progress.changes import Change, changes_of
from hangdoctor.analysis.progress.compilers import running_compilers
from hangdoctor.analysis.progress.counters import step_of
from hangdoctor.analysis.progress.gpu_waits import disguised_waits, has_native_stack, pasted_waits
from hangdoctor.analysis.progress.loops import EnclosingLoop, enclosing_loop, own_frames, pauses, wakes_soon
from hangdoctor.analysis.progress.motion import has_not_run, motion_of
from hangdoctor.analysis.progress.sequences import collectives_complete
from hangdoctor.analysis.progress.traffic import passes_messages, streams_data
from hangdoctor.analysis.progress.weighing import is_tally
from hangdoctor.knowledge.names import HEARTBEAT, STEP
from hangdoctor.knowledge.paths import owner

__all__ = [
    "EnclosingLoop",
    "enclosing_loop",
    "has_native_stack",
    "has_not_run",
    "is_chatter",
    "is_heartbeat",
    "judge_progress",
    "passes_messages",
    "pauses",
    "runs_user_code",
    "step_of",
    "streams_data",
    "wakes_soon",
]


def runs_user_code(thread: ThreadNode) -> bool:
    return "background" not in thread.roles and any(owner(frame.file or "") == "user" for frame in thread.wait.stack)


def is_heartbeat(thread: ThreadNode) -> bool:
    names = (thread.record.name or "", *(frame.function for frame in own_frames(thread.wait)))
    return "background" in thread.roles or (thread is not thread.proc.main and any(map(HEARTBEAT.search, names)))


def is_chatter(thread: ThreadNode) -> bool:
    """It can only count, log and pause, for ever, so nothing that the job waits for can come of it."""
    loop = enclosing_loop(thread) if pauses(thread) else None
    if loop is None or not loop.only_waits or "message" not in loop.effects:
        return False
    return loop.is_endless or (loop.source.nested and not loop.source.exits)


def _only_serves(thread: ThreadNode) -> bool:
    """Its polling and its heartbeats go on whether or not the job does."""
    return "service" in thread.roles and thread.mechanism == "idle"


def _is_work(thread: ThreadNode, loop: EnclosingLoop | None, changes: list[Change]) -> bool:
    """Of a thread that advances. One that pauses in an endless loop may be a logger."""
    if not thread.wait.stack:
        # A program such as tee moves whenever a heartbeat is printed.
        plenty = traffic.heartbeat_bytes(thread.proc)
        moved = traffic.file_bytes(thread) + traffic.socket_bytes(thread)
        return not thread.proc.record.python and (moved > plenty or (thread.cpu_share or 0) > 0.1)
    if "background" in thread.roles:
        return False
    if not pauses(thread) and not (thread.wait.timed and thread.mechanism == "queue"):
        return True
    if is_heartbeat(thread) or not changes or (is_chatter(thread) and thread is not thread.proc.main):
        return False
    if loop is None or not loop.is_endless or any(each.depth < loop.depth for each in changes):
        return True
    return thread is thread.proc.main and any(STEP.search(each.name) or not is_tally(each, loop) for each in changes)


def _judged(thread: ThreadNode, loop: EnclosingLoop | None, changes: list[Change], shared: set[int]) -> Progress:
    motion, shown_by = motion_of(thread, loop, changes, shared)
    if takes_new_tasks(thread):
        return Progress("advancing", fact("motion.new_tasks"), is_working=True, may_be_working=True)
    working = motion == "advancing" and _is_work(thread, loop, changes)
    may_work = motion in ("advancing", "ticking", "busy", "unread") and runs_user_code(thread)
    return Progress(motion, shown_by, working, working or may_work)


def _with_children(proc: ProcessNode, main: Progress) -> Progress:
    """A main thread that waits for one child after another advances."""
    is_an_unread_shell = proc.coverage.lacks_calls and not (proc.record.python or proc.coverage.denied)
    if proc.main.mechanism not in ("child", "pipe_read") and not is_an_unread_shell:
        return main
    children = {each.children for each in proc.record.samples if each.children is not None}
    if len(children) > 1 and main.motion in ("still", "unread"):
        main = Progress("advancing", fact("motion.children"), is_working=True, may_be_working=True)
    if main.motion != "advancing" or proc.record.python:
        return main
    # A shell's loop around `sleep` is a logger, or a poll.
    works = any(child.record.name != "sleep" for child in proc.children if len(child.record.samples) > 1)
    return main._replace(is_working=works, may_be_working=works)


def _with_collectives(proc: ProcessNode, main: Progress) -> Progress:
    waits_or_runs = main.disguised_wait or proc.main.has("communicates") or main.motion == "busy"
    if waits_or_runs and main.motion != "advancing" and (shown_by := collectives_complete(proc)):
        return main._replace(motion="advancing", shown_by=shown_by, is_working=True, may_be_working=True)
    return main


def _judge_process(proc: ProcessNode, nodes: list[ThreadNode]) -> dict[ThreadNode, Progress]:
    threads = [thread for thread in nodes if len(thread.waits) > 1 and not thread.has("halted")]
    loops = {thread: enclosing_loop(thread) for thread in threads if not (has_not_run(thread) or _only_serves(thread))}
    changes = {thread: changes_of(thread, loop) for thread, loop in loops.items()}
    seen_by = Counter(place for found in changes.values() for place in {p for each in found for p in each.places})
    shared = {place for place, count in seen_by.items() if count > 1}
    has_stacks = any(sum(bool(wait.stack) for wait in thread.waits) > 1 for thread in threads)
    # MPI_Finalize is called after the interpreter has shut down, when there is no stack left to read.
    is_unread = proc.record.python and proc.coverage.gaps and not has_stacks and not proc.main.has("leaves")
    found = dict.fromkeys(threads, Progress("still"))
    for thread, loop in loops.items():
        found[thread] = message_polls.as_a_wait(thread, loop, _judged(thread, loop, changes[thread], shared))
        if found[thread].motion == "still" and is_unread:
            found[thread] = Progress("unread", fact("motion.stack_unread"), may_be_working=True)
    if proc.main in found:
        found[proc.main] = _with_collectives(proc, _with_children(proc, found[proc.main]))
    return found


def _with_tasks(proc: ProcessNode) -> dict[ThreadNode, Progress]:
    judged = _judge_process(proc, proc.threads)
    glances = {task: event_loops.quick_task_progress(task) for task in proc.tasks}
    judged |= {task: found for task, found in glances.items() if found}
    judged |= _judge_process(proc, [task for task, found in glances.items() if not found])
    return judged | event_loops.of_loops(proc, judged)


def judge_progress(job: Job) -> dict[ThreadNode, Progress]:
    judged = {thread: found for proc in job.procs for thread, found in _with_tasks(proc).items()}
    judged |= running_compilers(judged)
    return judged | pasted_waits(job, judged) | disguised_waits(job, judged)
