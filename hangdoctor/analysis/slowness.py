"""Whether a job that advances is slow, and the chain to why. Nothing here can take `hung` away, or give it."""

from typing import NamedTuple

from hangdoctor.analysis import lateness
from hangdoctor.analysis.certificate import Judgement
from hangdoctor.analysis.chain import Chain, find_bottleneck
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.needs import End, Ranking
from hangdoctor.model import Culprit

_FAR_AHEAD_S = 1.0


class Slowness(NamedTuple):
    chain: Chain | None = None
    """None unless the job is slow."""
    late: lateness.LateRanks | None = None


def _runs_ahead(job: Job, chain: Chain) -> bool:
    """Return whether the chain ends in a rank that queues collectives long before they finish.

    NCCL's calls return at once. Such a rank's own waits cost nothing, since it is ahead of its GPU or of its peers.
    """
    if not isinstance(chain.root, ThreadNode) or chain.root.proc not in job.recorded:
        return False
    pending = (call for call in job.recorded[chain.root.proc].calls if not call.finished)
    ages_s = [call.age_s for call in pending if call.age_s is not None]
    return bool(ages_s) and max(ages_s) - min(ages_s) >= _FAR_AHEAD_S


def explain(job: Job, chain: Chain, judgement: Judgement) -> Slowness:
    """Return a late rank, or a wait that takes most of the time, or else only that a watchdog saw the pace fall."""
    # A step may now be longer than the window, but the watchdog has just seen one end.
    has_slowed = job.capture.slowdown is not None and judgement.state != "hung" and not judgement.has_ended
    advances = has_slowed or judgement.state == "progressing"
    if not (job.watched and job.entries and advances):
        return Slowness()
    advancing = chain.end if judgement.state == "progressing" else End(Ranking.MOVING, None, fact("late.stepped"))
    bottleneck = find_bottleneck(job, advancing)
    if late := lateness.find_late_ranks(job):
        return Slowness(lateness.chain_to(late, advancing, bottleneck), late)
    if bottleneck and _runs_ahead(job, bottleneck):
        bottleneck = None
    if bottleneck or not has_slowed:
        return Slowness(bottleneck)
    return Slowness(Chain(End(Ranking.MOVING, None, fact("late.no_cause"), blame=Culprit(), seen=advancing.reason), []))
