"""Waits for the GIL, and the thread that keeps it from the others."""

from dataclasses import replace

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.needs import End, Need, Ranking
from hangdoctor.analysis.resolve import base
from hangdoctor.analysis.resolve.base import guesses, resolves, unexplained
from hangdoctor.model import Culprit


@resolves("gil")
def gil(job: Job, waiter: ThreadNode) -> Need:
    others = [thread for thread in waiter.proc.threads if thread is not waiter and thread.mechanism != "gil"]
    if owners := [thread for thread in others if thread.wait.sample.has_gil]:
        return base.waits_for("relation.gil", owners[0])
    suspects = [thread for thread in others if thread.mechanism == "lock" or thread.has("runs")]
    end = unexplained(waiter, "why.owner_unseen")
    if waiter.proc.coverage.threads:
        suspects = [thread for thread in suspects if thread.wait.stack]
    else:
        end = replace(end, cause="gil_held", blame=Culprit())
    return Need(end, guesses(suspects, "likely", "inferred.may_keep_gil"))


def starves_others(owner: ThreadNode) -> Need | None:
    """Return the need of a thread that keeps the GIL in one place, while other threads wait for the GIL in vain."""
    if not all(wait.sample.has_gil for wait in owner.waits) or len({wait.stack for wait in owner.waits}) > 1:
        return None
    # A thread that waits for the GIL wakes every 5 ms to ask for it, and is now and then caught running.
    # On a busy machine that is most of the time.
    others = (thread for thread in owner.proc.threads if thread is not owner)
    starved = [thread for thread in others if any(wait.mechanism == "gil" for wait in thread.waits)]
    moves = (thread.motion == "advancing" or len({wait.stack for wait in thread.waits[-3:]}) > 1 for thread in starved)
    if not starved or any(moves):
        return None
    # A long computation that keeps the GIL may yet end.
    ranking = Ranking.UNCLEAR if owner.motion == "busy" else Ranking.STUCK
    seen = fact("seen.gil", who=owner, count=len(starved))
    return Need(End(ranking, "gil_held", fact("end.gil_held", who=owner), seen=seen))
