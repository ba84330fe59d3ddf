"""Tells calls that differ between ranks from lines that NCCL's log has lost.

Ranks are compared call by call, so a lost line shifts one rank's calls, just as a call that it skipped does.
"""

from collections.abc import Sequence
from itertools import pairwise

from hangdoctor.formats.collectives.nccl_calls import Call, signature

# With fewer calls, two ranks' logs end alike by chance.
_SAME_END = 2


def _jumps(calls: list[Call], below: int) -> frozenset[tuple[int, int]]:
    """Return the pairs of opCounts between which launches are missing, of those that begin below a count."""
    counts = (-1, *(call.launches for call in calls))
    return frozenset(pair for pair in pairwise(counts) if pair[1] > pair[0] + 1 and pair[0] < below)


def _is_numbered(series: Sequence[list[Call]]) -> bool:
    return all(calls and calls[-1].launches for calls in series)


def has_a_mark(series: Sequence[list[Call]], position: int) -> bool:
    """Return whether a mark such as `...` stands among some rank's calls up to a position."""
    return any(calls[: position + 1][-1].omissions != calls[0].omissions for calls in series if calls)


def counts_jump(series: Sequence[list[Call]], position: int) -> bool:
    """Return whether some rank's opCounts show a lost line, up to a position.

    A rank that skips a call gives that call's opCount to its next one, so only a lost line makes one rank's count jump.
    Sends and receives raise the count too, so this holds only for a communicator that has none.
    """
    if not _is_numbered(series):
        return False
    before = [calls[: position + 1] for calls in series]
    reached = min(calls[-1].launches for calls in before)
    return len({_jumps(calls, reached) for calls in before}) > 1


def counts_show_every_call(series: Sequence[list[Call]]) -> bool:
    """Return whether each call has an opCount of its own, so that a lost line would make the count jump."""
    return _is_numbered(series) and all(len({call.launches for call in calls}) == len(calls) for calls in series)


def _may_be_shifted(first: list[object], second: list[object], position: int) -> bool:
    ours, theirs = first[position], second[position]
    if ours in second[position:] or theirs in first[position:]:
        return True
    # In a loop each rank has made the other's call before, and may be about to make it again.
    if ours in second and theirs in first:
        return True
    end_alike = min(len(first), len(second)) >= position + _SAME_END and first[-_SAME_END:] == second[-_SAME_END:]
    return end_alike and len(first) != len(second)


def may_be_a_gap(series: Sequence[list[Call]], position: int) -> bool:
    """Return whether lost lines would explain why the ranks' calls differ at a position."""
    present = [calls for calls in series if len(calls) > position]
    # The rank with the longest log stands for all that make the same call.
    sides = {signature(calls[position]): calls for calls in sorted(present, key=len)}
    signatures: list[list[object]] = [list(map(signature, calls)) for calls in sides.values()]
    return any(_may_be_shifted(signatures[0], other, position) for other in signatures[1:])
