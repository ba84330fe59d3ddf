"""Loops that only ask MPI whether a message has come, which is a wait for the other ranks like any blocking call."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.results import Progress
from hangdoctor.analysis.progress.loops import EnclosingLoop
from hangdoctor.knowledge.calls import POLLS_MESSAGE


def as_a_wait(thread: ThreadNode, loop: EnclosingLoop | None, judged: Progress) -> Progress:
    if not (loop and thread.proc.group and judged.motion in ("repeating", "spinning") and loop.only_waits):
        return judged
    if not any(map(POLLS_MESSAGE.fullmatch, loop.source.tests)):
        return judged
    why = fact("inferred.polls_for_message", who=thread)
    wait = thread.wait._replace(mechanism="mpi", label="a message", traits=("hidden",), operation="", inferred=why)
    return Progress("still", disguised_wait=wait)
