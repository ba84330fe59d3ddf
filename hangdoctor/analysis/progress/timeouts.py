"""Tells a wait that ended at its timeout from one that was served. Only the first keeps to the timeout's beat."""

from itertools import pairwise

from hangdoctor.analysis.job import ThreadNode

# What a round adds to its timeout: the wake-up, and a line in the log.
_LAG_PER_ROUND_S = 0.01
_READING_ERROR_S = 0.05
# With a larger share of a round allowed for, any moment would be on the beat.
_MOST_LAG_SHARE = 0.25


def _is_on_the_beat(passed_s: float, period_s: float) -> bool:
    rounds = round(passed_s / period_s)
    allowed_s = min(_READING_ERROR_S + rounds * _LAG_PER_ROUND_S, _MOST_LAG_SHARE * period_s)
    return rounds > 0 and abs(passed_s - rounds * period_s) <= allowed_s


def always_times_out(thread: ThreadNode) -> bool:
    """Return whether it woke, and each wait that was seen began a whole number of timeouts after the one before."""
    times = {sample.index: sample.at_s for sample in thread.proc.record.samples}
    begins: dict[int | None, tuple[float, float]] = {}
    for wait in thread.waits:
        sample, at_s = wait.sample, times.get(wait.sample.index)
        if sample.state != "S":
            continue
        if not (sample.call and sample.call.expires_s is not None and sample.asleep_s is not None and at_s is not None):
            return False
        begins.setdefault(sample.runs, (at_s - sample.asleep_s, sample.asleep_s + sample.call.expires_s))
    beats = [(after - before, period_s) for (before, period_s), (after, _) in pairwise(begins.values())]
    return bool(beats) and all(period_s > 0 and _is_on_the_beat(passed_s, period_s) for passed_s, period_s in beats)
