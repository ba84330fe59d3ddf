"""A wait's timeout, and whether the wait timed out or was served. Only timeouts recur at a fixed period."""

from itertools import pairwise

from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.results import Wait

# What an iteration adds to its timeout: the wake-up, and a line in the log.
_LAG_PER_ITERATION_S = 0.01
_READING_ERROR_S = 0.05
# On a busy machine a thread is read some time after its sample's clock.
_CLOCK_ERROR_S = 0.25
# With a larger share of the period allowed for, any span would pass for whole periods.
_MOST_LAG_SHARE = 0.25


def time_left_s(wait: Wait) -> float | None:
    return wait.sample.call.expires_s if wait.sample.call else None


def sample_times(thread: ThreadNode) -> dict[int, float | None]:
    return {sample.index: sample.at_s for sample in thread.proc.record.samples}


def is_rearmed(thread: ThreadNode) -> bool:
    """Return whether the source shows that a thread's loop does nothing at a timeout but log and wait again."""
    line = thread.proc.host.source(thread.wait.place)
    return line is not None and line.rearmed


def _is_whole_periods(passed_s: float, period_s: float) -> bool:
    periods = round(passed_s / period_s)
    allowed_s = min(_READING_ERROR_S + periods * _LAG_PER_ITERATION_S, _MOST_LAG_SHARE * period_s)
    return periods > 0 and abs(passed_s - periods * period_s) <= allowed_s


def _got_no_reply(wait: Wait) -> bool:
    link = wait.files[0].socket if wait.mechanism == "socket" and wait.files else None
    return link is not None and not link.unanswered and time_left_s(wait) is not None


def retries_a_silent_peer(thread: ThreadNode) -> bool:
    """Return whether a thread's request timed out, and the thread then asked the same peer again and got nothing."""
    times, asleep = sample_times(thread), [wait for wait in thread.waits if wait.sample.state == "S"]
    # A pause between two attempts is part of the retry.
    waits = [wait for wait in asleep if wait.mechanism != "sleep"]
    if not all(map(_got_no_reply, waits)) or any(wait.sample.asleep_s is None for wait in waits):
        return False
    peers = {file.socket.peer for wait in waits for file in wait.files if file.socket}
    attempts: dict[int | None, tuple[float, float]] = {}
    for wait in waits:
        at_s = times.get(wait.sample.index) or 0
        attempts[wait.sample.runs] = at_s - (wait.sample.asleep_s or 0), at_s + (time_left_s(wait) or 0)
    # A server that is merely slow answers before the deadline, and the next request then begins before it too.
    gaps_s = [begin_s - deadline_s for (_, deadline_s), (begin_s, _) in pairwise(attempts.values())]
    return len(peers) == 1 and bool(gaps_s) and min(gaps_s) > -_CLOCK_ERROR_S


def always_times_out(thread: ThreadNode) -> bool:
    """Return whether a thread woke, and each of its waits began a whole number of timeouts after the one before."""
    times = sample_times(thread)
    begins: dict[int | None, tuple[float, float]] = {}
    for wait in thread.waits:
        sample, at_s, left_s = wait.sample, times.get(wait.sample.index), time_left_s(wait)
        if sample.state != "S":
            continue
        if left_s is None or sample.asleep_s is None or at_s is None:
            return False
        begins.setdefault(sample.runs, (at_s - sample.asleep_s, sample.asleep_s + left_s))
    spans = [(after - before, period_s) for (before, period_s), (after, _) in pairwise(begins.values())]
    return bool(spans) and all(period_s > 0 and _is_whole_periods(passed_s, period_s) for passed_s, period_s in spans)
