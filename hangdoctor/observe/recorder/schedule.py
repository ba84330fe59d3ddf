"""When each sample of a window begins, given how long the samples take."""

from collections.abc import Sequence

# A last sample that is quicker than this begins as the window ends, so a small job is watched for all of the window.
_QUICK_S = 0.1


def start_of(index: int, times: Sequence[float], now_s: float, takes_s: float) -> float | None:
    """Return when a sample is to begin, or None if it is to be left out. All times count from the first read.

    `takes_s` is how long the sample before took, or 0 if the last sample may run on past the window. On a large job a
    sample may outlast the time of the next. The first two and the last are always taken.
    """
    last = len(times) - 1
    last_start_s = times[last] - max(takes_s - _QUICK_S, 0)
    if index == last:
        return last_start_s
    if index < 2:
        return times[index]
    is_overtaken = now_s > times[index + 1]
    delays_the_last = max(now_s, times[index]) + takes_s > last_start_s + _QUICK_S
    return None if is_overtaken or delays_the_last else times[index]
