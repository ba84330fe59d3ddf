"""What all resolvers share: the threads that a wait may be for where nothing names one, and the commonest needs."""

from collections.abc import Iterable
from typing import Literal

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family

# Guessed edges from each of a thousand threads to all the others would make the graph quadratic.
_MOST_GUESSES = 32


def _most_active_first(thread: ThreadNode) -> tuple[bool, ...]:
    return not thread.is_working, not thread.may_be_working, thread.mechanism in ("queue", "sleep")


def guesses(
    threads: Iterable[ThreadNode], strength: Literal["firm", "likely", "possible"], why: str
) -> tuple[Edge, ...]:
    """Return guessed edges to the most active of these threads. `why` is the key of a sentence about each thread."""
    best = sorted(dict.fromkeys(threads), key=_most_active_first)[:_MOST_GUESSES]
    return tuple(Edge(thread, strength, fact(why, who=thread)) for thread in best)


def edges_to_working_threads(edges: Iterable[Edge]) -> tuple[Edge, ...]:
    return tuple(edge for edge in edges if isinstance(edge.target, ThreadNode) and edge.target.is_working)


def other_threads(waiter: ThreadNode) -> list[ThreadNode]:
    return [thread for thread in waiter.proc.python_threads if thread is not waiter and not thread.is_idle]


def main_threads_of_children(proc: ProcessNode) -> list[ThreadNode]:
    return [child.main for child in family.live_children(proc)]


def other_threads_and_children(waiter: ThreadNode) -> list[ThreadNode]:
    return other_threads(waiter) + main_threads_of_children(waiter.proc)


def _works_periodically(thread: ThreadNode) -> bool:
    advances = thread.may_be_working and thread.motion == "advancing"
    return advances and not (progress.is_heartbeat(thread) or progress.only_logs(thread))


def worker_below(waiter: ThreadNode, periodic: bool = False) -> ThreadNode | None:
    """Return a working task or thread in or below the waiter's process. `periodic` accepts an endless, paced loop."""
    for proc in family.with_descendants(waiter.proc):
        for thread in (*filter(progress.runs_user_code, proc.typical_tasks), *proc.threads):
            works = thread.is_working or (periodic and _works_periodically(thread))
            if works and thread is not waiter:
                return thread
    return None


def unexplained(thread: ThreadNode, why: str | None = None) -> End:
    """Return the end of a wait whose cause is not known. `why` is the key of a sentence."""
    return End(Ranking.WAITING, "unknown", fact("end.unexplained", who=thread, why=why and fact(why)), guess=True)


def unclear(reason: Fact) -> End:
    """Return the end of a wait that has no known cause, and may be healthy."""
    return End(Ranking.UNCLEAR, "unknown", reason)


def party_unseen(thread: ThreadNode, why: str) -> Need:
    """Return the need of a wait whose other party was not seen, and may be at work. `why` is the key of a sentence."""
    return Need(unclear(unexplained(thread, why).reason))


def starved(thread: ThreadNode) -> Fact:
    """Return the reason for a wait that nobody feeds. A paste may only have left the feeder out."""
    return fact("end.starved" if thread.proc.coverage.threads else "end.feeder_unseen", who=thread)


def leads_on(thread: ThreadNode, edges: Iterable[Edge], any_of: bool = False) -> Need:
    """Return a need with no end of its own, since the graph always follows one of its firm edges."""
    return Need(unexplained(thread), tuple(edges), any_of)


def waits_for(thread: ThreadNode, target: ThreadNode, relation: Fact) -> Need:
    return leads_on(thread, [Edge(target, relation=relation)])


def waits_beside(thread: ThreadNode, worker: ThreadNode) -> Need:
    return waits_for(thread, worker, fact("relation.waits_beside"))


def awaits_request(server: ThreadNode) -> End:
    return End(Ranking.IDLE, None, fact("end.awaits_request", who=server))
