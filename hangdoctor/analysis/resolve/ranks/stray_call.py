"""A rank's extra call may pass for the others' next, as one barrier does for another. The hang then comes later."""

from collections.abc import Iterable

from hangdoctor.analysis.job.recorded import RecordedRank
from hangdoctor.model import Collective

# Ranks that are out of step seldom get further.
_MOST_CALLS_SINCE = 8


def _finished(rank: RecordedRank, pending: Collective) -> dict[int, Collective]:
    same = (each for each in rank.calls if (each.group, each.backend) == (pending.group, pending.backend))
    return {each.sequence: each for each in same if each.finished and not each.point_to_point}


def is_on_rank(rank: RecordedRank, call: Collective) -> bool:
    return any(each.on_rank for each in rank.sources(call))


def stray_call(rank: RecordedRank, pending: Collective, others: Iterable[RecordedRank]) -> Collective | None:
    """Its one recent call under a test of the rank, which the others met with a call that is under none."""
    own = _finished(rank, pending)
    guarded = [each for each in own.values() if is_on_rank(rank, each)]
    # A call that is made again and again has been passing all along.
    if len(guarded) != 1 or pending.sequence - guarded[0].sequence > _MOST_CALLS_SINCE:
        return None
    met = [(other, _finished(other, pending).get(guarded[0].sequence)) for other in others]
    is_alone = all(call and call.stack and other.sources(call) and not is_on_rank(other, call) for other, call in met)
    return guarded[0] if met and is_alone else None
