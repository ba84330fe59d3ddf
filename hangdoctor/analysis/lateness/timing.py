"""Who keeps coming last, from the times of a group's calls alone. A call is one time for each rank, in seconds."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hangdoctor.knowledge import thresholds

Call = Sequence[float]
_LEAST_DELAYS = 3
_LEAST_SPAN_S = 1.0


class Delay(NamedTuple):
    """A time for which some ranks had made a call and others had not."""

    ends_at: float
    seconds: float
    is_new: bool
    """Those ranks had caught up since the delay before."""


class Timing(NamedTuple):
    late: list[int]
    """Positions in a call, the latest rank's first."""
    share: float
    delayed_s: float
    """For how long only the late ranks were missing from a call."""
    since: float
    span_s: float
    calls: list[Call]
    delays: int
    """How many of the delays were large."""
    catches_up: bool
    """Otherwise the other ranks queue their calls far ahead, and `share` is only an upper bound."""
    falls_behind: bool
    """The other ranks' lead keeps growing, so their CPUs do not wait. `share` is then how fast it grows."""


def _delays(intervals: Iterable[tuple[float, float]], since: float) -> list[Delay]:
    """Return the intervals without their overlaps. With NCCL one late batch makes all the calls of a step late."""
    delays, covered_until = [], since
    for start, end in intervals:
        if end > max(start, covered_until):
            delays.append(Delay(end, end - max(start, covered_until), start >= covered_until))
            covered_until = end
    return delays


def _total_s(delays: Iterable[Delay]) -> float:
    return sum(delay.seconds for delay in delays)


def waiting_s(calls: Sequence[Call], lasts: Sequence[float], position: int, since: float) -> float:
    """Return for how long one rank had made a call that another had not. `lasts` has each call's latest time."""
    return _total_s(_delays(zip((call[position] for call in calls), lasts, strict=True), since))


def _suspects(calls: list[Call], middles: list[float]) -> list[int]:
    """Return the rank that is furthest behind the median rank, and all that are at least half as far."""
    behind_s = [
        sum(time - middle for time, middle in zip(times, middles, strict=True) if time > middle)
        for times in zip(*calls, strict=True)
    ]
    least_s = max(behind_s) / 2
    positions = (position for position, seconds in enumerate(behind_s) if seconds >= least_s)
    return sorted(positions, key=lambda position: -behind_s[position])


def _typical_s(delays: list[Delay]) -> float:
    """Return the length from which the longer delays make up half of the total."""
    lengths, half_s = sorted((delay.seconds for delay in delays), reverse=True), _total_s(delays) / 2
    sums = itertools.accumulate(lengths)
    return next(length for length, sum_s in zip(lengths, sums, strict=True) if sum_s >= half_s)


def _could_be_chance(last: int, not_last: int, suspects: int, size: int) -> bool:
    """Return whether some set of that many ranks might be last so often if all were alike, by Chernoff's bound."""
    total, expected = last + not_last, suspects / size
    if last < _LEAST_DELAYS or last / total <= expected:
        return True
    sides = ((last, expected), (not_last, 1 - expected))
    surprise = sum(count * math.log(count / total / share) for count, share in sides if count)
    log_of_sets = math.lgamma(size + 1) - math.lgamma(suspects + 1) - math.lgamma(size - suspects + 1)
    return log_of_sets - surprise > math.log(thresholds.LATE_BY_CHANCE)


def _goes_on(large: list[Delay], now: float) -> bool:
    """Return whether the next delay may still be to come, at the rhythm of those so far."""
    longest_gap_s = max(later.ends_at - earlier.ends_at for earlier, later in itertools.pairwise(large))
    return now - large[-1].ends_at <= 2 * longest_gap_s + _LEAST_SPAN_S


def _steady_growth_s(leads_s: list[float]) -> float:
    """Return how much a lead has grown, or 0 unless it grew in every part of the span. One pause makes it jump once."""
    marks = [leads_s[part * (len(leads_s) - 1) // _LEAST_DELAYS] for part in range(_LEAST_DELAYS + 1)]
    parts_s = [later - earlier for earlier, later in itertools.pairwise(marks)]
    return sum(parts_s) if min(parts_s) >= max(parts_s) / 4 else 0


def _in_span(calls: list[Call], since: float, now: float) -> Timing | None:
    size, span_s = len(calls[0]), max(calls[-1]) - since
    middles = [sorted(call)[(size - 1) // 2] for call in calls]
    least_s = thresholds.LATE_SHARE * span_s
    if span_s < _LEAST_SPAN_S or _total_s(_delays(zip(middles, map(max, calls), strict=True), since)) < least_s:
        return None
    late = _suspects(calls, middles)
    if 2 * len(late) > size:
        return None
    rest = sorted(set(range(size)) - set(late))
    of_late, of_rest = ([max(map(call.__getitem__, side)) for call in calls] for side in (late, rest))
    caused = _delays(zip(of_rest, of_late, strict=True), since)
    suffered = _delays(zip(of_late, of_rest, strict=True), since)
    delayed_s = _total_s(caused)
    if delayed_s < max(least_s, 3 * _total_s(suffered)):
        return None
    large_s = _typical_s(caused) / 4
    large = [delay for delay in caused if delay.seconds >= large_s]
    not_last = sum(delay.seconds >= large_s for delay in suffered)
    if _could_be_chance(len(large), not_last, len(late), size) or not _goes_on(large, now):
        return None
    catches_up = sum(delay.is_new for delay in caused) >= _LEAST_DELAYS
    growth_s = _steady_growth_s([theirs - others for theirs, others in zip(of_late, of_rest, strict=True)])
    falls_behind = not catches_up and growth_s >= least_s
    lost_s = growth_s if falls_behind else delayed_s
    return Timing(late, lost_s / span_s, delayed_s, since, span_s, calls, len(large), catches_up, falls_behind)


def find_late(calls: list[Call], now: float) -> Timing | None:
    """Return the ranks that keep coming last, over the shortest recent span that shows any.

    One long delay, as for a checkpoint or a first compile, shows none. Nor does a last rank that changes.
    """
    for span_s in thresholds.LATE_SPANS_S:
        recent = [call for call in calls if max(call) >= now - span_s]
        # A span runs from one call's last rank to another's, so that it has whole steps.
        if len(recent) > _LEAST_DELAYS and (timing := _in_span(recent[1:], max(recent[0]), now)):
            return timing
        if len(recent) == len(calls):
            break
    return None
