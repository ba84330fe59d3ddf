"""Whether each thread advances. Wake-ups, heartbeats and a loop that only circles do not count."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise

from hangdoctor.analysis import gpu_load
from hangdoctor.analysis.scene import COMMUNICATION, Motion, Proc, Scene, Task, Wait, bare_name, watched_s
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.names import HEARTBEAT, NUMERICAL, STEP, WAITING, WAITING_WORDS
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Frame, Loop, Value
from hangdoctor.model.phrases import size

# A thread that wakes again and again from one of these, with no timeout, has been given something each time.
_FED = {
    "queue", "future", "lock", "join", "channel", "pool", "child",
    "pipe_read", "pipe_write", "socket", "storage", "collective", "backward",
}  # fmt: skip
_LEAST_FEEDS = 3
_MOST_FLICKERS = 3


def own_frames(wait: Wait) -> list[Frame]:
    """Outermost first."""
    return [frame for frame in reversed(wait.stack) if not is_library(frame.file or "")]


def _bare(value: Value) -> str:
    return value.name.rpartition("(")[2].rstrip(")")


def counters(wait: Wait) -> Iterator[tuple[Frame, Value]]:
    """The values whose change would mean progress."""
    for value in wait.sample.values:
        position = wait.depth(0) - value.depth
        if 0 <= position < len(wait.stack) and (value.number is not None or value.digest is not None):
            frame = wait.stack[position]
            # Of a library's values, only steps and tqdm's count.
            counts = value.name == "self.n" if is_library(frame.file or "") else not WAITING.search(_bare(value))
            if counts or STEP.search(value.name):
                yield frame, value


def step_of(wait: Wait) -> Value | None:
    """The counter that people would call the step."""
    steps = [
        (frame, value) for frame, value in counters(wait) if STEP.search(value.name) and isinstance(value.number, int)
    ]
    steps.sort(
        key=lambda found: (
            is_library(found[0].file or ""),
            not found[1].name.endswith("step"),
            "epoch" in found[1].name,
        )
    )
    return steps[0][1] if steps else None


def _content(value: Value) -> tuple[float | None, int | None]:
    return value.number, value.digest


def _only_flickers(history: list[tuple[Frame, Value]]) -> bool:
    """Within each round of a spin, a variable may go back and forth between a few values."""
    contents = [content for content, _ in groupby(_content(value) for _, value in history)]
    return len(set(contents)) < min(len(contents), _MOST_FLICKERS + 1) and not STEP.search(history[0][1].name)


def _changes(task: Task) -> list[tuple[Value, Value]]:
    """The first and the last differing reading of each counter that moved, steps first."""
    histories: dict[tuple[int, str, str], list[tuple[Frame, Value]]] = {}
    for wait in task.waits:
        for frame, value in counters(wait):
            histories.setdefault((value.depth, frame.function, value.name), []).append((frame, value))
    loop = circled_loop(task) if (task.cpu_share or 0) >= thresholds.BUSY_SHARE else None
    may_spin, changed = loop is not None and loop.kind != "for", []
    for history in histories.values():
        first = history[0][1]
        last = next((value for _, value in reversed(history) if _content(value) != _content(first)), None)
        if last and not (may_spin and _only_flickers(history)):
            changed.append((first, last))
    return sorted(changed, key=lambda pair: (not STEP.search(pair[0].name), not isinstance(pair[0].number, int)))


def _own_places(task: Task) -> list[tuple[Frame, ...]]:
    """For each sample, less those that were cut short or caught between two lines, as a running thread's can be."""
    stacks = [wait for wait in task.waits if wait.stack]
    bottoms = Counter(wait.stack[-1].file for wait in stacks)
    whole = (
        wait for wait in stacks if wait.sample.state != "R" or bottoms[wait.stack[-1].file] == max(bottoms.values())
    )
    # py-spy's names are qualified, and those read from memory are not.
    places = [tuple(Frame(bare_name(each), each.file, each.line) for each in own_frames(wait)) for wait in whole]
    return [frames for frames in places if all(frame.line for frame in frames)] or places


def circled_loop(task: Task) -> Loop | None:
    """The innermost loop of the job's own that holds every sample."""
    found = None
    for frames in zip(*_own_places(task), strict=False):
        if len({(frame.file, frame.function) for frame in frames}) > 1:
            break
        loops = {source.loop for frame in frames if (source := task.proc.host.source(frame)) and source.loop}
        around = [loop for loop in loops if all(loop.first <= (frame.line or 0) <= loop.last for frame in frames)]
        found = max(around, key=lambda loop: loop.first, default=found)
        if len({frame.line for frame in frames}) > 1:
            break
    return found


def pauses(task: Task) -> bool:
    """It sleeps between rounds, or does what amounts to that."""
    wait = task.wait
    on_a_timer = bool(wait.timed) and (
        wait.mechanism == "event_loop" or "Event" in wait.doing or wait.doing == "wait()"
    )
    return wait.mechanism in ("sleep", "file_lock") or on_a_timer


def polls(loop: Loop | None) -> bool:
    return loop is not None and (loop.kind == "until" or loop.retries or loop.takes_lock_file)


def _grew(counts: list[int | None]) -> int:
    known = [count for count in counts if count is not None]
    return sum(max(0, after - before) for before, after in pairwise(known))


def _socket_bytes(task: Task) -> int:
    by_socket: dict[int | None, list[int | None]] = {}
    for wait in task.waits:
        for file in wait.files if wait.mechanism in ("socket", "event_loop") else ():
            if file.socket and file.socket.received is not None:
                by_socket.setdefault(file.inode, []).append(file.socket.received + (file.socket.sent or 0))
    return sum(map(_grew, by_socket.values()))


def _only_says_it_waits(proc: Proc) -> bool:
    logs = (log for log in proc.host.snapshot.logs if proc.record.pid in log.pids and log.new_lines)
    lines = [line for log in logs for line in log.lines[-(log.new_lines or 0) :]]
    return bool(lines) and all(WAITING_WORDS.search(line) for line in lines)


def _wakes_only_if_fed(wait: Wait) -> bool:
    call = wait.sample.call
    untimed = call is not None and (not call.timed or (call.expires_s or 0) > thresholds.LONG_STALL_S)
    return wait.mechanism in _FED and untimed


def _is_fed(task: Task) -> bool:
    waits = list(filter(_wakes_only_if_fed, task.waits))
    rounds = sum(before.sample.runs != after.sample.runs for before, after in pairwise(waits))
    return rounds >= _LEAST_FEEDS and _wakes_only_if_fed(task.wait) and "exiting" not in task.roles


def _paused_motion(
    task: Task, loop: Loop | None, changes: list[tuple[Value, Value]], moved: str | None
) -> tuple[Motion, str | None]:
    if changes and STEP.search(changes[0][0].name):
        return "advancing", moved
    # What changes in a frame outside the polling loop shows that the loop was left.
    innermost = max(
        (
            task.wait.depth(at)
            for at, frame in enumerate(task.wait.stack)
            if (source := task.proc.host.source(frame)) and source.loop == loop
        ),
        default=0,
    )
    if not moved or _only_says_it_waits(task.proc):
        return "still", None
    if polls(loop) and all(before.depth >= innermost for before, _ in changes):
        return ("ticking", moved) if changes and loop and loop.until_stopped else ("still", None)
    if loop and loop.kind != "for" and not changes:
        return "still", None
    return ("ticking" if loop and loop.kind == "endless" and loop.exits else "advancing"), moved


def _busy_motion(task: Task, loop: Loop | None, moves: bool, whole_stack_moves: bool) -> tuple[Motion, str | None]:
    if task.mechanism == "spin" or (loop and "computing" not in task.roles and _spins(task, loop, whole_stack_moves)):
        return "spinning", None
    if moves or (whole_stack_moves and "computing" in task.roles):
        return "advancing", "its stack moved"
    return "busy", None


def _spins(task: Task, loop: Loop, whole_stack_moves: bool) -> bool:
    if loop.retries or loop.takes_lock_file:
        return True
    natives = [stack for wait in task.waits if (stack := task.proc.host.stack(wait.sample.native))]
    gil = [wait.sample.has_gil is not False or wait.mechanism == "gil" for wait in task.waits]
    in_the_kernel = (task.share("system_s") or 0) >= thresholds.YIELD_SYSTEM_SHARE * (task.share("cpu_s") or 0)
    # The content of an array is not read, so a loop that computes on arrays may well advance.
    if any(NUMERICAL.search(frame.library or "") for stack in natives for frame in stack):
        return False
    if loop.kind == "for" or not (sum(gil) >= len(gil) / 2 or in_the_kernel):
        return False
    # One long call from inside a loop looks the same in every sample; a spin shows more than one moment of a round.
    in_the_interpreter = any(re.match(r"_?PyEval_EvalFrame", stack[0].function) for stack in natives)
    return loop.kind == "until" or loop.bare or whole_stack_moves or in_the_interpreter or len(set(gil)) > 1


def _motion(task: Task, window_s: float) -> tuple[Motion, str | None]:
    samples = task.record.samples
    if task.proc.live and len({(sample.runs, sample.cpu_s) for sample in samples}) == 1 and samples[-1].state != "R":
        return "still", None
    loop, changes = circled_loop(task), _changes(task)
    stacks = {wait.stack for wait in task.waits if wait.stack}
    moves = len(set(_own_places(task))) > 1
    read, received = _grew([sample.io_bytes for sample in samples]), _socket_bytes(task)
    moved = None
    if changes:
        before, after = changes[0]
        moved = (
            f"{before.name} changed"
            if before.number is None
            else f"{before.name} went from {before.number:g} to {after.number or 0:g}"
        )
    elif received:
        moved = f"{size(received)} crossed its socket"
    elif read and not (loop and loop.retries) and task.mechanism not in COMMUNICATION | {"dataloader", "idle", "gil"}:
        moved = f"it read or wrote {size(read)}"
    if pauses(task) and not received and read < thresholds.TRANSFER_BYTES_PER_S * window_s:
        return _paused_motion(task, loop, changes, moved or ("its stack moved" if moves else None))
    if moved:
        return "advancing", moved
    if task.mechanism in ("running", "spin") and (task.cpu_share or 0) >= thresholds.BUSY_SHARE:
        return _busy_motion(task, loop, moves, len(stacks) > 1)
    if (moves and not polls(loop)) or (not task.proc.live and len({wait.mechanism for wait in task.waits}) > 1):
        return "advancing", "its stack moved"
    if _is_fed(task):
        return "advancing", "it is woken again and again"
    if task.mechanism in COMMUNICATION:
        sent = _grew([sample.socket_bytes for sample in task.proc.record.samples])
        if sent > thresholds.TRANSFER_BYTES_PER_S * window_s:
            return "advancing", f"{size(sent)} arrived from its peers"
    return ("busy" if task.mechanism == "running" else "still"), None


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
            mechanism="gpu", doing="the GPU", inferred=f"{task.label} spins on one line {sign}"
        )
        task.motion = "still"


def is_heartbeat(task: Task) -> bool:
    names = (task.record.name or "", *(frame.function for frame in own_frames(task.wait)))
    return "background" in task.roles or (task is not task.proc.main and any(map(HEARTBEAT.search, names)))


def _is_work(task: Task, window_s: float) -> bool:
    if not task.wait.stack:
        # A program such as tee moves whenever a heartbeat is printed.
        moved = _grew([sample.io_bytes for sample in task.record.samples]) + _socket_bytes(task)
        return not task.proc.record.python and (
            moved > thresholds.TRANSFER_BYTES_PER_S * window_s or (task.cpu_share or 0) > 0.1
        )
    if is_heartbeat(task):
        return False
    loop, changes = circled_loop(task), _changes(task)
    finite = loop is None or loop.kind in ("for", "while")
    return not pauses(task) or bool(changes and (finite or STEP.search(changes[0][0].name)))


def judge_progress(scene: Scene) -> None:
    for proc in scene.procs:
        window_s = watched_s(proc) or 1.0
        for task in proc.tasks:
            if len(task.waits) < 2 or task.mechanism in ("stopped", "dead"):
                continue
            task.motion, task.moved = _motion(task, window_s)
            _infer_gpu_wait(task)
            task.working = task.motion == "advancing" and _is_work(task, window_s)
        children = {sample.children for sample in proc.record.samples if sample.children is not None}
        if len(children) > 1 and proc.main.motion == "still" and proc.main.mechanism in ("child", "pipe_read"):
            proc.main.motion, proc.main.moved, proc.main.working = "advancing", "its children come and go", True
