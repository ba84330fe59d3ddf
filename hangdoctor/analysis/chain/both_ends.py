"""Looks from the other end: where a chain ends in a guess, a member that is stopped or blocked says more.

The link to that member is marked as inferred, and the checker decides whether the job is hung.
"""

import functools
from collections.abc import Callable
from itertools import takewhile

from hangdoctor.analysis import progress
from hangdoctor.analysis.chain.graph import Graph
from hangdoctor.analysis.chain.path import Chain
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, Node, ThreadNode
from hangdoctor.analysis.job.channels import far_ends, socket_peer
from hangdoctor.analysis.needs import Edge, Need, Ranking
from hangdoctor.analysis.parties import blocked, demand, serving
from hangdoctor.analysis.parties.efforts import efforts
from hangdoctor.analysis.progress.loops import is_called_by_the_user
from hangdoctor.analysis.resolve import Moving, cycle_end, resolve
from hangdoctor.analysis.resolve.io.files import silent_socket

_DEAD_ENDS = (Ranking.PERMANENT, Ranking.STOPPED, Ranking.STUCK)
# Where several members are blocked, the kind of wait that is least often innocent comes first.
_BY_SUSPICION = ("stopped", "lock", "file_lock", "storage", "dead", "socket")


def _nobody_moves(thread: ThreadNode) -> bool:
    return False


def _need(job: Job, node: Node) -> Need:
    if isinstance(node, ThreadNode) and (request := blocked.unanswered_request(job, node)):
        return silent_socket(job, node, request)
    return resolve(node, job, _nobody_moves)


def _is_in_its_own_pause(thread: ThreadNode) -> bool:
    """Return whether a thread is in one sleep of the job's own, which needs nobody."""
    is_asleep = thread.mechanism == "sleep" and thread.may_time_out and progress.has_not_run(thread)
    return is_asleep and progress.enclosing_loop(thread) is None


def _holds_other_end(job: Job, root: ThreadNode, suspect: ThreadNode) -> bool:
    """Return whether a suspect's process should answer the socket, or drain the pipe, on which a chain ends."""
    for file in root.wait.files:
        if suspect.proc in (socket_peer(job, root.proc, file), *far_ends(root.proc, file, writing=True)):
            return True
    return False


def _could_explain(job: Job, chain: Chain, suspects: list[ThreadNode]) -> list[ThreadNode]:
    """Return the suspects that would say more than the chain's own end does."""
    end, root = chain.end, chain.root
    if not isinstance(root, ThreadNode) or root.has("communicates") or _is_in_its_own_pause(root):
        return []
    if end.ranking not in _DEAD_ENDS:
        return suspects
    suspects = [suspect for suspect in suspects if suspect.proc is not end.blame]
    if end.ranking != Ranking.STUCK or root.has("halted") or root.has("runs"):
        return []
    if end.cause == "child_died":
        # A death that was only inferred, as from a pool's idle workers, is a guess too.
        return suspects if end.inferred else []
    if any(edge.strength != "firm" for edge in chain.edges):
        return suspects
    return [suspect for suspect in suspects if _holds_other_end(job, root, suspect)]


def _suspicion(chain: Chain) -> tuple[Ranking, int, int, float]:
    """Return a key that sorts the likeliest cause first: by its end, by its wait, and then the latest to block."""
    thread = chain.threads[-1]
    kind = _BY_SUSPICION.index(thread.mechanism) if thread.mechanism in _BY_SUSPICION else len(_BY_SUSPICION)
    # Of a thread and those that wait for it, the thread itself says the same in fewer rows.
    return chain.end.ranking, kind, len(chain.path), thread.wait.sample.asleep_s or 0


def _likeliest(job: Job, suspects: list[ThreadNode]) -> Chain | None:
    """Return the chain from the likeliest of the suspects whose own wait leads to a dead end."""
    graph = Graph(suspects, lambda node: _need(job, node), functools.partial(cycle_end, job))
    chains = (Chain(graph.outcomes[suspect].end, list(graph.path(suspect))) for suspect in suspects)
    return min((chain for chain in chains if chain.end.ranking in _DEAD_ENDS), key=_suspicion, default=None)


def _is_sure(node: Node, edge: Edge | None) -> bool:
    """Return whether a chain surely goes on along this edge. Links through a collective are not questioned here."""
    if edge is None:
        return False
    return edge.is_observed or not (isinstance(node, ThreadNode) and isinstance(edge.target, ThreadNode))


def _link(job: Job, waiter: Node, suspect: Node) -> Edge:
    """Return the waiter's own edge to the suspect, or else an inferred one."""
    assert isinstance(suspect, ThreadNode)
    if known := next((edge for edge in _need(job, waiter).edges if edge.target is suspect), None):
        return known
    key = "inferred.other_end" if suspect.proc.record.in_job else "inferred.stopped_server"
    return Edge(suspect, "likely", fact(key, who=suspect, waiter=waiter))


def _joined(job: Job, head: Chain, tail: Chain) -> Chain:
    """Return the head as far as it is sure, and from there on the tail."""
    in_tail = {node for node, _ in tail.path}
    rows = list(takewhile(lambda row: row[0] not in in_tail and _is_sure(*row), head.path))
    if len(rows) == len(head.path):  # the head is a cycle
        rows.pop()
    waiter = head.path[len(rows)][0]
    if waiter in in_tail:
        return Chain(tail.end, [*rows, *tail.path]) if waiter is tail.path[0][0] else head
    return Chain(tail.end, [*rows, (waiter, _link(job, waiter, tail.path[0][0])), *tail.path])


def _outranks_a_doubt(job: Job, suspect: ThreadNode, looping: ThreadNode) -> bool:
    """Return whether a suspect matters even though a loop changes, and so may be at work."""
    is_old = (suspect.wait.sample.asleep_s or 0) >= job.capture.timeout_s
    # The user's own loop often goes on beside a side thread that waits.
    is_needed = suspect is suspect.proc.main or not is_called_by_the_user(looping.wait)
    return suspect.has("halted") or (is_old and is_needed)


def _is_an_idle_server(job: Job, chain: Chain) -> bool:
    """Return whether a chain starts at a thread that only keeps a server alive, and not at a request."""
    first = chain.threads[0]
    if first in job.requests:
        return False
    is_idle = chain.end.ranking == Ranking.IDLE and bool(serving.listeners(first.proc))
    return is_idle or serving.is_parked(first)


def with_other_end(job: Job, chain: Chain, follow: Callable[[Moving], Chain]) -> Chain:
    """Return the chain, led on to a blocked member if nobody works. `follow` finds the chain anew."""
    suspects = blocked.blocked_members(job) if job.watched and chain.threads else []
    if not suspects or (chain.root in suspects and chain.end.ranking in _DEAD_ENDS):
        return chain
    at_work = efforts(job)
    if "work" in at_work.values():
        return chain
    if chain.root in at_work:
        suspects = [suspect for suspect in suspects if _outranks_a_doubt(job, suspect, chain.threads[-1])]
    head = chain
    if chain.end.ranking == Ranking.MOVING:
        head = follow(_nobody_moves)
        if head.root in suspects and head.end.ranking in _DEAD_ENDS:
            return head
    if _is_an_idle_server(job, head):
        suspects = [suspect for suspect in suspects if demand.is_missed_by_a_server(job, suspect)]
    tail = _likeliest(job, _could_explain(job, head, suspects))
    return _joined(job, head, tail) if tail else chain
