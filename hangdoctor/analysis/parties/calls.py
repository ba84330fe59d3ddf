"""Whether the calls that the ranks have on record for one collective cannot match."""

from hangdoctor.analysis.job import RecordedGroup
from hangdoctor.analysis.records.signatures import differing_calls, operation_of


def unequal_totals(group: RecordedGroup) -> tuple[int, int] | None:
    """Return the totals sent and expected in an all-to-all, if they differ. One rank's two sizes may rightly differ."""
    counts = [call.elements for call in group.calls.values() if call.elements and operation_of(call) == "alltoall"]
    if not (group.is_whole and counts and len(counts) == len(group.calls)):
        return None
    sent, expected = map(sum, zip(*counts, strict=True))
    return (sent, expected) if sent != expected else None


def do_differ(group: RecordedGroup) -> bool:
    """Return whether the records show that the call can never end.

    NCCL's counts cannot: they also drift apart where one rank replays a CUDA graph and another makes the calls itself.
    """
    return not group.is_counted and bool(differing_calls(group) or unequal_totals(group))
