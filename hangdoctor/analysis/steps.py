"""--explain and --all: each step's result, and every thread with like stacks grouped."""

from collections import defaultdict
from collections.abc import Iterator

from hangdoctor.analysis.case import Case, investigate
from hangdoctor.analysis.scene import Scene, Task, World, short_place
from hangdoctor.model import Capture, StackGroup
from hangdoctor.model.phrases import counted, numbered

_MOST_LISTED = 64


def _steps(case: Case) -> Iterator[str]:
    scene = case.scene
    yield "1. Topology"
    for proc in scene.procs[:_MOST_LISTED]:
        facts = [
            *sorted(proc.roles),
            *(["entry"] if proc.main in scene.entries else []),
            *([f"GPU {proc.gpu.index}"] if proc.gpu else []),
        ]
        yield f"   pid {proc.record.pid}: {proc.label}" + (f" [{', '.join(facts)}]" if facts else "")
    shown = list(
        dict.fromkeys([*case.tasks, *(task for proc in scene.procs for task in proc.python_tasks or [proc.main])])
    )[:_MOST_LISTED]
    yield "2. Progress"
    for task in shown:
        yield f"   {task.label}: {task.motion}" + (f" ({task.moved})" if task.moved else "")
    yield "3. Waits, and the rules that fired"
    for task in shown:
        call, place = task.wait.sample.call, task.wait.place
        because = ", ".join([*([f"system call {call.name}"] if call else []), *dict.fromkeys(task.wait.rules)])
        yield (
            f"   {task.label}: {task.mechanism} ({task.wait.doing})"
            + (f" at {short_place(place)}" if place else "")
            + (f" <- {because}" if because else "")
        )
    yield "4. Whom each needs, and 5. the path through the graph"
    for node, edge in case.path[:_MOST_LISTED]:
        how = (
            f"{edge.relation} ({edge.strength}, {'inferred' if edge.inferred else 'observed'})"
            if edge
            else "is the root"
        )
        yield f"   {'the collective' if isinstance(node, World) else node.label} {how}"
    yield "6. Cause"
    yield f"   {case.end.kind.name.lower()}: {case.end.cause or 'none'}: {case.end.summary}"
    for finding in case.findings:
        how = "decided by" if finding is case.deciding else "also found"
        yield f"   {how} {finding.rule or finding.cause}: {finding.text}"


def explain(capture: Capture) -> list[str]:
    return list(_steps(investigate(capture)))


def _names(tasks: list[Task]) -> str:
    ranks = [task.proc.rank for task in tasks if task is task.proc.main and task.proc.world]
    if len(ranks) == len(tasks) and None not in ranks:
        return numbered("rank", (rank or 0 for rank in ranks))
    names = ", ".join(dict.fromkeys(task.label for task in tasks[:3])) + (", ..." if len(tasks) > 3 else "")
    return names if len(tasks) == 1 else f"{counted(len(tasks), 'thread')}: {names}"


def stack_groups(scene: Scene) -> list[StackGroup]:
    groups: dict[object, list[Task]] = defaultdict(list)
    for task in (task for proc in scene.procs for task in proc.tasks):
        host, sample = task.proc.host, task.wait.sample
        groups[task.wait.stack, host.stack(sample.native), task.wait.doing, host.stack(sample.kernel)[:1]].append(task)
    found = []
    for tasks in sorted(
        groups.values(), key=lambda tasks: (tasks[0] not in scene.entries, not tasks[0].wait.stack, tasks[0].parked)
    ):
        first = tasks[0]
        host, wait = first.proc.host, first.wait
        sources = (host.source(frame) for frame in wait.stack)
        found.append(
            StackGroup(
                _names(tasks),
                len(tasks),
                wait.doing,
                first.motion,
                wait.stack,
                tuple(source.text if source else None for source in sources),
                host.stack(wait.sample.native),
                host.stack(wait.sample.kernel),
            )
        )
    return found
