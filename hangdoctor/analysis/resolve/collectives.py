"""The collective as a node: it needs every rank, so it leads to those that are not in it."""

import re
from collections import Counter
from collections.abc import Callable

from hangdoctor.analysis import gpu_load, topology
from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.job import Group, Job, ProcessNode, ThreadNode, short_place
from hangdoctor.analysis.resolve import candidates
from hangdoctor.analysis.resolve.gpu import autograd_thread, device
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Culprit, Frame
from hangdoctor.model.phrases import ending, listed, numbered


def joins(job: Job, thread: ThreadNode) -> Need:
    if gpu_load.load_under(thread) == "working":
        return device(job, thread)
    if thread.proc.group:
        return Need(candidates.unexplained(thread, "it has peers"), (Edge(thread.proc.group),))
    if thread.mechanism == "rendezvous":
        return Need(
            End(Kind.STUCK, "rendezvous", f"{thread.label} waits in {thread.wait.doing} for peers that have not come")
        )
    return Need(candidates.unexplained(thread, "its peers were not seen"))


def communicating(proc: ProcessNode) -> ThreadNode | None:
    """The thread through which a rank takes part."""
    main = autograd_thread(proc.main) or proc.main
    if main.has("communicates"):
        return main
    if main.has("delegates"):
        return next((thread for thread in proc.threads if thread.has("collective") and not thread.is_idle), None)
    return None


def _names(procs: list[ProcessNode]) -> str:
    ranks = [proc.rank for proc in procs if proc.rank is not None]
    return numbered("rank", ranks) if len(ranks) == len(procs) else listed(proc.label for proc in procs)


def _who_waits(threads: list[ThreadNode]) -> str:
    return f"{_names([thread.proc for thread in threads])} {'waits' if len(threads) == 1 else 'wait'}"


def _uses_default_group(thread: ThreadNode) -> bool:
    line = thread.proc.host.source(thread.wait.place)
    no_group = any(value.name == "group" and value.type == "NoneType" for value in thread.wait.sample.values)
    return no_group or bool(line and re.search(r"\.barrier\(\)", line.text or ""))


def awaits_every_rank(group: Group) -> bool:
    """Otherwise the call may be a subgroup's, whose members were not seen."""
    waiting = (thread for proc in group.members if not proc.dead and (thread := communicating(proc)))
    return (group.size or len(group.members)) == 2 or any(map(_uses_default_group, waiting))


def _left(group: Group) -> End | None:
    gone = [proc for proc in group.members if proc.main.mechanism == "dead" or "exiting" in proc.main.roles]
    if not gone or len(gone) == len(group.members):
        return None
    proc = min(gone, key=lambda each: not (each.record.exit and each.record.exit.status))
    is_needed = awaits_every_rank(group)
    elsewhere = [each.main for each in group.members if each not in gone and not communicating(each)]
    has_failed = bool(proc.record.exit and proc.record.exit.status)
    if proc.live and not is_needed and any(each.lively or not has_failed for each in elsewhere):
        return None
    how = (
        ending(proc.record.exit.status)
        if proc.record.exit and proc.live
        else "has ended"
        if proc.dead
        else "has left its main function"
    )
    is_certain = is_needed and proc.record.exit and proc.live
    kind = Kind.PROVEN if is_certain else Kind.DOUBT if proc.record.vanished else Kind.STUCK
    why = (
        None if is_needed or not proc.live else "the group of that call was not seen, and is taken to include that rank"
    )
    seen = candidates.logged_failure(proc, r"Traceback \(most")
    return End(
        kind,
        "rank_exited",
        f"{proc.label} {how}, while the others wait for it",
        blame=proc.main,
        seen=seen,
        inferred=why,
    )


def unseen_ranks(group: Group) -> list[int]:
    seen = {proc.rank for proc in group.members}
    if None in seen:
        return []
    return [rank for rank in range(group.size or max(each or 0 for each in seen) + 1) if rank not in seen]


def _all_local(job: Job, group: Group) -> bool:
    """Every rank was started by a launcher that was seen, and none of its children is unaccounted for."""
    first = group.members[0]
    launcher = first.parent if first.parent and not first.parent.group else None
    if not first.live or launcher is None or any(gap.kind != "unsupported" and gap.pid for gap in job.gaps):
        return False
    here = topology.number(first, "LOCAL_WORLD_SIZE")
    accounted = all(child.rank is not None for child in candidates.live_children(launcher))
    return accounted and (
        here == group.size if here else first.variables.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
    )


def _rendezvous(group: Group, inside: dict[ProcessNode, ThreadNode], missing: list[int]) -> End:
    addresses = {
        proc: f"{proc.variables.get('MASTER_ADDR')}:{proc.variables.get('MASTER_PORT')}"
        for proc in inside
        if "MASTER_PORT" in proc.variables
    }
    counts = Counter(addresses.values())
    if len(counts) > 1:
        odd = min(
            addresses,
            key=lambda proc: (
                counts[addresses[proc]],
                inside[proc].mechanism != "rendezvous",
                any(f.socket and f.socket.state == "listening" for f in proc.record.files),
            ),
        )
        usual = next(door for door, _ in counts.most_common() if door != addresses[odd])
        return End(
            Kind.STUCK,
            "rendezvous",
            f"{odd.label} knocks at {addresses[odd]}, and the others at {usual}",
            blame=inside[odd],
        )
    forming = [proc for proc, thread in inside.items() if thread.mechanism == "rendezvous"]
    if missing and forming[0].live:
        summary = f"the process group of {group.size} never formed: {numbered('rank', missing)} did not come"
        return End(
            Kind.STUCK,
            "rendezvous",
            summary,
            numbered("rank", missing),
            Culprit(rank=missing[0]),
            inferred="no such process was seen",
        )
    return End(
        Kind.STUCK,
        "rendezvous",
        f"the process group is still forming on {_names(forming)}",
        blame=inside[forming[0]],
        inferred="nothing shows which peer is missing",
    )


def _call(thread: ThreadNode) -> tuple[str, tuple[Frame, ...]]:
    """Two ranks make the same call if the operation and the whole path through the job's own code agree."""
    path = (
        Frame(frame.function.rpartition(".")[2], short_place(frame))
        for frame in thread.wait.stack
        if not is_library(frame.file or "")
    )
    return thread.wait.operation, tuple(path)


def _mismatch(inside: dict[ProcessNode, ThreadNode]) -> End | None:
    groups: dict[tuple[str, tuple[Frame, ...]], list[ThreadNode]] = {}
    calls = {
        stack: _call(thread) for thread in inside.values() if (stack := (thread.wait.operation, thread.wait.stack))
    }
    for thread in inside.values():
        groups.setdefault(calls[thread.wait.operation, thread.wait.stack], []).append(thread)
    first = next(iter(inside.values()))
    operations = {operation for operation, _ in groups}
    if (
        len(inside) > 1
        and len(operations) == 1
        and (word := next((w for w in ("send", "recv") if w in first.wait.operation), None))
        and "batch" not in first.wait.operation
    ):
        return End(
            Kind.STUCK, "rank_mismatch", f"every rank is in {word}, and none makes the matching call", blame=first
        )
    if len(groups) == 1 or (
        not first.proc.live and len(operations - {""}) < 2 and (operations == {""} or "" in operations)
    ):
        return None

    def oddness(call: tuple[str, tuple[Frame, ...]]) -> tuple[object, ...]:
        thread = groups[call][0]
        on_rank = any(source.on_rank for frame in thread.wait.stack if (source := thread.proc.host.source(frame)))
        return (
            len(groups[call]),
            not on_rank,
            not call[0],
            -len(call[1]),
            call[0],
            [frame.file or "" for frame in call[1]],
        )

    odd, *_, usual = (groups[call] for call in sorted(groups, key=oddness))
    differs = len({(each.mechanism, each.wait.operation, each.wait.traits) for each in (odd[0], usual[0])}) > 1
    what = f"in {odd[0].wait.doing}" if differs else f"in {odd[0].wait.doing} from another place"
    summary = f"{_who_waits(odd)} {what}, while {_who_waits(usual)} in {usual[0].wait.doing}"
    hidden = any(thread.has("hidden") for thread in (odd[0], usual[0]))
    why = (
        "their calls differ, but a wait for the GPU does not show which collective it is for"
        if hidden
        else None
        if differs
        else "the same operation is reached by different paths"
    )
    return End(Kind.STUCK, "rank_mismatch", summary, blame=odd[0], inferred=why, guess=operations == {""})


def _all_inside(job: Job, group: Group, inside: dict[ProcessNode, ThreadNode]) -> End:
    missing, first = unseen_ranks(group), next(iter(inside.values()))
    silent = next((gap.host for gap in job.capture.gaps if gap.host and (missing or not group.size)), None)
    if any(thread.mechanism == "rendezvous" for thread in inside.values()) and not silent:
        return _rendezvous(group, inside, missing)
    if missing and _all_local(job, group):
        summary = f"{numbered('rank', missing)} {'is' if len(missing) == 1 else 'are'} gone, while the others wait"
        return End(
            Kind.STUCK,
            "rank_exited",
            summary,
            numbered("rank", missing),
            Culprit(first.proc.host.snapshot.host, missing[0]),
            inferred="the launcher has no such child any more",
        )
    if silent:
        summary = f"every rank that was seen waits in a collective, and {silent} did not answer"
        return End(
            Kind.WAITING,
            "unknown",
            summary,
            f"{silent}, which could not be read",
            Culprit(silent, missing[0] if len(missing) == 1 else None),
            guess=True,
        )
    if not (missing and first.proc.live) and (mismatch := _mismatch(inside)):
        return mismatch
    if missing or not first.proc.live or len(inside) < 2:
        others = numbered("rank", missing) if missing else "any other ranks"
        who = _who_waits(list(inside.values()))
        summary = f"{who} in {first.wait.doing}; the cause may lie with {others}, not seen here"
        return End(Kind.WAITING, "unknown", summary, blame=first, guess=True)
    why = (
        "no rank is elsewhere, so the data is not getting through, or the calls differ in a way that stacks do not show"
    )
    return End(
        Kind.STUCK,
        "transport",
        "every rank is in the same collective, and it does not end",
        blame=Culprit(),
        inferred=why,
    )


def meeting(job: Job, group: Group, moving: Callable[[ThreadNode], bool]) -> Need:
    if left := _left(group):
        return Need(left)
    inside = {
        proc: thread
        for proc in group.members
        if (thread := communicating(proc)) and not moving(thread) and gpu_load.load_under(thread) != "working"
    }
    outside = [proc for proc in group.members if proc not in inside and not proc.dead]
    outside = [proc for proc in outside if "exiting" not in proc.main.roles] or outside
    for proc in outside if inside else ():
        if proc.main.is_idle and not candidates.listeners(proc):
            summary = f"{proc.label} has gone back to waiting for work, while the others wait in a collective"
            return Need(
                End(Kind.STUCK, "rank_mismatch", summary, blame=proc.main, inferred="it will not make their call")
            )
    if outside or not inside:
        return Need(
            End(Kind.DOUBT, "unknown", "the ranks wait for each other"), tuple(Edge(_outside(proc)) for proc in outside)
        )
    return Need(_all_inside(job, group, inside))


def _outside(proc: ProcessNode) -> ThreadNode:
    return communicating(proc) or proc.main
