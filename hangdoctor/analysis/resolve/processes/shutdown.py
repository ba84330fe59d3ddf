"""A process whose main code has ended, and whose shutdown waits for a thread or a child."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.needs import End, Ranking
from hangdoctor.analysis.parties import family


def _ends_by_itself(thread: ThreadNode) -> bool:
    """Return whether a thread only pauses, and not in a loop that must be told to stop."""
    is_still = thread.proc.coverage.clock and thread.motion == "still"
    if not (is_still and progress.pauses(thread) and thread.may_time_out):
        return False
    if (loop := progress.enclosing_loop(thread)) is None:
        return progress.wakes_soon(thread)
    return not (loop.runs_until_told or (loop.only_waits and not loop.source.assigns))


def _exit_blocked(ranking: Ranking, key: str, thread: ThreadNode, awaited: ThreadNode) -> End:
    failure = family.logged_failure(thread.proc, family.TRACEBACK)
    return End(ranking, "exit_blocked", fact(key, who=thread, other=awaited), blame=awaited, seen=failure)


def blocked_by(thread: ThreadNode, awaited: ThreadNode) -> End | None:
    """Return the end of an exiting thread's wait for a thread that neither works nor will end by itself."""
    if "exiting" not in thread.roles or awaited.may_be_working or _ends_by_itself(awaited):
        return None
    return _exit_blocked(Ranking.STUCK, "end.exit_awaits", thread, awaited)


def _outlived_by(thread: ThreadNode, awaited: ThreadNode) -> End | None:
    """Return the end of a wait for a thread that loops until told to stop: a monitor, or a worker left to run."""
    loop = progress.enclosing_loop(awaited) if awaited.may_be_working and progress.pauses(awaited) else None
    if not (loop and loop.runs_until_told):
        return None
    if thread.proc.record.main_raised:
        return _exit_blocked(Ranking.STUCK, "end.exit_awaits", thread, awaited)
    end = _exit_blocked(Ranking.UNCLEAR, "end.outlived", thread, awaited)
    return end if end.seen or progress.is_heartbeat(awaited) else None


def blocked_in_join(thread: ThreadNode, joined: list[ThreadNode]) -> End | None:
    """Return the end of an exiting thread's join, where following the joined threads would explain no more."""
    if "exiting" not in thread.roles:
        return None
    if not joined:
        reason = fact("end.exit_awaits_a_thread", who=thread)
        return End(Ranking.STUCK, "exit_blocked", reason, inferred=fact("why.thread_unseen"))
    # A paste does not show a sleep, which has no frame.
    may_all_sleep = not thread.proc.coverage.threads and all(awaited.mechanism == "unseen" for awaited in joined)
    if may_all_sleep and (blocked := blocked_by(thread, joined[0])):
        return blocked
    ends = [_outlived_by(thread, awaited) for awaited in joined]
    return ends[0] if all(ends) else None
