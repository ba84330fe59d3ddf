"""From the end of the chain and the findings to the verdict's keys."""

from typing import NamedTuple

from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.culprit import find_culprit
from hangdoctor.analysis.findings import Finding
from hangdoctor.analysis.job import Group, Job, Node, ThreadNode
from hangdoctor.analysis.needs import Kind
from hangdoctor.analysis.records.nodes import RecordedGroup
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.mechanisms import MECHANISMS
from hangdoctor.model import Cause, Confidence, Culprit, State, WaitsIn


class Conclusion(NamedTuple):
    state: State
    proven: bool
    stalled_s: float | None
    waits_in: WaitsIn
    cause: Cause | None
    confidence: Confidence
    culprit: Culprit


def _ends_in_a_rank(chain: Chain) -> bool:
    return isinstance(root := chain.root, ThreadNode) and root.proc.rank is not None


def _is_for_a_logged_collective(job: Job, chain: Chain, finding: Finding) -> bool:
    """A lone stack that waits for the GPU, beside a log in which a collective stalls."""
    is_lone = not job.watched and len(chain.path) == len(chain.threads) == 1 and chain.threads[0].mechanism == "gpu"
    return is_lone and finding.stalled and finding.waits_in == "collective"


def deciding_finding(job: Job, chain: Chain, findings: list[Finding]) -> Finding | None:
    end = chain.end
    if end.kind == Kind.MOVING or (end.kind == Kind.IDLE and job.watched):
        return None
    is_weak = end.guess and end.kind != Kind.STUCK and not job.watched
    cause = "unknown" if is_weak else end.cause or "unknown"
    able = [each for each in findings if cause in each.replaces and (each.stalled or end.kind != Kind.IDLE)]
    if chain.ends_in_records and isinstance(end.blame, Culprit) and end.blame.rank is not None:
        # What the other ranks log is then only the consequence.
        able = [each for each in able if not each.rule]
    # A chain that ends in a thread already says more than a finding that names no cause.
    named = [x for x in able if x.cause != "unknown" or x.settles or (x.blame and not _ends_in_a_rank(chain))]
    named += [each for each in able if _is_for_a_logged_collective(job, chain, each)]
    names_no_wait = len(chain.path) == len(chain.threads) == 1 and chain.threads[0].mechanism in ("running", "unseen")
    says_nothing = not chain.path or end.kind == Kind.IDLE or names_no_wait
    return next(iter(named or (able if says_nothing and not job.watched else ())), None)


def _state(job: Job, chain: Chain, findings: list[Finding], deciding: Finding | None) -> State:
    kind = chain.end.kind
    if kind == Kind.MOVING:
        return "slow" if chain.end.cause else "progressing"
    if job.capture.silence:
        return "hung"
    if deciding and deciding.cause == "gpu_context":
        return "unknown"
    if kind == Kind.IDLE and not deciding:
        return "idle"
    if not job.watched:
        calls_differ = (
            isinstance(chain.root, RecordedGroup) and chain.end.cause == "rank_mismatch" and not chain.path[-1][1]
        )
        calls_differ = calls_differ and not any(each.outlived for each in findings)
        return "hung" if calls_differ or any(each.stalled for each in findings) else "unknown"
    is_stalled = kind != Kind.DOUBT or (deciding and deciding.stalled and deciding.observed)
    return "hung" if job.samples > 1 and is_stalled else "unknown"


def _is_with_a_child(thread: ThreadNode, following: Node | None) -> bool:
    if isinstance(following, ThreadNode):
        return following.proc.parent is thread.proc
    ends = (proc for file in thread.wait.files for proc, _ in thread.proc.host.open_files.get(file.path, ()))
    return (
        thread.mechanism == "pipe_write"
        and any(proc.parent is thread.proc for proc in ends)
        and thread.wait.files[0].fd not in (1, 2)
    )


def _chain_waits_in(job: Job, chain: Chain) -> WaitsIn:
    if chain.recorded_groups or any(isinstance(node, Group) for node, _ in chain.path):
        return "collective"
    first, following = chain.threads[0], chain.path[1][0] if len(chain.path) > 1 else None
    if "loader_worker" in first.proc.roles and not job.watched:
        return "dataloader"
    delegates = first.mechanism in ("backward", "gpu", "futex", "unseen")
    if delegates and isinstance(following, ThreadNode) and following.proc is first.proc:
        first = following if following.mechanism in ("collective", "rendezvous", "gpu", "driver") else first
    if first.mechanism in ("pipe_read", "pipe_write", "event_loop", "sleep") and _is_with_a_child(first, following):
        return "subprocess"
    if first.mechanism == "idle" and chain.end.kind != Kind.IDLE:
        return MECHANISMS[following.mechanism].waits_in if isinstance(following, ThreadNode) else "subprocess"
    return MECHANISMS[first.mechanism].waits_in


def _waits_in(job: Job, chain: Chain, findings: list[Finding], deciding: Finding | None) -> WaitsIn:
    if deciding and deciding.settles:
        return deciding.waits_in
    found = _chain_waits_in(job, chain) if chain.path else "none"
    if deciding and _is_for_a_logged_collective(job, chain, deciding):
        return "collective"
    if found != "none" or job.watched or chain.end.cause not in ("unknown", None):
        return found
    if deciding and deciding.cause != "unknown":
        return deciding.waits_in
    return next((each.waits_in for each in (deciding, *findings) if each and each.waits_in != "none"), found)


def _still_for_s(thread: ThreadNode) -> float | None:
    sockets = (file.socket for file in thread.wait.files if file.socket and thread.mechanism == "socket")
    if silences := [each.silent_s for each in sockets if each.silent_s]:
        return min(silences)
    call = thread.wait.sample.call
    wakes = call is not None and bool(call.timed) and (call.expires_s or 0) < thresholds.LONG_STALL_S
    return None if wakes or thread.motion != "still" else thread.wait.sample.asleep_s


def _stalled_s(job: Job, chain: Chain, findings: list[Finding]) -> float | None:
    """The chain's two ends must both have been still. A timed wait wakes, and so says nothing."""
    known = [job.window_s, job.capture.silence.seconds if job.capture.silence else None]
    if (history := job.capture.history) and history.longest_pause_s is not None and history.step:
        known.append(history.stood_s)
    if not job.watched:
        known += [each.seconds for each in findings]
    elif chain.ends_in_records:
        # Until the last of them was made, the job was still moving.
        calls = (call for group in chain.recorded_groups for rank in group.calls for call in rank.calls[-1:])
        known.append(min((call.age_s or 0 for call in calls), default=None))
    elif chain.path and all(edge.strength == "firm" for edge in chain.edges):
        ends = [_still_for_s(thread) for thread in (chain.threads[0], chain.threads[-1])]
        known.append(min((each for each in ends if each and each >= (job.window_s or 0)), default=None))
    return round(max(filter(None, known), default=0), 1) or None


def _is_proven(job: Job, chain: Chain, deciding: Finding | None) -> bool:
    """The root is certain, and so is every link up to it."""
    # The first two wait again at a timeout, and a collective's only ends the job.
    endless = ("gil", "dataloader", "collective", "backward")
    untimed = all(not thread.may_time_out or thread.mechanism in endless for thread in chain.threads)
    certain = chain.end.kind == Kind.PROVEN and job.samples > 1 and not deciding
    return certain and untimed and all(edge.is_observed for edge in chain.edges)


def _confidence(job: Job, chain: Chain, deciding: Finding | None, found: Conclusion) -> Confidence:
    end = chain.end
    if found.state in ("progressing", "slow", "idle"):
        return "medium" if job.watched and job.samples > 1 else "low"
    if found.state == "unknown" or found.cause == "unknown" or (end.guess and not deciding):
        return "low"
    end_is_observed = deciding.observed if deciding else not end.inferred and end.kind != Kind.WAITING
    observed = job.watched and end_is_observed and all(edge.is_observed for edge in chain.edges)
    return "high" if observed and (found.proven or (found.stalled_s or 0) > thresholds.LONG_STALL_S) else "medium"


def conclude(job: Job, chain: Chain, findings: list[Finding], deciding: Finding | None) -> Conclusion:
    state = _state(job, chain, findings, deciding)
    healthy = state in ("progressing", "idle")
    cause = (deciding.cause if deciding else chain.end.cause) or (None if healthy else "unknown")
    found = Conclusion(
        state,
        _is_proven(job, chain, deciding),
        _stalled_s(job, chain, findings) if state == "hung" else None,
        "none" if healthy else _waits_in(job, chain, findings, deciding),
        cause,
        "low",
        find_culprit(job, chain, deciding.blame if deciding else None) if cause else Culprit(),
    )
    return found._replace(confidence=_confidence(job, chain, deciding, found))
