"""Whether each thread advances, and whether that is the job's work. A failure to see progress shows no hang."""

from collections import Counter

from hangdoctor.analysis import gpu_load
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode, watched_s
from hangdoctor.analysis.progress import traffic
from hangdoctor.analysis.progress.changes import Change, changes_of
from hangdoctor.analysis.progress.counters import step_of
from hangdoctor.analysis.progress.loops import CircledLoop, circled_loop, own_frames, pauses, wakes_soon
from hangdoctor.analysis.progress.motion import has_not_run, motion_of
from hangdoctor.analysis.progress.weighing import is_tally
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


def runs_user_code(thread: ThreadNode) -> bool:
    return "background" not in thread.roles and any(owner(frame.file or "") == "user" for frame in thread.wait.stack)


def is_heartbeat(thread: ThreadNode) -> bool:
    names = (thread.record.name or "", *(frame.function for frame in own_frames(thread.wait)))
    return "background" in thread.roles or (thread is not thread.proc.main and any(map(HEARTBEAT.search, names)))


def is_chatter(thread: ThreadNode) -> bool:
    """It can only count, log and pause, for ever, so nothing that the job waits for can come of it."""
    loop = circled_loop(thread) if pauses(thread) else None
    if loop is None or not loop.only_waits or "message" not in loop.effects:
        return False
    return loop.is_endless or (loop.source.nested and not loop.source.exits)


def _infer_gpu_wait(thread: ThreadNode) -> None:
    """Where perf events are denied, a spin in libcuda has no native stack to show it."""
    if (
        thread.motion not in ("busy", "spinning")
        or not thread.proc.uses_cuda
        or any(w.sample.native is not None for w in thread.waits)
    ):
        return
    if len({wait.stack for wait in thread.waits}) > 1 or thread.wait.sample.has_gil:
        return
    yields = (thread.share("system_s") or 0) >= thresholds.YIELD_SYSTEM_SHARE * (thread.share("cpu_s") or 0) > 0
    if yields or gpu_load.load(thread.proc.gpu) == "waiting":
        sign = "mostly in the kernel, as CUDA's wait does" if yields else "while its GPU is busy but cold"
        thread.wait = thread.wait._replace(
            mechanism="gpu",
            doing="the GPU",
            traits=("cuda", "hidden"),
            operation="",
            inferred=f"{thread.label} spins on one line {sign}",
        )
        thread.motion, thread.moved = "still", None


def _is_work(thread: ThreadNode, loop: CircledLoop | None, changes: list[Change]) -> bool:
    """Of a thread that advances. One that pauses in an endless loop may be a logger."""
    if not thread.wait.stack:
        # A program such as tee moves whenever a heartbeat is printed.
        plenty = thresholds.TRANSFER_BYTES_PER_S * (watched_s(thread.proc) or 1)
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


def _judge_threads(proc: ProcessNode) -> None:
    threads = [thread for thread in proc.threads if len(thread.waits) > 1 and not thread.has("halted")]
    loops = {thread: circled_loop(thread) for thread in threads if not has_not_run(thread)}
    changes = {thread: changes_of(thread, loop) for thread, loop in loops.items()}
    seen_by = Counter(place for found in changes.values() for place in {p for each in found for p in each.places})
    shared = {place for place, count in seen_by.items() if count > 1}
    has_stacks = any(sum(bool(wait.stack) for wait in thread.waits) > 1 for thread in threads)
    for thread in threads:
        if thread not in loops:
            thread.motion = "still"
            continue
        thread.motion, thread.moved = motion_of(thread, loops[thread], changes[thread], shared)
        _infer_gpu_wait(thread)
        thread.working = thread.motion == "advancing" and _is_work(thread, loops[thread], changes[thread])
        thread.lively = thread.working or (
            thread.motion in ("advancing", "ticking", "busy", "unread") and runs_user_code(thread)
        )
        if thread.motion == "still" and proc.record.python and proc.read_in_part and not has_stacks:
            thread.motion, thread.moved, thread.lively = "unread", "its stack could not be read", True


def judge_progress(job: Job) -> None:
    for proc in job.procs:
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
