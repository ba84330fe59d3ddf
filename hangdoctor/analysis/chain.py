"""The chain of waits as rows, with like ranks folded together."""

from collections import defaultdict

from msgspec.structs import replace

from hangdoctor.analysis import gpu_load
from hangdoctor.analysis.case import Case
from hangdoctor.analysis.graph import Edge
from hangdoctor.analysis.progress import step_of
from hangdoctor.analysis.resolve.collectives import communicating
from hangdoctor.analysis.scene import Scene, Task, World, short_place
from hangdoctor.model import Link, RankGroup
from hangdoctor.model.phrases import counted, numbered

_MOST_GROUPS = 4
_MOST_ROWS = 10


def doing(task: Task) -> str:
    untimed = task.mechanism == "socket" and task.wait.sample.call is not None and not task.wait.timed
    return task.wait.doing + (", no timeout" if untimed else "")


def _link(task: Task, edge: Edge | None, many_hosts: bool) -> Link:
    proc, place, step = task.proc, task.wait.place, step_of(task.wait)
    source = proc.host.source(place)
    return Link(
        task.label,
        edge.relation if edge else None,
        observed=not (edge and edge.inferred),
        doing=doing(task),
        ranks=(proc.rank,) if proc.world and proc.rank is not None else (),
        host=proc.host.snapshot.host if many_hosts else None,
        pid=proc.record.pid,
        tid=task.record.tid,
        step=f"{step.name.rpartition('.')[2].strip('_')} {step.number}" if step else None,
        file=place.file if place else None,
        line=place.line if place else None,
        source=source.text if source else None,
        gpu=f"GPU {gpu_load.readings(proc.gpu)}" if proc.gpu and task is proc.main else None,
    )


def _alike(tasks: list[Task]) -> list[list[Task]]:
    """The largest group first."""
    groups: dict[object, list[Task]] = defaultdict(list)
    for task in tasks:
        place = task.wait.place
        groups[task.wait.doing, place and short_place(place), task.wait.stack and len(task.wait.stack)].append(task)
    return sorted(groups.values(), key=len, reverse=True)


def _group_link(tasks: list[Task], relation: str | None, many_hosts: bool) -> Link:
    first = _link(tasks[0], None, many_hosts)
    if len(tasks) == 1:
        return replace(first, relation=relation)
    ranks = tuple(task.proc.rank for task in tasks if task.proc.rank is not None)
    steps = {step.number if (step := step_of(task.wait)) else None for task in tasks[:1024]}
    return Link(
        numbered("rank", ranks) if len(ranks) == len(tasks) else counted(len(tasks), "process"),
        relation,
        doing=first.doing,
        ranks=ranks,
        step=first.step if len(steps) == 1 else None,
        file=first.file,
        line=first.line,
        source=first.source,
        gpu=first.gpu and first.gpu.replace("GPU", "GPUs", 1),
    )


def _meeting_links(case: Case, world: World, many_hosts: bool) -> list[Link]:
    beyond = {task.proc for task in case.tasks[1:]} - {case.tasks[0].proc}
    groups = _alike([task for proc in world.members if proc not in beyond and (task := communicating(proc))])
    # The odd ones are the point, so the middle is what gets left out.
    shown = groups if len(groups) <= _MOST_GROUPS else [*groups[: _MOST_GROUPS - 2], *groups[-2:]]
    relation = "while" if case.end.cause == "rank_mismatch" else "and"
    return [_group_link(tasks, relation if at else None, many_hosts) for at, tasks in enumerate(shown)]


def links(case: Case) -> tuple[Link, ...]:
    many_hosts = len({host.snapshot.host for host in case.scene.hosts}) > 1
    rows: list[Link] = []
    entering: Edge | None = None
    for at, (node, edge) in enumerate(case.path):
        if isinstance(node, World):
            # The entry is one of the ranks that wait there.
            rows = [
                *(rows[:-1] if at > 1 and case.tasks[0].mechanism != "backward" else ()),
                *_meeting_links(case, node, many_hosts),
            ]
            edge = edge and edge._replace(inferred=edge.inferred or (entering.inferred if entering else None))
        else:
            rows.append(_link(node, entering, many_hosts))
        entering = edge
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS - 3 : -2] = [Link(f"{len(rows) - _MOST_ROWS + 1} more threads, one after another", "waits for")]
    blame = case.end.blame
    if entering:
        target = entering.target
        rows.append(
            Link(
                f"{target.label if isinstance(target, Task) else 'the other ranks'}, above",
                entering.relation,
                not entering.inferred,
            )
        )
    elif (
        isinstance(blame, Task)
        and not any(row.pid == blame.proc.record.pid and row.tid == blame.record.tid for row in rows)
        and blame.proc.rank not in {r for row in rows for r in row.ranks if blame is blame.proc.main}
    ):
        rows.append(_link(blame, Edge(blame), many_hosts))
    if case.end.thing and not entering and not case.deciding:
        rows.append(Link(case.end.thing, "waits for", not case.end.inferred))
    return tuple(rows)


def rank_groups(scene: Scene) -> tuple[RankGroup, ...]:
    ranks = [
        communicating(proc) or proc.main for world in scene.worlds for proc in world.members if proc.rank is not None
    ]
    return tuple(
        RankGroup(
            tuple(task.proc.rank or 0 for task in tasks), tasks[0].wait.doing, short_place(place) if place else None
        )
        for tasks in _alike(ranks)
        for place in (tasks[0].wait.place,)
    )
