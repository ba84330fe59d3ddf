"""Runs the steps of the analysis in order, up to the end of the chain of waits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from hangdoctor.analysis import findings, gpu_load, progress, topology, waits
from hangdoctor.analysis.findings import Finding
from hangdoctor.analysis.graph import Edge, End, Graph, Kind, Node
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.resolve import cycle_end, resolve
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
class Analysis:
    job: Job
    end: End
    path: list[tuple[Node, Edge | None]]
    findings: list[Finding]
    deciding: Finding | None = None
    slow: bool = False

    @property
    def threads(self) -> list[ThreadNode]:
        return [node for node, _ in self.path if isinstance(node, ThreadNode)]


def survey(capture: Capture) -> Job:
    job = Job(capture)
    for host in job.hosts:
        gpu_load.assign_gpus(host)
    waits.recognise(job)
    topology.arrange(job)
    progress.judge_progress(job)
    topology.choose_entries(job)
    return job


def _follow(job: Job, moving: Callable[[ThreadNode], bool]) -> tuple[End, list[tuple[Node, Edge | None]]]:
    if not job.entries:
        return End(Kind.DOUBT, "unknown", "no process of the job was seen", guess=True), []
    graph = Graph(job.entries, functools.partial(resolve, job, moving), cycle_end)

    def telling(thread: ThreadNode) -> tuple[object, ...]:
        end = graph.outcomes[thread].end
        # In a paste a rank that could not be read says less than one whose wait is known.
        kind = Kind.WAITING if end.kind == Kind.DOUBT and not job.live else end.kind
        # Nor does one process that is seen to be idle show that the job is.
        return (
            kind == Kind.IDLE and not job.live,
            kind,
            end.cause == "unknown",
            not thread.has("communicates"),
            thread is end.blame,
        )

    entry = min(job.entries, key=telling)
    return graph.outcomes[entry].end, list(graph.path(entry))


def _computes(thread: ThreadNode) -> bool:
    waiting = sum(wait.mechanism not in ("running", "gil", "spin", "unseen") for wait in thread.waits)
    burns = (thread.cpu_share or 0) >= thresholds.BUSY_SHARE and not thread.has("communicates")
    return burns or waiting < thresholds.MOSTLY * len(thread.waits)


def _bottleneck(analysis: Analysis) -> Analysis:
    """The same graph, over what each thread mostly waits in."""
    end, path = _follow(analysis.job, _computes)
    root = path[-1][0]
    if end.cause not in _SLOW_CAUSES or not isinstance(root, ThreadNode):
        return analysis
    what = {"socket_wait": "on the network", "storage_stall": "on storage"}.get(end.cause or "", "in sleep")
    times = sum(wait.mechanism == root.mechanism for wait in root.waits)
    seen = f"{root.label} was in that wait in {times} of {len(root.waits)} samples"
    slow = End(
        Kind.MOVING,
        end.cause,
        f"it advances, but {root.label} mostly waits {what}",
        end.thing,
        seen=f"{analysis.end.summary}; {seen}",
    )
    return replace(analysis, end=slow, path=path, slow=True)


def _may_be_the_work(thread: ThreadNode, parks: bool) -> bool:
    if not parks:
        return thread.lively and not progress.is_chatter(thread)
    if thread.lively or thread.motion != "still" or not (progress.pauses(thread) and thread.wait.timed):
        return thread.lively
    # It sleeps out the whole window, and then goes on.
    loop = progress.circled_loop(thread)
    is_timer = bool(thread.wait.stack) and all(
        (frame.file or "").endswith("threading.py") for frame in thread.wait.stack
    )
    return (progress.runs_user_code(thread) or is_timer) and (not loop.parties if loop else progress.wakes_soon(thread))


def _threads_come_and_go(proc: ProcessNode) -> bool:
    """As when each timer starts the next."""
    brief = [each for each in proc.threads if len(each.waits) < len(proc.record.samples) and each.wait.stack]
    return proc.live and len(brief) > 1


def _doubted(analysis: Analysis) -> End:
    """A stall that is not certain is no hang while something else in the job may be at work."""
    end, root = analysis.end, analysis.threads[-1]
    if end.kind not in (Kind.STUCK, Kind.WAITING):
        return end
    if root.proc.read_in_part and root.proc.live and end.cause in _NEED_A_WHOLE_READ:
        return replace(end, kind=Kind.DOUBT, summary=f"{root.waiting}, but not all of its process could be read")
    if end.cause not in _HARMLESS_BESIDE_WORK:
        return end
    parks = root in analysis.job.entries and (end.cause == "sleeping" or root.has("event"))
    procs = [proc for proc in analysis.job.members if not proc.roles & {"helper", "launcher"}]
    # Another rank that cannot be read takes nothing from a stall that is known.
    for thread in (
        thread for proc in procs for thread in proc.threads if thread.working or proc.rank == root.proc.rank
    ):
        if thread not in analysis.threads and _may_be_the_work(thread, parks):
            does = "advances" if thread.motion == "advancing" else "may be at work"
            return replace(end, kind=Kind.DOUBT, summary=f"{end.summary}, but {thread.label} {does}")
    if _threads_come_and_go(root.proc):
        return replace(end, kind=Kind.DOUBT, summary=f"{end.summary}, but threads come and go beside it")
    return end


def _deciding(analysis: Analysis) -> Finding | None:
    end = analysis.end
    if end.kind == Kind.MOVING or (end.kind == Kind.IDLE and analysis.job.live):
        return None
    cause = "unknown" if end.guess and end.kind >= Kind.IDLE and not analysis.job.live else end.cause or "unknown"
    able = [each for each in analysis.findings if cause in each.replaces]
    if end.kind == Kind.IDLE:
        able = [each for each in able if each.stalled]
    # A chain that ends in a thread already says more than a finding that names no cause.
    named = [each for each in able if each.cause != "unknown" or (each.blame and not _names_a_rank(analysis))]
    silent = (
        not analysis.path
        or end.kind == Kind.IDLE
        or (len(analysis.path) == 1 and analysis.threads[0].mechanism in ("running", "unseen"))
    )
    return next(iter(named or (able if silent and not analysis.job.live else ())), None)


def _names_a_rank(analysis: Analysis) -> bool:
    return bool(analysis.path) and isinstance(root := analysis.path[-1][0], ThreadNode) and root.proc.rank is not None


def analyse(capture: Capture) -> Analysis:
    job = survey(capture)
    # Where its owner has declared what progress is, nothing else counts.
    end, path = _follow(job, lambda thread: thread.motion == "advancing" and capture.silence is None)
    analysis = Analysis(job, end, path, findings.collect(job))
    if end.kind == Kind.MOVING:
        return _bottleneck(analysis) if job.live else analysis
    if path and capture.silence is None:
        analysis.end = _doubted(analysis)
    analysis.deciding = _deciding(analysis)
    return analysis
