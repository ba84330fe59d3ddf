"""From the end of the chain and the findings to the verdict's keys."""

from typing import NamedTuple

from hangdoctor.analysis.certificate import Judgement
from hangdoctor.analysis.chain import Chain
from hangdoctor.analysis.findings import Finding
from hangdoctor.analysis.job import Group, Job, Node, ThreadNode
from hangdoctor.analysis.needs import Ranking
from hangdoctor.analysis.verdict.culprit import find_culprit
from hangdoctor.analysis.verdict.fingerprint import fingerprint
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.mechanisms import MECHANISMS, Mechanism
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


def _lone_wait(chain: Chain) -> Mechanism | None:
    """Return the mechanism of a chain that is only one thread."""
    return chain.threads[0].mechanism if len(chain.path) == len(chain.threads) == 1 else None


def _is_for_a_logged_collective(job: Job, chain: Chain, finding: Finding) -> bool:
    """Return whether a lone pasted stack waits for the GPU, and the finding is a stalled collective."""
    is_a_stalled_collective = finding.is_a_stall and finding.waits_in == "collective"
    return is_a_stalled_collective and not job.watched and _lone_wait(chain) == "gpu"


def _rivals(job: Job, chain: Chain, findings: list[Finding]) -> list[Finding]:
    """Return the findings that may replace the chain's end."""
    end = chain.end
    is_weak = end.guess and end.ranking != Ranking.STUCK and not job.watched
    cause = end.cause if end.cause and not is_weak else "unknown"
    rivals = [finding for finding in findings if cause in finding.replaces]
    if end.ranking == Ranking.IDLE:
        rivals = [finding for finding in rivals if finding.is_a_stall]
    if chain.ends_in_records and isinstance(end.blame, Culprit) and end.blame.rank is not None:
        # What the other ranks log is then only the consequence.
        rivals = [finding for finding in rivals if not finding.rule]
    return rivals


def _says_more(finding: Finding, chain: Chain) -> bool:
    if finding.cause != "unknown" or finding.settles:
        return True
    # A chain that ends in a rank already says more than a finding that only names a culprit.
    ends_in_a_rank = isinstance(chain.root, ThreadNode) and chain.root.proc.rank is not None
    return finding.blame is not None and not ends_in_a_rank


def deciding_finding(job: Job, chain: Chain, findings: list[Finding]) -> Finding | None:
    """Return the finding that explains more than the chain's end does, if there is one."""
    is_idle = chain.end.ranking == Ranking.IDLE
    if chain.end.ranking == Ranking.MOVING or (is_idle and job.watched):
        return None
    rivals = _rivals(job, chain, findings)
    better = [finding for finding in rivals if _says_more(finding, chain)]
    better += [finding for finding in rivals if _is_for_a_logged_collective(job, chain, finding)]
    says_nothing = not chain.path or is_idle or _lone_wait(chain) in ("running", "unseen")
    if says_nothing and not job.watched:
        better += rivals
    return better[0] if better else None


def _waits_for_a_child(thread: ThreadNode, following: Node | None) -> bool:
    if isinstance(following, ThreadNode):
        return following.proc.parent is thread.proc
    ends = (proc for file in thread.wait.files for proc, _ in thread.proc.host.open_files.get(file.path, ()))
    writes_to_a_child = thread.mechanism == "pipe_write" and any(proc.parent is thread.proc for proc in ends)
    # A child also has the standard output and error that it inherited.
    return writes_to_a_child and thread.wait.files[0].fd not in (1, 2)


def _chain_waits_in(job: Job, chain: Chain) -> WaitsIn:
    if chain.recorded_groups or any(isinstance(node, Group) for node, _ in chain.path):
        return "collective"
    first = chain.threads[0]
    following = chain.path[1][0] if len(chain.path) > 1 else None
    if "loader_worker" in first.proc.roles and not job.watched:
        return "dataloader"
    if isinstance(following, ThreadNode) and following.proc is first.proc:
        may_delegate = first.mechanism in ("backward", "gpu", "futex", "unseen")
        if may_delegate and following.mechanism in ("collective", "rendezvous", "gpu", "driver"):
            first = following
    if first.mechanism in ("pipe_read", "pipe_write", "event_loop", "sleep") and _waits_for_a_child(first, following):
        return "subprocess"
    if first.mechanism == "idle" and chain.end.ranking != Ranking.IDLE:
        return MECHANISMS[following.mechanism].waits_in if isinstance(following, ThreadNode) else "subprocess"
    return MECHANISMS[first.mechanism].waits_in


def _waits_in(job: Job, chain: Chain, findings: list[Finding], deciding: Finding | None) -> WaitsIn:
    if deciding and (deciding.settles or _is_for_a_logged_collective(job, chain, deciding)):
        return deciding.waits_in
    by_chain = _chain_waits_in(job, chain) if chain.path else "none"
    if by_chain != "none" or job.watched or chain.end.cause not in ("unknown", None):
        return by_chain
    if deciding and deciding.cause != "unknown":
        return deciding.waits_in
    claimed = (finding.waits_in for finding in (deciding, *findings) if finding)
    return next((waits_in for waits_in in claimed if waits_in != "none"), "none")


def _confidence(
    job: Job, chain: Chain, deciding: Finding | None, judgement: Judgement, cause: Cause | None
) -> Confidence:
    if judgement.state in ("progressing", "slow", "idle"):
        return "medium" if job.watched and job.samples > 1 else "low"
    certificate, is_a_guess = judgement.certificate, chain.end.guess and not deciding
    if certificate is None or cause == "unknown" or is_a_guess:
        return "low"
    is_observed = chain.is_observed
    if deciding:
        is_observed = deciding.observed and all(edge.is_observed for edge in chain.edges)
    is_lasting = certificate.is_proven or (judgement.stalled_s or 0) >= thresholds.LONG_STALL_S
    return "high" if job.watched and is_observed and is_lasting else "medium"


def conclude(
    job: Job, chain: Chain, findings: list[Finding], deciding: Finding | None, judgement: Judgement
) -> Conclusion:
    is_healthy = judgement.state in ("progressing", "idle")
    cause = deciding.cause if deciding else chain.end.cause
    if cause is None and not is_healthy:
        cause = "unknown"
    culprit = find_culprit(job, chain, deciding) if cause else Culprit()
    is_a_stall = judgement.state in ("hung", "unknown")
    certificate = judgement.certificate
    return Conclusion(
        judgement.state,
        bool(certificate and certificate.is_proven),
        certificate and ("closed" if certificate.is_closed else "open"),
        round(judgement.stalled_s or 0, 1) or None,
        "none" if is_healthy else _waits_in(job, chain, findings, deciding),
        cause,
        _confidence(job, chain, deciding, judgement, cause),
        culprit,
        fingerprint(job, chain, cause, culprit) if cause and is_a_stall else None,
    )
