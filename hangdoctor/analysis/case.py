"""Runs the steps of the analysis in order, up to the end of the chain of waits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from hangdoctor.analysis import findings, gpu_load, progress, recognition, topology
from hangdoctor.analysis.findings import Finding
from hangdoctor.analysis.graph import Edge, End, Graph, Kind, Node
from hangdoctor.analysis.resolve import cycle_end, resolve
from hangdoctor.analysis.scene import Proc, Scene, Task
from hangdoctor.knowledge import thresholds
from hangdoctor.model import Capture

_SLOW_CAUSES = ("socket_wait", "storage_stall", "sleeping")
# Waits for the outside world, which a program may well make while its other threads do the work.
_HARMLESS_BESIDE_WORK = (
    "socket_wait",
    "prompt",
    "sleeping",
    "queue_starved",
    "storage_stall",
    "exit_blocked",
    "unknown",
)
# These rest on nobody being left who could help.
_NEED_A_WHOLE_READ = ("unknown", "lock_abandoned", "queue_starved", "sleeping", "busy_loop", "exit_blocked")


@dataclass
class Case:
    scene: Scene
    end: End
    path: list[tuple[Node, Edge | None]]
    findings: list[Finding]
    deciding: Finding | None = None
    slow: bool = False

    @property
    def tasks(self) -> list[Task]:
        return [node for node, _ in self.path if isinstance(node, Task)]


def survey(capture: Capture) -> Scene:
    scene = Scene(capture)
    for host in scene.hosts:
        gpu_load.assign_gpus(host)
    recognition.recognise(scene)
    topology.arrange(scene)
    progress.judge_progress(scene)
    topology.choose_entries(scene)
    return scene


def _follow(scene: Scene, moving: Callable[[Task], bool]) -> tuple[End, list[tuple[Node, Edge | None]]]:
    if not scene.entries:
        return End(Kind.DOUBT, "unknown", "no process of the job was seen", guess=True), []
    graph = Graph(scene.entries, functools.partial(resolve, scene, moving), cycle_end)

    def telling(task: Task) -> tuple[object, ...]:
        end = graph.outcomes[task].end
        # In a paste a rank that could not be read says less than one whose wait is known.
        kind = Kind.WAITING if end.kind == Kind.DOUBT and not scene.live else end.kind
        # Nor does one process that is seen to be idle show that the job is.
        return (
            kind == Kind.IDLE and not scene.live,
            kind,
            end.cause == "unknown",
            not task.has("communicates"),
            task is end.blame,
        )

    entry = min(scene.entries, key=telling)
    return graph.outcomes[entry].end, list(graph.path(entry))


def _computes(task: Task) -> bool:
    waiting = sum(wait.mechanism not in ("running", "gil", "spin", "unseen") for wait in task.waits)
    burns = (task.cpu_share or 0) >= thresholds.BUSY_SHARE and not task.has("communicates")
    return burns or waiting < thresholds.MOSTLY * len(task.waits)


def _bottleneck(case: Case) -> Case:
    """The same graph, over what each thread mostly waits in."""
    end, path = _follow(case.scene, _computes)
    root = path[-1][0]
    if end.cause not in _SLOW_CAUSES or not isinstance(root, Task):
        return case
    what = {"socket_wait": "on the network", "storage_stall": "on storage"}.get(end.cause or "", "in sleep")
    times = sum(wait.mechanism == root.mechanism for wait in root.waits)
    seen = f"{root.label} was in that wait in {times} of {len(root.waits)} samples"
    slow = End(
        Kind.MOVING,
        end.cause,
        f"it advances, but {root.label} mostly waits {what}",
        end.thing,
        seen=f"{case.end.summary}; {seen}",
    )
    return replace(case, end=slow, path=path, slow=True)


def _may_be_the_work(task: Task, parks: bool) -> bool:
    if not parks:
        return task.lively and not progress.is_chatter(task)
    if task.lively or task.motion != "still" or not (progress.pauses(task) and task.wait.timed):
        return task.lively
    # It sleeps out the whole window, and then goes on.
    loop = progress.circled_loop(task)
    is_timer = bool(task.wait.stack) and all((frame.file or "").endswith("threading.py") for frame in task.wait.stack)
    return (progress.runs_user_code(task) or is_timer) and (not loop.parties if loop else progress.wakes_soon(task))


def _threads_come_and_go(proc: Proc) -> bool:
    """As when each timer starts the next."""
    brief = [each for each in proc.tasks if len(each.waits) < len(proc.record.samples) and each.wait.stack]
    return proc.live and len(brief) > 1


def _doubted(case: Case) -> End:
    """A stall that is not certain is no hang while something else in the job may be at work."""
    end, root = case.end, case.tasks[-1]
    if end.kind not in (Kind.STUCK, Kind.WAITING):
        return end
    if root.proc.read_in_part and root.proc.live and end.cause in _NEED_A_WHOLE_READ:
        return replace(end, kind=Kind.DOUBT, summary=f"{root.waiting}, but not all of its process could be read")
    if end.cause not in _HARMLESS_BESIDE_WORK:
        return end
    parks = root in case.scene.entries and (end.cause == "sleeping" or root.has("event"))
    procs = [proc for proc in case.scene.job if not proc.roles & {"helper", "launcher"}]
    # Another rank that cannot be read takes nothing from a stall that is known.
    for task in (task for proc in procs for task in proc.tasks if task.working or proc.rank == root.proc.rank):
        if task not in case.tasks and _may_be_the_work(task, parks):
            does = "advances" if task.motion == "advancing" else "may be at work"
            return replace(end, kind=Kind.DOUBT, summary=f"{end.summary}, but {task.label} {does}")
    if _threads_come_and_go(root.proc):
        return replace(end, kind=Kind.DOUBT, summary=f"{end.summary}, but threads come and go beside it")
    return end


def _deciding(case: Case) -> Finding | None:
    end = case.end
    if end.kind == Kind.MOVING or (end.kind == Kind.IDLE and case.scene.live):
        return None
    cause = "unknown" if end.guess and end.kind >= Kind.IDLE and not case.scene.live else end.cause or "unknown"
    able = [each for each in case.findings if cause in each.replaces]
    if end.kind == Kind.IDLE:
        able = [each for each in able if each.stalled]
    # A chain that ends in a thread already says more than a finding that names no cause.
    named = [each for each in able if each.cause != "unknown" or (each.blame and not _names_a_rank(case))]
    silent = (
        not case.path
        or end.kind == Kind.IDLE
        or (len(case.path) == 1 and case.tasks[0].mechanism in ("running", "unseen"))
    )
    return next(iter(named or (able if silent and not case.scene.live else ())), None)


def _names_a_rank(case: Case) -> bool:
    return bool(case.path) and isinstance(root := case.path[-1][0], Task) and root.proc.rank is not None


def investigate(capture: Capture) -> Case:
    scene = survey(capture)
    # Where its owner has declared what progress is, nothing else counts.
    end, path = _follow(scene, lambda task: task.motion == "advancing" and capture.silence is None)
    case = Case(scene, end, path, findings.collect(scene))
    if end.kind == Kind.MOVING:
        return _bottleneck(case) if scene.live else case
    if path and capture.silence is None:
        case.end = _doubted(case)
    case.deciding = _deciding(case)
    return case
