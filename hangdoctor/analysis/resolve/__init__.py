"""Whom each wait needs: one small function per mechanism."""

from collections.abc import Callable
from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.graph import Edge, End, Kind, Need, Node
from hangdoctor.analysis.resolve import collectives, company, files, gpu, locks, polling, processes, threads, unwaiting
from hangdoctor.analysis.scene import Scene, Task, World, short_place
from hangdoctor.knowledge.mechanisms import Mechanism
from hangdoctor.model.phrases import counted

_RESOLVERS: dict[Mechanism, Callable[[Scene, Task], Need]] = {
    "collective": collectives.joins,
    "rendezvous": collectives.joins,
    "backward": gpu.backward,
    "gpu": gpu.device,
    "driver": gpu.driver,
    "dataloader": processes.loader,
    "child": processes.child,
    "pool": processes.pool,
    "channel": processes.channel,
    "lock": locks.lock,
    "gil": locks.gil,
    "fork_unsafe": locks.fork_unsafe,
    "join": threads.join,
    "queue": threads.queue,
    "future": threads.future,
    "futex": threads.native,
    "pipe_read": files.pipe_read,
    "pipe_write": files.pipe_write,
    "socket": files.socket,
    "event_loop": files.event_loop,
    "storage": files.storage,
    "file_lock": files.file_lock,
    "prompt": files.prompt,
    "sleep": polling.sleep,
    "idle": unwaiting.idle,
    "stopped": unwaiting.stopped,
    "dead": unwaiting.dead,
    "spin": unwaiting.running,
    "running": unwaiting.running,
    "unseen": threads.native,
}


def _only_pauses(task: Task) -> bool:
    """`stop.wait(1)` between the rounds of a loop is a sleep, unless the loop is there to wait for that event."""
    if task.mechanism != "queue" or not progress.pauses(task):
        return False
    if (loop := progress.circled_loop(task)) is None:
        return progress.has_not_run(task) and progress.wakes_soon(task)
    return task.lively or bool(loop.parties) or not loop.only_waits or bool(loop.source.assigns) or loop.is_endless


def _advances(task: Task) -> End:
    place = f" at {short_place(task.wait.place)}" if task.wait.place else ""
    return End(Kind.MOVING, None, f"{task.label} advances{place}" + (f": {task.moved}" if task.moved else ""))


def _may_be_at_work(task: Task, need: Need) -> Need:
    """It wakes, and may do more than wait again. Only a party that it certainly waits for can make that a hang."""
    if task.motion not in ("ticking", "unread") or need.end.kind <= Kind.DOUBT or need.end.kind == Kind.IDLE:
        return need
    end = End(Kind.DOUBT, need.end.cause, f"{task.waiting}, but may do work in between: {task.moved}", need.end.thing)
    is_certain = task.has("names_party") or task.wait.timed is False
    return need._replace(end=end, edges=need.edges if is_certain else company.without_stalls(need.edges))


def resolve(scene: Scene, moving: Callable[[Task], bool], node: Node) -> Need:
    if isinstance(node, World):
        return collectives.meeting(scene, node, moving)
    if moving(node):
        return Need(_advances(node))
    need = _RESOLVERS["sleep" if _only_pauses(node) else node.mechanism](scene, node)
    need = _may_be_at_work(node, need)
    if not any(edge.strength == "firm" and not edge.inferred for edge in need.edges):
        need = locks.keeps_the_gil(node) or need
    if "exiting" in node.roles and need.end.kind == Kind.WAITING and need.end.cause in ("queue_starved", "sleeping"):
        summary = f"the main code has ended, and in its shutdown {need.end.summary}"
        need = need._replace(end=replace(need.end, cause="exit_blocked", summary=summary))
    return need


def cycle_end(cycle: list[tuple[Node, Edge]]) -> End:
    tasks = [node for node, _ in cycle if isinstance(node, Task)]
    if writer := next((task for task in tasks if task.mechanism == "pipe_write"), None):
        return End(
            Kind.STUCK, "pipe_full", f"{writer.label} writes to a full pipe whose reader waits for it", blame=writer
        )
    holding = [task for task in tasks if task.has("has_holder")]
    if not holding and not any(task.has("awaits_work") for task in tasks):
        waiter = min(tasks, key=lambda task: (task is not task.proc.main, task.proc.parent is not None))
        starved = End(Kind.WAITING, "queue_starved", "each side waits for the other to send something", blame=waiter)
        return next((edge.unless_stuck for _, edge in cycle if edge.unless_stuck), starved)
    certain = all(edge.strength == "firm" and not edge.inferred for _, edge in cycle) and all(
        map(locks.is_fixed, tasks)
    )
    certain &= all(collectives.awaits_every_rank(node) for node, _ in cycle if isinstance(node, World))
    if len(cycle) == 1:
        summary = (
            f"{tasks[0].label} waits for {'a lock that it holds itself' if holding else 'work that only it can do'}"
        )
    else:
        summary = f"{counted(len(tasks), 'thread')} wait for each other in a cycle"
    return End(Kind.PROVEN if certain else Kind.STUCK, "lock_cycle", summary, blame=(holding or tasks)[0])
