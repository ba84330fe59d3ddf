"""What all resolvers share: `@resolves`, which registers one for its mechanisms, and the commonest ends and needs."""

from collections.abc import Callable, Iterable

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Need, Ranking, Strength
from hangdoctor.analysis.parties import family
from hangdoctor.knowledge.mechanisms import Mechanism
from hangdoctor.model import Cause, Culprit

Resolver = Callable[[Job, ThreadNode], Need]
Moving = Callable[[ThreadNode], bool]
"""Returns whether a thread makes progress, and so needs nothing."""

RESOLVERS: dict[Mechanism, Resolver] = {}
# Guessed edges from each of a thousand threads to all the others would make the graph quadratic.
_MOST_GUESSES = 32


def resolves(*mechanisms: Mechanism) -> Callable[[Resolver], Resolver]:
    def register(resolver: Resolver) -> Resolver:
        RESOLVERS.update(dict.fromkeys(mechanisms, resolver))
        return resolver

    return register


def _most_active_first(thread: ThreadNode) -> tuple[bool, ...]:
    return not thread.is_working, not thread.may_be_working, thread.mechanism in ("queue", "sleep")


def guesses(threads: Iterable[ThreadNode], strength: Strength, why: str) -> tuple[Edge, ...]:
    """Return guessed edges to the most active of these threads. `why` is the key of a sentence about each thread."""
    best = sorted(dict.fromkeys(threads), key=_most_active_first)[:_MOST_GUESSES]
    return tuple(Edge(thread, strength, fact(why, who=thread)) for thread in best)


def edges_to_working_threads(edges: Iterable[Edge]) -> tuple[Edge, ...]:
    return tuple(edge for edge in edges if isinstance(edge.target, ThreadNode) and edge.target.is_working)


def unexplained(thread: ThreadNode, why: str | None = None) -> End:
    """Return the end of a wait whose cause is not known. `why` is the key of a sentence."""
    return End(Ranking.WAITING, "unknown", fact("end.unexplained", who=thread, why=why and fact(why)), guess=True)


def unclear(reason: Fact) -> End:
    """Return the end of a wait that has no known cause, and may be healthy."""
    return End(Ranking.UNCLEAR, "unknown", reason)


def party_unseen(thread: ThreadNode, why: str) -> Need:
    """Return the need of a wait whose other party was not seen, and may be at work. `why` is the key of a sentence."""
    return Need(unclear(unexplained(thread, why).reason))


def awaits_request(server: ThreadNode) -> End:
    return End(Ranking.IDLE, None, fact("end.awaits_request", who=server))


def stuck(thread: ThreadNode, cause: Cause, key: str, thing: Fact | None = None, inferred: Fact | None = None) -> End:
    """Return the end of a stall with a known cause. `key` is the key of a sentence about the thread."""
    return End(Ranking.STUCK, cause, fact(key, who=thread), thing, inferred=inferred)


def starved(thread: ThreadNode, why: str, seen: Fact | None = None) -> End:
    """Return the end of a wait that nobody feeds. A paste may only have left the feeder out."""
    reason = fact("end.starved" if thread.proc.coverage.threads else "end.feeder_unseen", who=thread)
    return End(Ranking.WAITING, "queue_starved", reason, seen=seen, inferred=fact(why))


_NEVER_SHOWN = End(Ranking.WAITING, "unknown", fact("end.unexplained"))


def leads_on(edges: Iterable[Edge], any_of: bool = False) -> Need:
    """Return a need whose end is never shown, since the graph always follows one of its firm edges."""
    return Need(_NEVER_SHOWN, tuple(edges), any_of)


def waits_for(relation: str, *targets: ThreadNode, any_of: bool = False) -> Need:
    """Return the wait for threads that are known. `relation` is the key of the chain's words for the wait."""
    return leads_on((Edge(target, relation=fact(relation)) for target in targets), any_of)


def child_died(thread: ThreadNode, parent: ProcessNode | None = None, below: bool = False) -> End | None:
    """Return the end of a wait for a result, if a child of `parent` (by default the thread's process) has failed.

    `below` says that `parent` is the thread's process or a descendant, so that the child is not called a sibling.
    """
    proc = parent or thread.proc
    kin = fact("word.sibling" if parent and not below else "word.child")
    logged = family.logged_failure(proc, family.OF_A_PROCESS)
    if failed := family.failed_children(proc):
        last = failed[-1]
        oom = fact("word.oom_kill") if last.status == -9 and proc.record.oom_kills else None
        how = fact("word.ended", status=last.status if proc.coverage.family else None, oom=oom)
        blame = proc.host.by_pid.get(last.pid) or Culprit(proc.host.snapshot.host, proc.rank, last.pid)
        reason = fact("end.child_ended", who=thread, kin=kin, how=how)
        return End(Ranking.STUCK, "child_died", reason, fact("thing.ended", pid=last.pid, how=how), blame, logged)
    if logged:
        reason = fact("end.child_failed", who=thread, kin=kin)
        return End(Ranking.STUCK, "child_died", reason, fact("thing.gone", kin=kin), seen=logged)
    return None
