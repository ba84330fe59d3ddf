"""The collective as a node: it needs every rank, so it leads to those that are not in it."""

import re
from collections import Counter
from collections.abc import Callable

from hangdoctor.analysis import gpu_load, topology
from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.resolve import company
from hangdoctor.analysis.resolve.gpu import autograd_thread, device
from hangdoctor.analysis.scene import Proc, Scene, Task, World, short_place
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Culprit, Frame
from hangdoctor.model.phrases import ending, listed, numbered


def joins(scene: Scene, task: Task) -> Need:
    if gpu_load.load_under(task) == "working":
        return device(scene, task)
    if task.proc.world:
        return Need(company.unexplained(task, "it has peers"), (Edge(task.proc.world),))
    if task.mechanism == "rendezvous":
        return Need(
            End(Kind.STUCK, "rendezvous", f"{task.label} waits in {task.wait.doing} for peers that have not come")
        )
    return Need(company.unexplained(task, "its peers were not seen"))


def communicating(proc: Proc) -> Task | None:
    """The thread through which a rank takes part."""
    main = autograd_thread(proc.main) or proc.main
    if main.has("communicates"):
        return main
    if main.has("delegates"):
        return next((task for task in proc.tasks if task.has("collective") and not task.parked), None)
    return None


def _names(procs: list[Proc]) -> str:
    ranks = [proc.rank for proc in procs if proc.rank is not None]
    return numbered("rank", ranks) if len(ranks) == len(procs) else listed(proc.label for proc in procs)


def _who_waits(tasks: list[Task]) -> str:
    return f"{_names([task.proc for task in tasks])} {'waits' if len(tasks) == 1 else 'wait'}"


def _uses_default_group(task: Task) -> bool:
    line = task.proc.host.source(task.wait.place)
    no_group = any(value.name == "group" and value.type == "NoneType" for value in task.wait.sample.values)
    return no_group or bool(line and re.search(r"\.barrier\(\)", line.text or ""))


def awaits_every_rank(world: World) -> bool:
    """Otherwise the call may be a subgroup's, whose members were not seen."""
    waiting = (task for proc in world.members if not proc.dead and (task := communicating(proc)))
    return (world.size or len(world.members)) == 2 or any(map(_uses_default_group, waiting))


def _left(world: World) -> End | None:
    gone = [proc for proc in world.members if proc.main.mechanism == "dead" or "exiting" in proc.main.roles]
    if not gone or len(gone) == len(world.members):
        return None
    proc = min(gone, key=lambda each: not (each.record.exit and each.record.exit.status))
    is_needed = awaits_every_rank(world)
    elsewhere = [each.main for each in world.members if each not in gone and not communicating(each)]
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
    seen = company.logged_failure(proc, r"Traceback \(most")
    return End(
        kind,
        "rank_exited",
        f"{proc.label} {how}, while the others wait for it",
        blame=proc.main,
        seen=seen,
        inferred=why,
    )


def unseen_ranks(world: World) -> list[int]:
    seen = {proc.rank for proc in world.members}
    if None in seen:
        return []
    return [rank for rank in range(world.size or max(each or 0 for each in seen) + 1) if rank not in seen]


def _all_local(scene: Scene, world: World) -> bool:
    """Every rank was started by a launcher that was seen, and none of its children is unaccounted for."""
    first = world.members[0]
    launcher = first.parent if first.parent and not first.parent.world else None
    if not first.live or launcher is None or any(gap.kind != "unsupported" and gap.pid for gap in scene.gaps):
        return False
    here = topology.number(first, "LOCAL_WORLD_SIZE")
    accounted = all(child.rank is not None for child in company.live_children(launcher))
    return accounted and (
        here == world.size if here else first.variables.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
    )


def _rendezvous(world: World, inside: dict[Proc, Task], missing: list[int]) -> End:
    doors = {
        proc: f"{proc.variables.get('MASTER_ADDR')}:{proc.variables.get('MASTER_PORT')}"
        for proc in inside
        if "MASTER_PORT" in proc.variables
    }
    counts = Counter(doors.values())
    if len(counts) > 1:
        odd = min(
            doors,
            key=lambda proc: (
                counts[doors[proc]],
                inside[proc].mechanism != "rendezvous",
                any(f.socket and f.socket.state == "listening" for f in proc.record.files),
            ),
        )
        usual = next(door for door, _ in counts.most_common() if door != doors[odd])
        return End(
            Kind.STUCK,
            "rendezvous",
            f"{odd.label} knocks at {doors[odd]}, and the others at {usual}",
            blame=inside[odd],
        )
    forming = [proc for proc, task in inside.items() if task.mechanism == "rendezvous"]
    if missing and forming[0].live:
        summary = f"the process group of {world.size} never formed: {numbered('rank', missing)} did not come"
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


def _call(task: Task) -> tuple[str, tuple[Frame, ...]]:
    """Two ranks make the same call if the operation and the whole path through the job's own code agree."""
    path = (
        Frame(frame.function.rpartition(".")[2], short_place(frame))
        for frame in task.wait.stack
        if not is_library(frame.file or "")
    )
    return task.wait.operation, tuple(path)


def _mismatch(inside: dict[Proc, Task]) -> End | None:
    groups: dict[tuple[str, tuple[Frame, ...]], list[Task]] = {}
    calls = {stack: _call(task) for task in inside.values() if (stack := (task.wait.operation, task.wait.stack))}
    for task in inside.values():
        groups.setdefault(calls[task.wait.operation, task.wait.stack], []).append(task)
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
        task = groups[call][0]
        on_rank = any(source.on_rank for frame in task.wait.stack if (source := task.proc.host.source(frame)))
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
    hidden = any(task.has("hidden") for task in (odd[0], usual[0]))
    why = (
        "their calls differ, but a wait for the GPU does not show which collective it is for"
        if hidden
        else None
        if differs
        else "the same operation is reached by different paths"
    )
    return End(Kind.STUCK, "rank_mismatch", summary, blame=odd[0], inferred=why, guess=operations == {""})


def _all_inside(scene: Scene, world: World, inside: dict[Proc, Task]) -> End:
    missing, first = unseen_ranks(world), next(iter(inside.values()))
    silent = next((gap.host for gap in scene.capture.gaps if gap.host and (missing or not world.size)), None)
    if any(task.mechanism == "rendezvous" for task in inside.values()) and not silent:
        return _rendezvous(world, inside, missing)
    if missing and _all_local(scene, world):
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


def meeting(scene: Scene, world: World, moving: Callable[[Task], bool]) -> Need:
    if left := _left(world):
        return Need(left)
    inside = {
        proc: task
        for proc in world.members
        if (task := communicating(proc)) and not moving(task) and gpu_load.load_under(task) != "working"
    }
    outside = [proc for proc in world.members if proc not in inside and not proc.dead]
    outside = [proc for proc in outside if "exiting" not in proc.main.roles] or outside
    for proc in outside if inside else ():
        if proc.main.parked and not company.listeners(proc):
            summary = f"{proc.label} has gone back to waiting for work, while the others wait in a collective"
            return Need(
                End(Kind.STUCK, "rank_mismatch", summary, blame=proc.main, inferred="it will not make their call")
            )
    if outside or not inside:
        return Need(
            End(Kind.DOUBT, "unknown", "the ranks wait for each other"), tuple(Edge(_outside(proc)) for proc in outside)
        )
    return Need(_all_inside(scene, world, inside))


def _outside(proc: Proc) -> Task:
    return communicating(proc) or proc.main
