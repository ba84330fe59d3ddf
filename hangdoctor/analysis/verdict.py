"""From the end of the chain to the verdict's keys."""

from msgspec.structs import replace

from hangdoctor.analysis import chain, explanation
from hangdoctor.analysis.graph import Kind
from hangdoctor.analysis.job import Group, ProcessNode, ThreadNode
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.mechanisms import MECHANISMS
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Cause, Confidence, Culprit, State, Verdict, WaitsIn


def _state(analysis: Analysis) -> State:
    job, kind, finding = analysis.job, analysis.end.kind, analysis.deciding
    if kind == Kind.MOVING:
        return "slow" if analysis.slow else "progressing"
    if job.capture.silence:
        return "hung"
    if finding and finding.cause == "gpu_context":
        return "unknown"
    if kind == Kind.IDLE and not finding:
        return "idle"
    if job.live:
        return (
            "hung"
            if job.samples > 1 and (kind != Kind.DOUBT or (finding and finding.stalled and finding.observed))
            else "unknown"
        )
    return "hung" if any(each.stalled for each in analysis.findings) else "unknown"


def _waits_in(analysis: Analysis) -> WaitsIn:
    found: WaitsIn = "none"
    if analysis.path:
        first = analysis.threads[0]
        delegates = first.mechanism in ("backward", "gpu", "futex", "unseen") and len(analysis.path) > 1
        following = analysis.path[1][0] if len(analysis.path) > 1 else None
        if any(isinstance(node, Group) for node, _ in analysis.path):
            return "collective"
        if "loader_worker" in first.proc.roles and not analysis.job.live:
            return "dataloader"
        if delegates and isinstance(following, ThreadNode) and following.proc is first.proc:
            first = following if following.mechanism in ("collective", "rendezvous", "gpu", "driver") else first
        found = MECHANISMS[first.mechanism].waits_in
        if first.mechanism in ("pipe_read", "pipe_write", "event_loop", "sleep") and _is_with_a_child(first, following):
            return "subprocess"
        if first.mechanism == "idle" and analysis.end.kind != Kind.IDLE:
            found = MECHANISMS[following.mechanism].waits_in if isinstance(following, ThreadNode) else "subprocess"
    telling = (each.waits_in for each in (analysis.deciding, *analysis.findings) if each and each.waits_in != "none")
    if found == "none" and not analysis.job.live and analysis.end.cause in ("unknown", None):
        return (
            analysis.deciding.waits_in
            if analysis.deciding and analysis.deciding.cause != "unknown"
            else next(telling, found)
        )
    return found


def _is_with_a_child(thread: ThreadNode, following: ThreadNode | Group | None) -> bool:
    if isinstance(following, ThreadNode):
        return following.proc.parent is thread.proc
    ends = (proc for file in thread.wait.files for proc, _ in thread.proc.host.open_files.get(file.path, ()))
    return (
        thread.mechanism == "pipe_write"
        and any(proc.parent is thread.proc for proc in ends)
        and thread.wait.files[0].fd not in (1, 2)
    )


def _at(who: ThreadNode | ProcessNode) -> Culprit:
    thread = who if isinstance(who, ThreadNode) else who.main
    proc, place = thread.proc, thread.wait.place
    found = Culprit(proc.host.snapshot.host, proc.rank, proc.record.pid, thread.record.tid)
    return replace(found, file=place.file, line=place.line, function=place.function) if place else found


def _culprit(analysis: Analysis) -> Culprit:
    if analysis.deciding and (blame := analysis.deciding.blame):
        ranks = (proc for group in analysis.job.groups for proc in group.members)
        seen = next((proc for proc in ranks if blame.rank is not None and proc.rank == blame.rank), None)
        if seen is None and blame.pid and blame.rank is None:
            seen = next(
                (
                    proc
                    for proc in analysis.job.members
                    if proc.record.pid == blame.pid and proc.host.snapshot.host == blame.host
                ),
                None,
            )
        return _at(seen) if seen and not blame.file else blame
    if isinstance(analysis.end.blame, Culprit):
        return analysis.end.blame
    if analysis.end.blame:
        return _at(analysis.end.blame)
    return _at(analysis.threads[-1]) if analysis.path else Culprit()


def _with_own_line(analysis: Analysis, culprit: Culprit) -> Culprit:
    """A tool or a dead child has no line of the user's, so it gets the one on which its own rank waits for it."""
    if (culprit.file and owner(culprit.file) == "user") or not culprit.pid or not analysis.job.live:
        return culprit
    places = (thread.wait.place for thread in reversed(analysis.threads) if thread.proc.rank == culprit.rank)
    place = next((each for each in places if each and owner(each.file or "") == "user"), None)
    return replace(culprit, file=place.file, line=place.line, function=place.function) if place else culprit


def _still_for_s(thread: ThreadNode) -> float | None:
    silences = [
        file.socket.silent_s
        for file in thread.wait.files
        if file.socket and file.socket.silent_s and thread.mechanism == "socket"
    ]
    call = thread.wait.sample.call
    wakes = call is not None and bool(call.timed) and (call.expires_s or 0) < thresholds.LONG_STALL_S
    return min(silences) if silences else None if wakes or thread.motion != "still" else thread.wait.sample.asleep_s


def _stalled_s(analysis: Analysis) -> float | None:
    """The chain's two ends must both have been still. A timed wait wakes, and so says nothing."""
    job = analysis.job
    known = [job.window_s, job.capture.silence.seconds if job.capture.silence else None]
    if job.live and analysis.path and all(edge is None or edge.strength == "firm" for _, edge in analysis.path):
        ends = [_still_for_s(thread) for thread in (analysis.threads[0], analysis.threads[-1])]
        known.append(min((each for each in ends if each and each >= (job.window_s or 0)), default=None))
    elif not job.live:
        known += [each.seconds for each in analysis.findings]
    return round(max(filter(None, known), default=0), 1) or None


def _confidence(
    analysis: Analysis, state: State, cause: Cause | None, proven: bool, stalled_s: float | None
) -> Confidence:
    edges = [edge for _, edge in analysis.path if edge]
    if state in ("progressing", "slow", "idle"):
        return "medium" if analysis.job.live and analysis.job.samples > 1 else "low"
    if state == "unknown" or cause == "unknown" or (analysis.end.guess and not analysis.deciding):
        return "low"
    ends_observed = (
        analysis.deciding.observed
        if analysis.deciding
        else not analysis.end.inferred and analysis.end.kind != Kind.WAITING
    )
    observed = (
        analysis.job.live and ends_observed and all(edge.strength == "firm" and not edge.inferred for edge in edges)
    )
    return "high" if observed and (proven or (stalled_s or 0) > thresholds.LONG_STALL_S) else "medium"


def is_proven(analysis: Analysis) -> bool:
    """The root is certain, and so is every link up to it."""
    edges = [edge for _, edge in analysis.path if edge]
    untimed = all(
        thread.wait.timed is not True or thread.mechanism in ("gil", "dataloader") or _is_long(thread)
        for thread in analysis.threads
    )
    certain = analysis.end.kind == Kind.PROVEN and analysis.job.samples > 1 and not analysis.deciding
    return certain and untimed and all(edge.strength == "firm" and not edge.inferred for edge in edges)


def _is_long(thread: ThreadNode) -> bool:
    """A collective's timeout only ends the job."""
    return thread.mechanism in ("collective", "backward")


def conclude(analysis: Analysis) -> Verdict:
    state, proven = _state(analysis), is_proven(analysis)
    healthy = state in ("progressing", "idle")
    cause = analysis.deciding.cause if analysis.deciding else analysis.end.cause
    if not healthy and cause is None:
        cause = "unknown"
    stalled_s = _stalled_s(analysis) if state == "hung" else None
    verdict = Verdict(
        state=state,
        proven=proven,
        stalled_s=stalled_s,
        waits_in="none" if healthy else _waits_in(analysis),
        cause=cause,
        confidence=_confidence(analysis, state, cause, proven, stalled_s),
        culprit=_with_own_line(analysis, _culprit(analysis)) if cause else Culprit(),
        summary=analysis.deciding.text if analysis.deciding else analysis.end.summary,
        chain=() if healthy else chain.links(analysis),
        ranks=chain.rank_groups(analysis.job),
        gaps=analysis.job.gaps,
    )
    return replace(
        verdict,
        evidence=tuple(explanation.evidence(analysis, verdict)),
        advice=tuple(explanation.advice(analysis, verdict)),
    )
