"""From the end of the chain and the findings to the verdict's keys."""

from typing import NamedTuple

from hangdoctor.analysis.certificate import Certificate, Judgement
from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.findings import Finding
from hangdoctor.analysis.job import Group, Job, Node, ThreadNode
from hangdoctor.analysis.needs import Ranking
from hangdoctor.analysis.verdict.culprit import find_culprit
from hangdoctor.analysis.verdict.fingerprint import fingerprint
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.mechanisms import MECHANISMS
from hangdoctor.model import Cause, CertificateKind, Confidence, Culprit, State, WaitsIn


class Conclusion(NamedTuple):
    state: State
    proven: bool
    certificate: CertificateKind | None
    stalled_s: float | None
    waits_in: WaitsIn
    cause: Cause | None
    confidence: Confidence
    culprit: Culprit
    fingerprint: str | None


def _ends_in_a_rank(chain: Chain) -> bool:
    return isinstance(root := chain.root, ThreadNode) and root.proc.rank is not None


def _is_for_a_logged_collective(job: Job, chain: Chain, finding: Finding) -> bool:
    """A lone stack that waits for the GPU, beside a log in which a collective stalls."""
    is_lone = not job.watched and len(chain.path) == len(chain.threads) == 1 and chain.threads[0].mechanism == "gpu"
    return is_lone and finding.is_a_stall and finding.waits_in == "collective"


def deciding_finding(job: Job, chain: Chain, findings: list[Finding]) -> Finding | None:
    end = chain.end
    if end.ranking == Ranking.MOVING or (end.ranking == Ranking.IDLE and job.watched):
        return None
    is_weak = end.guess and end.ranking != Ranking.STUCK and not job.watched
    cause = "unknown" if is_weak else end.cause or "unknown"
    able = [each for each in findings if cause in each.replaces and (each.is_a_stall or end.ranking != Ranking.IDLE)]
    if chain.ends_in_records and isinstance(end.blame, Culprit) and end.blame.rank is not None:
        # What the other ranks log is then only the consequence.
        able = [each for each in able if not each.rule]
    # A chain that ends in a thread already says more than a finding that names no cause.
    named = [x for x in able if x.cause != "unknown" or x.settles or (x.blame and not _ends_in_a_rank(chain))]
    named += [each for each in able if _is_for_a_logged_collective(job, chain, each)]
    names_no_wait = len(chain.path) == len(chain.threads) == 1 and chain.threads[0].mechanism in ("running", "unseen")
    says_nothing = not chain.path or end.ranking == Ranking.IDLE or names_no_wait
    return next(iter(named or (able if says_nothing and not job.watched else ())), None)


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
    if first.mechanism == "idle" and chain.end.ranking != Ranking.IDLE:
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


def _confidence(
    job: Job, chain: Chain, deciding: Finding | None, judgement: Judgement, cause: Cause | None
) -> Confidence:
    if judgement.state in ("progressing", "slow", "idle"):
        return "medium" if job.watched and job.samples > 1 else "low"
    certificate = judgement.certificate
    if certificate is None or cause == "unknown" or (chain.end.guess and not deciding):
        return "low"
    is_observed = chain.is_observed
    if deciding:
        is_observed = deciding.observed and all(edge.is_observed for edge in chain.edges)
    is_lasting = certificate.is_proven or (judgement.stalled_s or 0) >= thresholds.LONG_STALL_S
    return "high" if job.watched and is_observed and is_lasting else "medium"


def _kind(certificate: Certificate | None) -> CertificateKind | None:
    if certificate is None:
        return None
    return "closed" if certificate.is_closed else "open"


def conclude(
    job: Job, chain: Chain, findings: list[Finding], deciding: Finding | None, judgement: Judgement
) -> Conclusion:
    is_healthy = judgement.state in ("progressing", "idle")
    cause = (deciding.cause if deciding else chain.end.cause) or (None if is_healthy else "unknown")
    culprit = find_culprit(job, chain, deciding.blame if deciding else None) if cause else Culprit()
    is_a_stall = judgement.state in ("hung", "unknown")
    return Conclusion(
        judgement.state,
        bool(judgement.certificate and judgement.certificate.is_proven),
        _kind(judgement.certificate),
        round(judgement.stalled_s or 0, 1) or None,
        "none" if is_healthy else _waits_in(job, chain, findings, deciding),
        cause,
        _confidence(job, chain, deciding, judgement, cause),
        culprit,
        fingerprint(job, chain, cause, culprit) if cause and is_a_stall else None,
    )
