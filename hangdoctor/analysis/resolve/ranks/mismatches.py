"""The rank that differs from the others, in its call or in where it looks for them."""

import os
from collections import Counter
from dataclasses import replace

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.job.communicators import communicators_of
from hangdoctor.analysis.needs import End, Ranking
from hangdoctor.analysis.topology import claims
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Culprit, Frame
from hangdoctor.phrases import grouped

_Call = tuple[str, tuple[Frame, ...]]


def _only_listens(proc: ProcessNode) -> bool:
    """Return whether a rank is JAX's coordinator, which binds every interface and so may use any name (jax 0.10.2)."""
    return bool(proc.record.rank_state) and proc.rank == 0


def of_addresses(inside: dict[ProcessNode, ThreadNode]) -> End | None:
    """Return the end of a rendezvous in which one rank looks for the others at another address."""
    points = {proc: point for proc in inside if (point := claims.meeting_point(proc))}
    hosts = Counter(host for proc, (host, _) in points.items() if not _only_listens(proc))
    addresses = {}
    for proc, (host, port) in points.items():
        name = hosts.most_common()[0][0] if hosts and _only_listens(proc) else host
        addresses[proc] = f"{name}:{port}"
    counts = Counter(addresses.values())
    if len(counts) < 2:
        return None

    def majority_order(proc: ProcessNode) -> tuple[int, bool, bool]:
        has_joined = inside[proc].mechanism != "rendezvous"
        listens = any(file.socket and file.socket.state == "listening" for file in proc.record.files)
        return counts[addresses[proc]], has_joined, listens

    odd = min(addresses, key=majority_order)
    usual = next(address for address, _ in counts.most_common() if address != addresses[odd])
    reason = fact("end.other_address", who=odd, address=addresses[odd], usual=usual)
    return End(Ranking.STUCK, "rendezvous", reason, blame=inside[odd])


def of_unique_ids(inside: dict[ProcessNode, ThreadNode]) -> End | None:
    """Return the end of a rendezvous in which one rank forms another communicator than the rest of its ranks do."""
    forming = [(proc, part) for proc in inside for part in communicators_of(proc) if part.forming and part.name]
    by_name = grouped((part.name, proc) for proc, part in forming)
    # Several communicators that form at once have ranks with equal numbers.
    is_one_world = len({part.size for _, part in forming}) == 1 == max(Counter(p.rank for _, p in forming).values())
    if not is_one_world or len(by_name) < 2:
        return None
    odd, *_, usual = sorted(by_name.values(), key=lambda procs: (len(procs), procs[0].rank == 0))
    reason = fact("end.other_unique_id", who=odd[0], usual=usual)
    return End(Ranking.STUCK, "rendezvous", reason, blame=inside[odd[0]], now=fact("now.share_unique_id"))


def _call(thread: ThreadNode) -> _Call:
    """Return what two ranks share if they make the same call: the operation, and the path through the job's code."""
    own = (frame for frame in thread.wait.stack if not is_library(frame.file or ""))
    path = tuple(Frame(frame.name, os.path.basename(frame.file or ""), frame.line) for frame in own)
    return thread.wait.operation, path


def _by_call(threads: list[ThreadNode]) -> dict[_Call, list[ThreadNode]]:
    # Thousands of ranks share a few stacks.
    examples = {(thread.wait.operation, thread.wait.stack): thread for thread in threads}
    calls = {key: _call(thread) for key, thread in examples.items()}
    return grouped((calls[thread.wait.operation, thread.wait.stack], thread) for thread in threads)


def _majority_order(call: _Call, threads: list[ThreadNode]) -> tuple[object, ...]:
    """Return a key that sorts the minority first; in a tie, a call inside `if rank == ...` or under more tests."""
    (operation, path), first = call, threads[0]
    lines = list(filter(None, map(first.proc.host.source, first.wait.stack)))
    in_rank_test, guards = any(line.on_rank for line in lines), sum(line.guard is not None for line in lines)
    named_and_deep_first = not operation, -len(path)
    alphabetical = operation, [f"{frame.file}:{frame.line or ''}" for frame in path]
    return len(threads), not in_rank_test, -guards, named_and_deep_first, alphabetical


def _other_call(odd: list[ThreadNode], usual: list[ThreadNode], guess: bool) -> End:
    differs = len({(thread.mechanism, thread.wait.operation, thread.wait.traits) for thread in (odd[0], usual[0])}) > 1
    key, why = ("end.other_call", None) if differs else ("end.other_place", fact("inferred.other_path"))
    odd_ranks, usual_ranks = [thread.proc for thread in odd], [thread.proc for thread in usual]
    reason = fact(key, odd=odd_ranks, odd_call=odd[0], usual=usual_ranks, usual_call=usual[0])
    if odd[0].has("hidden") or usual[0].has("hidden"):
        why = fact("inferred.hidden_call")
    return End(Ranking.STUCK, "rank_mismatch", reason, blame=odd[0], inferred=why, guess=guess)


def _facing_each_other(inside: list[ThreadNode]) -> list[ThreadNode]:
    """Return two ranks that both receive from, or both send to, each other. No third rank can end their waits."""
    by_rank = {thread.proc.rank: thread for thread in inside if thread.proc.rank is not None}
    peers = {rank: peer for rank, thread in by_rank.items() if (peer := claims.peer_of(thread)) is not None}
    for rank, peer in sorted(peers.items()):
        is_mutual = peer != rank and peers.get(peer) == rank
        if is_mutual and by_rank[rank].wait.operation == by_rank[peer].wait.operation:
            return [by_rank[rank], by_rank[peer]]
    return []


def _may_be_a_bystander(inside: list[ThreadNode]) -> bool:
    """Return whether the ranks wait for their GPUs in calls that NCCL does not count, as sends over NVLink are.

    Nothing shows who takes part in those. So the rank on a line of its own may only wait for others that are stuck.
    """
    return len(inside) > 2 and all(thread.has("hidden") and communicators_of(thread.proc) for thread in inside)


def of_calls(inside: list[ThreadNode]) -> End | None:
    """Return the end of a collective whose ranks' stacks show different calls, or all the same half of an exchange."""
    by_call, first = _by_call(inside), inside[0]
    operations = {operation for operation, _ in by_call}
    halves = [word for word in ("send", "recv") if word in first.wait.operation.lower()]
    if len(inside) > 1 and len(operations) == len(halves) == 1 and "batch" not in first.wait.operation:
        return End(Ranking.STUCK, "rank_mismatch", fact("end.unmatched_half", half=halves[0]), blame=first)
    # Pasted dumps are taken at different moments, so an unnamed operation shows no mismatch there.
    lacks_names = "" in operations and len(operations) <= 2
    if len(by_call) == 1 or (lacks_names and not first.proc.coverage.clock):
        return None
    odd, *_, usual = sorted(by_call, key=lambda call: _majority_order(call, by_call[call]))
    if (pair := _facing_each_other(inside)) and set(pair).isdisjoint(by_call[odd]):
        return _other_call(pair, by_call[odd], guess=False)
    end = _other_call(by_call[odd], by_call[usual], guess=operations == {""})
    return replace(end, blame=Culprit()) if _may_be_a_bystander(inside) else end
