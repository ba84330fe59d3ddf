"""Whether each thread advances, and whether that is the job's work. A failure to see progress shows no hang."""

from collections import Counter

from hangdoctor.analysis import gpu_load
from hangdoctor.analysis.progress import traffic
from hangdoctor.analysis.progress.changes import Change, changes_of
from hangdoctor.analysis.progress.counters import step_of
from hangdoctor.analysis.progress.loops import CircledLoop, circled_loop, own_frames, pauses, wakes_soon
from hangdoctor.analysis.progress.motion import has_not_run, motion_of
from hangdoctor.analysis.progress.weighing import is_tally
from hangdoctor.analysis.scene import Proc, Scene, Task, watched_s
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.names import HEARTBEAT, STEP
from hangdoctor.knowledge.paths import owner

__all__ = [
    "CircledLoop",
    "circled_loop",
    "has_not_run",
    "is_chatter",
    "is_heartbeat",
    "judge_progress",
    "pauses",
    "runs_user_code",
    "step_of",
    "wakes_soon",
]


def runs_user_code(task: Task) -> bool:
    return "background" not in task.roles and any(owner(frame.file or "") == "user" for frame in task.wait.stack)


def is_heartbeat(task: Task) -> bool:
    names = (task.record.name or "", *(frame.function for frame in own_frames(task.wait)))
    return "background" in task.roles or (task is not task.proc.main and any(map(HEARTBEAT.search, names)))


def is_chatter(task: Task) -> bool:
    """It can only count, log and pause, for ever, so nothing that the job waits for can come of it."""
    loop = circled_loop(task) if pauses(task) else None
    if loop is None or not loop.only_waits or "message" not in loop.effects:
        return False
    return loop.is_endless or (loop.source.nested and not loop.source.exits)


def _infer_gpu_wait(task: Task) -> None:
    """Where perf events are denied, a spin in libcuda has no native stack to show it."""
    if (
        task.motion not in ("busy", "spinning")
        or not task.proc.uses_cuda
        or any(w.sample.native is not None for w in task.waits)
    ):
        return
    if len({wait.stack for wait in task.waits}) > 1 or task.wait.sample.has_gil:
        return
    yields = (task.share("system_s") or 0) >= thresholds.YIELD_SYSTEM_SHARE * (task.share("cpu_s") or 0) > 0
    if yields or gpu_load.load(task.proc.gpu) == "waiting":
        sign = "mostly in the kernel, as CUDA's wait does" if yields else "while its GPU is busy but cold"
        task.wait = task.wait._replace(
            mechanism="gpu",
            doing="the GPU",
            traits=("cuda", "hidden"),
            operation="",
            inferred=f"{task.label} spins on one line {sign}",
        )
        task.motion, task.moved = "still", None


def _is_work(task: Task, loop: CircledLoop | None, changes: list[Change]) -> bool:
    """Of a thread that advances. One that pauses in an endless loop may be a logger."""
    if not task.wait.stack:
        # A program such as tee moves whenever a heartbeat is printed.
        plenty = thresholds.TRANSFER_BYTES_PER_S * (watched_s(task.proc) or 1)
        moved = traffic.file_bytes(task) + traffic.socket_bytes(task)
        return not task.proc.record.python and (moved > plenty or (task.cpu_share or 0) > 0.1)
    if "background" in task.roles:
        return False
    if not pauses(task) and not (task.wait.timed and task.mechanism == "queue"):
        return True
    if is_heartbeat(task) or not changes or (is_chatter(task) and task is not task.proc.main):
        return False
    if loop is None or not loop.is_endless or any(each.depth < loop.depth for each in changes):
        return True
    return task is task.proc.main and any(STEP.search(each.name) or not is_tally(each, loop) for each in changes)


def _judge_threads(proc: Proc) -> None:
    tasks = [task for task in proc.tasks if len(task.waits) > 1 and not task.has("halted")]
    loops = {task: circled_loop(task) for task in tasks if not has_not_run(task)}
    changes = {task: changes_of(task, loop) for task, loop in loops.items()}
    seen_by = Counter(place for found in changes.values() for place in {p for each in found for p in each.places})
    shared = {place for place, count in seen_by.items() if count > 1}
    has_stacks = any(sum(bool(wait.stack) for wait in task.waits) > 1 for task in tasks)
    for task in tasks:
        if task not in loops:
            task.motion = "still"
            continue
        task.motion, task.moved = motion_of(task, loops[task], changes[task], shared)
        _infer_gpu_wait(task)
        task.working = task.motion == "advancing" and _is_work(task, loops[task], changes[task])
        task.lively = task.working or (
            task.motion in ("advancing", "ticking", "busy", "unread") and runs_user_code(task)
        )
        if task.motion == "still" and proc.record.python and proc.read_in_part and not has_stacks:
            task.motion, task.moved, task.lively = "unread", "its stack could not be read", True


def judge_progress(scene: Scene) -> None:
    for proc in scene.procs:
        _judge_threads(proc)
        main, children = proc.main, {each.children for each in proc.record.samples if each.children is not None}
        if len(children) > 1 and main.motion in ("still", "unread") and main.mechanism in ("child", "pipe_read"):
            main.motion, main.moved = "advancing", "its children come and go"
        # A shell's loop around `sleep` is a logger, or a poll.
        if main.motion == "advancing" and not proc.record.python and main.mechanism in ("child", "pipe_read"):
            main.working = any(child.record.name != "sleep" for child in proc.children if len(child.record.samples) > 1)
            main.lively = main.working
        elif main.moved == "its children come and go":
            main.working = main.lively = True
