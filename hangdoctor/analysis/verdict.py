"""From the end of the chain to the verdict's keys."""

from msgspec.structs import replace

from hangdoctor.analysis import chain, explanation
from hangdoctor.analysis.case import Case
from hangdoctor.analysis.graph import Kind
from hangdoctor.analysis.scene import Proc, Task, World
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.mechanisms import MECHANISMS
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Cause, Confidence, Culprit, State, Verdict, WaitsIn


def _state(case: Case) -> State:
    scene, kind, finding = case.scene, case.end.kind, case.deciding
    if kind == Kind.MOVING:
        return "slow" if case.slow else "progressing"
    if scene.capture.silence:
        return "hung"
    if finding and finding.cause == "gpu_context":
        return "unknown"
    if kind == Kind.IDLE and not finding:
        return "idle"
    if scene.live:
        return (
            "hung"
            if scene.samples > 1 and (kind != Kind.DOUBT or (finding and finding.stalled and finding.observed))
            else "unknown"
        )
    return "hung" if any(each.stalled for each in case.findings) else "unknown"


def _waits_in(case: Case) -> WaitsIn:
    found: WaitsIn = "none"
    if case.path:
        first = case.tasks[0]
        delegates = first.mechanism in ("backward", "gpu", "futex", "unseen") and len(case.path) > 1
        following = case.path[1][0] if len(case.path) > 1 else None
        if any(isinstance(node, World) for node, _ in case.path):
            return "collective"
        if "loader_worker" in first.proc.roles and not case.scene.live:
            return "dataloader"
        if delegates and isinstance(following, Task) and following.proc is first.proc:
            first = following if following.mechanism in ("collective", "rendezvous", "gpu", "driver") else first
        found = MECHANISMS[first.mechanism].waits_in
        if first.mechanism in ("pipe_read", "pipe_write", "event_loop", "sleep") and _is_with_a_child(first, following):
            return "subprocess"
        if first.mechanism == "idle" and case.end.kind != Kind.IDLE:
            found = MECHANISMS[following.mechanism].waits_in if isinstance(following, Task) else "subprocess"
    telling = (each.waits_in for each in (case.deciding, *case.findings) if each and each.waits_in != "none")
    if found == "none" and not case.scene.live and case.end.cause in ("unknown", None):
        return case.deciding.waits_in if case.deciding and case.deciding.cause != "unknown" else next(telling, found)
    return found


def _is_with_a_child(task: Task, following: Task | World | None) -> bool:
    if isinstance(following, Task):
        return following.proc.parent is task.proc
    ends = (proc for file in task.wait.files for proc, _ in task.proc.host.open_files.get(file.path, ()))
    return (
        task.mechanism == "pipe_write"
        and any(proc.parent is task.proc for proc in ends)
        and task.wait.files[0].fd not in (1, 2)
    )


def _at(who: Task | Proc) -> Culprit:
    task = who if isinstance(who, Task) else who.main
    proc, place = task.proc, task.wait.place
    found = Culprit(proc.host.snapshot.host, proc.rank, proc.record.pid, task.record.tid)
    return replace(found, file=place.file, line=place.line, function=place.function) if place else found


def _culprit(case: Case) -> Culprit:
    if case.deciding and (blame := case.deciding.blame):
        ranks = (proc for world in case.scene.worlds for proc in world.members)
        seen = next((proc for proc in ranks if blame.rank is not None and proc.rank == blame.rank), None)
        if seen is None and blame.pid and blame.rank is None:
            seen = next(
                (
                    proc
                    for proc in case.scene.job
                    if proc.record.pid == blame.pid and proc.host.snapshot.host == blame.host
                ),
                None,
            )
        return _at(seen) if seen and not blame.file else blame
    if isinstance(case.end.blame, Culprit):
        return case.end.blame
    if case.end.blame:
        return _at(case.end.blame)
    return _at(case.tasks[-1]) if case.path else Culprit()


def _with_own_line(case: Case, culprit: Culprit) -> Culprit:
    """A tool or a dead child has no line of the user's, so it gets the one on which its own rank waits for it."""
    if (culprit.file and owner(culprit.file) == "user") or not culprit.pid or not case.scene.live:
        return culprit
    places = (task.wait.place for task in reversed(case.tasks) if task.proc.rank == culprit.rank)
    place = next((each for each in places if each and owner(each.file or "") == "user"), None)
    return replace(culprit, file=place.file, line=place.line, function=place.function) if place else culprit


def _still_for_s(task: Task) -> float | None:
    silences = [
        file.socket.silent_s
        for file in task.wait.files
        if file.socket and file.socket.silent_s and task.mechanism == "socket"
    ]
    call = task.wait.sample.call
    wakes = call is not None and bool(call.timed) and (call.expires_s or 0) < thresholds.LONG_STALL_S
    return min(silences) if silences else None if wakes or task.motion != "still" else task.wait.sample.asleep_s


def _stalled_s(case: Case) -> float | None:
    """The chain's two ends must both have been still. A timed wait wakes, and so says nothing."""
    scene = case.scene
    known = [scene.window_s, scene.capture.silence.seconds if scene.capture.silence else None]
    if scene.live and case.path and all(edge is None or edge.strength == "firm" for _, edge in case.path):
        ends = [_still_for_s(task) for task in (case.tasks[0], case.tasks[-1])]
        known.append(min((each for each in ends if each and each >= (scene.window_s or 0)), default=None))
    elif not scene.live:
        known += [each.seconds for each in case.findings]
    return round(max(filter(None, known), default=0), 1) or None


def _confidence(case: Case, state: State, cause: Cause | None, proven: bool, stalled_s: float | None) -> Confidence:
    edges = [edge for _, edge in case.path if edge]
    if state in ("progressing", "slow", "idle"):
        return "medium" if case.scene.live and case.scene.samples > 1 else "low"
    if state == "unknown" or cause == "unknown" or (case.end.guess and not case.deciding):
        return "low"
    ends_observed = case.deciding.observed if case.deciding else not case.end.inferred and case.end.kind != Kind.WAITING
    observed = (
        case.scene.live and ends_observed and all(edge.strength == "firm" and not edge.inferred for edge in edges)
    )
    return "high" if observed and (proven or (stalled_s or 0) > thresholds.LONG_STALL_S) else "medium"


def is_proven(case: Case) -> bool:
    """The root is certain, and so is every link up to it."""
    edges = [edge for _, edge in case.path if edge]
    untimed = all(
        task.wait.timed is not True or task.mechanism in ("gil", "dataloader") or _is_long(task) for task in case.tasks
    )
    certain = case.end.kind == Kind.PROVEN and case.scene.samples > 1 and not case.deciding
    return certain and untimed and all(edge.strength == "firm" and not edge.inferred for edge in edges)


def _is_long(task: Task) -> bool:
    """A collective's timeout only ends the job."""
    return task.mechanism in ("collective", "backward")


def conclude(case: Case) -> Verdict:
    state, proven = _state(case), is_proven(case)
    healthy = state in ("progressing", "idle")
    cause = case.deciding.cause if case.deciding else case.end.cause
    if not healthy and cause is None:
        cause = "unknown"
    stalled_s = _stalled_s(case) if state == "hung" else None
    verdict = Verdict(
        state=state,
        proven=proven,
        stalled_s=stalled_s,
        waits_in="none" if healthy else _waits_in(case),
        cause=cause,
        confidence=_confidence(case, state, cause, proven, stalled_s),
        culprit=_with_own_line(case, _culprit(case)) if cause else Culprit(),
        summary=case.deciding.text if case.deciding else case.end.summary,
        chain=() if healthy else chain.links(case),
        ranks=chain.rank_groups(case.scene),
        gaps=case.scene.gaps,
    )
    return replace(
        verdict, evidence=tuple(explanation.evidence(case, verdict)), advice=tuple(explanation.advice(case, verdict))
    )
