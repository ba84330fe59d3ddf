"""Tells a wait that timed out from a wait that was served. Only timeouts recur at a fixed period."""

from itertools import pairwise

from hangdoctor.analysis.job import ThreadNode

# What an iteration adds to its timeout: the wake-up, and a line in the log.
_LAG_PER_ITERATION_S = 0.01
_READING_ERROR_S = 0.05
# With a larger share of the period allowed for, any span would pass for whole periods.
_MOST_LAG_SHARE = 0.25


def _is_whole_periods(passed_s: float, period_s: float) -> bool:
    periods = round(passed_s / period_s)
    allowed_s = min(_READING_ERROR_S + periods * _LAG_PER_ITERATION_S, _MOST_LAG_SHARE * period_s)
    return periods > 0 and abs(passed_s - periods * period_s) <= allowed_s


def always_times_out(thread: ThreadNode) -> bool:
    """Return whether a thread woke, and each of its waits began a whole number of timeouts after the one before."""
    times = {sample.index: sample.at_s for sample in thread.proc.record.samples}
    begins: dict[int | None, tuple[float, float]] = {}
    for wait in thread.waits:
        sample, at_s = wait.sample, times.get(wait.sample.index)
        if sample.state != "S":
            continue
        left_s = sample.call.expires_s if sample.call else None
        if left_s is None or sample.asleep_s is None or at_s is None:
            return False
        begins.setdefault(sample.runs, (at_s - sample.asleep_s, sample.asleep_s + left_s))
    spans = [(after - before, period_s) for (before, period_s), (after, _) in pairwise(begins.values())]
    return bool(spans) and all(period_s > 0 and _is_whole_periods(passed_s, period_s) for passed_s, period_s in spans)
