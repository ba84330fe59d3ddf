"""The rank that differs from the others, in its call or in where it looks for them."""

import os
from collections import Counter

from hangdoctor.analysis import topology
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.needs import End, Ranking
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Frame

_Call = tuple[str, tuple[Frame, ...]]


def _only_listens(proc: ProcessNode) -> bool:
    """JAX's coordinator binds every interface, so it may call itself by any name (jax 0.10.2)."""
    return bool(proc.record.rank_state) and proc.rank == 0


def of_addresses(inside: dict[ProcessNode, ThreadNode]) -> End | None:
    points = {proc: point for proc in inside if (point := topology.meeting_point(proc))}
    hosts = Counter(host for proc, (host, _) in points.items() if not _only_listens(proc))
    addresses = {
        proc: f"{hosts.most_common()[0][0] if hosts and _only_listens(proc) else host}:{port}"
        for proc, (host, port) in points.items()
    }
    counts = Counter(addresses.values())
    if len(counts) < 2:
        return None

    def usualness(proc: ProcessNode) -> tuple[object, ...]:
        listens = any(file.socket and file.socket.state == "listening" for file in proc.record.files)
        return counts[addresses[proc]], inside[proc].mechanism != "rendezvous", listens

    odd = min(addresses, key=usualness)
    usual = next(address for address, _ in counts.most_common() if address != addresses[odd])
    reason = fact("end.other_address", who=odd, address=addresses[odd], usual=usual)
    return End(Ranking.STUCK, "rendezvous", reason, blame=inside[odd])


def _call(thread: ThreadNode) -> _Call:
    """Two ranks make the same call if the operation and the whole path through the job's own code agree."""
    own = (frame for frame in thread.wait.stack if not is_library(frame.file or ""))
    return thread.wait.operation, tuple(Frame(f.name, os.path.basename(f.file or ""), f.line) for f in own)


def _usualness(call: _Call, threads: list[ThreadNode]) -> tuple[object, ...]:
    (operation, path), first = call, threads[0]
    sources = list(filter(None, map(first.proc.host.source, first.wait.stack)))
    on_rank, guards = any(each.on_rank for each in sources), sum(each.guard is not None for each in sources)
    places = [f"{frame.file}:{frame.line or ''}" for frame in path]
    return len(threads), not on_rank, -guards, not operation, -len(path), operation, places


def of_calls(inside: list[ThreadNode]) -> End | None:
    by_call: dict[_Call, list[ThreadNode]] = {}
    # Thousands of ranks share a few stacks.
    examples = {(thread.wait.operation, thread.wait.stack): thread for thread in inside}
    calls = {key: _call(thread) for key, thread in examples.items()}
    for thread in inside:
        by_call.setdefault(calls[thread.wait.operation, thread.wait.stack], []).append(thread)
    first, operations = inside[0], {operation for operation, _ in by_call}
    halves = [word for word in ("send", "recv") if word in first.wait.operation.lower()]
    if len(inside) > 1 and len(operations) == len(halves) == 1 and "batch" not in first.wait.operation:
        return End(Ranking.STUCK, "rank_mismatch", fact("end.unmatched_half", half=halves[0]), blame=first)
    # Pasted dumps are taken at different moments, so only two named operations show a mismatch there.
    if len(by_call) == 1 or (not first.proc.coverage.clock and len(operations - {""}) < 2 and "" in operations):
        return None
    odd, *_, usual = (threads for _, threads in sorted(by_call.items(), key=lambda found: _usualness(*found)))
    differs = len({(each.mechanism, each.wait.operation, each.wait.traits) for each in (odd[0], usual[0])}) > 1
    reason = fact(
        "end.other_call" if differs else "end.other_place",
        odd=[each.proc for each in odd],
        odd_call=odd[0],
        usual=[each.proc for each in usual],
        usual_call=usual[0],
    )
    is_hidden = odd[0].has("hidden") or usual[0].has("hidden")
    why = fact("inferred.hidden_call") if is_hidden else None if differs else fact("inferred.other_path")
    return End(Ranking.STUCK, "rank_mismatch", reason, blame=odd[0], inferred=why, guess=operations == {""})
