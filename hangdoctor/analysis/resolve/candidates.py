"""The other threads and processes that a wait may be for, where nothing names one."""

from collections.abc import Iterable
from typing import Literal

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family

# Guessed edges from each of a thousand threads to all the others would make the graph quadratic.
_MOST_GUESSES = 32


def guesses(
    threads: Iterable[ThreadNode], strength: Literal["firm", "likely", "possible"], why: str
) -> tuple[Edge, ...]:
    """`why` is the key of a sentence about each thread."""

    def priority(thread: ThreadNode) -> tuple[bool, ...]:
        return not thread.is_working, not thread.may_be_working, thread.mechanism in ("queue", "sleep")

    best = sorted(dict.fromkeys(threads), key=priority)[:_MOST_GUESSES]
    return tuple(Edge(thread, strength, fact(why, who=thread)) for thread in best)


def edges_to_working_threads(edges: Iterable[Edge]) -> tuple[Edge, ...]:
    return tuple(each for each in edges if isinstance(each.target, ThreadNode) and each.target.is_working)


def other_threads(thread: ThreadNode) -> list[ThreadNode]:
    return [each for each in thread.proc.python_threads if each is not thread and not each.is_idle]


def main_threads_of_children(proc: ProcessNode) -> list[ThreadNode]:
    return [child.main for child in family.live_children(proc)]


def _tasks_first(proc: ProcessNode) -> list[ThreadNode]:
    return [*filter(progress.runs_user_code, proc.typical_tasks), *proc.threads]


def worker_below(thread: ThreadNode, periodic: bool = False) -> ThreadNode | None:
    """A thread of this process, or of one below it, that does real work. `periodic`: also in an endless, paced loop."""

    def works(other: ThreadNode) -> bool:
        advances = periodic and other.may_be_working and other.motion == "advancing"
        return other.is_working or (advances and not (progress.is_heartbeat(other) or progress.is_chatter(other)))

    procs = (proc for proc in (thread.proc, *thread.proc.descendants()) if "helper" not in proc.roles)
    return next((each for proc in procs for each in _tasks_first(proc) if each is not thread and works(each)), None)


def unexplained(thread: ThreadNode, why: str | None = None) -> End:
    """`why` is the key of a sentence. It is left out where an edge always leads further."""
    return End(Ranking.WAITING, "unknown", fact("end.unexplained", who=thread, why=why and fact(why)), guess=True)


def starved(thread: ThreadNode) -> Fact:
    """A paste may have left out the thread or process that would feed it."""
    return fact("end.starved" if thread.proc.coverage.threads else "end.feeder_unseen", who=thread)


def waits_for(thread: ThreadNode, other: ThreadNode, relation: Fact) -> Need:
    return Need(unexplained(thread), (Edge(other, relation=relation),))


def waits_beside(thread: ThreadNode, worker: ThreadNode) -> Need:
    return waits_for(thread, worker, fact("relation.waits_beside"))


def awaits_request(server: ThreadNode) -> End:
    return End(Ranking.IDLE, None, fact("end.awaits_request", who=server))
