"""A process whose main code has ended, and whose shutdown waits for a thread or a child."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.needs import End, Ranking
from hangdoctor.analysis.parties import family


def _ends_by_itself(thread: ThreadNode) -> bool:
    """It only pauses, and not in a loop that needs to be told to stop."""
    if not (
        thread.proc.coverage.clock and progress.pauses(thread) and thread.may_time_out and thread.motion == "still"
    ):
        return False
    if (loop := progress.enclosing_loop(thread)) is None:
        return progress.wakes_soon(thread)
    return not (loop.runs_until_told or (loop.only_waits and not loop.source.assigns))


def blocked_by(thread: ThreadNode, other: ThreadNode) -> End | None:
    if "exiting" not in thread.roles or other.may_be_working or _ends_by_itself(other):
        return None
    failure = family.logged_failure(thread.proc, family.TRACEBACK)
    return End(
        Ranking.STUCK, "exit_blocked", fact("end.exit_awaits", who=thread, other=other), blame=other, seen=failure
    )


def outlived_by(thread: ThreadNode, other: ThreadNode) -> End | None:
    """A monitor that goes on counting looks like a worker that was left to run."""
    goes_on = "exiting" in thread.roles and other.may_be_working and progress.pauses(other)
    if not (goes_on and (loop := progress.enclosing_loop(other)) and loop.runs_until_told):
        return None
    failure = family.logged_failure(thread.proc, family.TRACEBACK)
    if not (failure or thread.proc.record.main_raised or progress.is_heartbeat(other)):
        return None
    if thread.proc.record.main_raised:
        reason = fact("end.exit_awaits", who=thread, other=other)
        return End(Ranking.STUCK, "exit_blocked", reason, blame=other, seen=failure)
    return End(
        Ranking.UNCLEAR, "exit_blocked", fact("end.outlived", who=thread, other=other), blame=other, seen=failure
    )
