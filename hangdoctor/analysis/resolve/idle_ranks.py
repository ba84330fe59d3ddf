"""How a collective ends where some of its ranks are a server's workers that wait for their next batch."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ProcessNode, ThreadNode, gpu_load
from hangdoctor.analysis.needs import End, Ranking
from hangdoctor.analysis.parties.idle_ranks import logged_errors
from hangdoctor.analysis.parties.ranks import communicating
from hangdoctor.model import Culprit


def raised(procs: list[ProcessNode]) -> End | None:
    """Return the end for an idle rank that has logged an exception, and so left a step before all its calls were made.

    An error that a waiting rank has logged too is a bad request, which all ranks have dropped alike.
    """
    idle = [proc for proc in procs if proc.main.is_idle]
    if not idle or idle[0].group is None:
        return None
    shared = {error for proc in filter(communicating, idle[0].group.members) for error in logged_errors(proc)}
    # A rank whose GPU has nothing to do is the surest.
    for proc in sorted(idle, key=lambda proc: gpu_load.load(proc.gpu) != "idle"):
        if own := [line for error, line in logged_errors(proc).items() if error not in shared]:
            reason, why = fact("end.rank_raised", who=proc, error=own[-1]), fact("inferred.raised_in_the_step")
            return End(Ranking.STUCK, "rank_exited", reason, blame=proc.main, inferred=why, now=fact("now.rank_raised"))
    return None


def all_queued(waiting: list[ThreadNode], queued: list[ProcessNode]) -> End:
    """Return the end of a step that every rank has queued. One rank's kernel and their collective look the same."""
    if working := next((proc for proc in queued if gpu_load.load(proc.gpu) == "working"), None):
        reason = fact("end.queued_work_runs", who=waiting[0], other=working)
        return End(Ranking.UNCLEAR, "gpu_kernel", reason, blame=working.main, inferred=fact("inferred.busy_is_queued"))
    are_busy = all(gpu_load.load(proc.gpu) for proc in queued)
    key = "end.all_queued" if are_busy else "end.may_have_queued"
    reason = fact(key, procs=[thread.proc for thread in waiting])
    why = fact("inferred.busy_is_queued") if are_busy else None
    return End(Ranking.WAITING, "unknown", reason, blame=Culprit(), inferred=why, now=fact("now.all_queued"))
