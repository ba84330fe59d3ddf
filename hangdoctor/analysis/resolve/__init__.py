"""Whom each wait needs: one small function per mechanism."""

from collections.abc import Callable
from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.graph import Edge, End, Kind, Need, Node
from hangdoctor.analysis.job import Group, Job, ThreadNode, short_place
from hangdoctor.analysis.resolve import candidates, collectives, files, gpu, locks, polling, processes, states, threads
from hangdoctor.knowledge.mechanisms import Mechanism
from hangdoctor.model.phrases import counted

_RESOLVERS: dict[Mechanism, Callable[[Job, ThreadNode], Need]] = {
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
    "idle": states.idle,
    "stopped": states.stopped,
    "dead": states.dead,
    "spin": states.running,
    "running": states.running,
    "unseen": threads.native,
}


def _only_pauses(thread: ThreadNode) -> bool:
    """`stop.wait(1)` between the rounds of a loop is a sleep, unless the loop is there to wait for that event."""
    if thread.mechanism != "queue" or not progress.pauses(thread):
        return False
    if (loop := progress.circled_loop(thread)) is None:
        return progress.has_not_run(thread) and progress.wakes_soon(thread)
    return thread.lively or bool(loop.parties) or not loop.only_waits or bool(loop.source.assigns) or loop.is_endless


def _advances(thread: ThreadNode) -> End:
    place = f" at {short_place(thread.wait.place)}" if thread.wait.place else ""
    return End(Kind.MOVING, None, f"{thread.label} advances{place}" + (f": {thread.moved}" if thread.moved else ""))


def _may_be_at_work(thread: ThreadNode, need: Need) -> Need:
    """It wakes, and may do more than wait again. Only a party that it certainly waits for can make that a hang."""
    if thread.motion not in ("ticking", "unread") or need.end.kind <= Kind.DOUBT or need.end.kind == Kind.IDLE:
        return need
    end = End(
        Kind.DOUBT, need.end.cause, f"{thread.waiting}, but may do work in between: {thread.moved}", need.end.thing
    )
    is_certain = thread.has("names_party") or thread.wait.timed is False
    return need._replace(end=end, edges=need.edges if is_certain else candidates.without_stalls(need.edges))


def resolve(job: Job, moving: Callable[[ThreadNode], bool], node: Node) -> Need:
    if isinstance(node, Group):
        return collectives.meeting(job, node, moving)
    if moving(node):
        return Need(_advances(node))
    need = _RESOLVERS["sleep" if _only_pauses(node) else node.mechanism](job, node)
    need = _may_be_at_work(node, need)
    if not any(edge.strength == "firm" and not edge.inferred for edge in need.edges):
        need = locks.keeps_the_gil(node) or need
    if "exiting" in node.roles and need.end.kind == Kind.WAITING and need.end.cause in ("queue_starved", "sleeping"):
        summary = f"the main code has ended, and in its shutdown {need.end.summary}"
        need = need._replace(end=replace(need.end, cause="exit_blocked", summary=summary))
    return need


def cycle_end(cycle: list[tuple[Node, Edge]]) -> End:
    threads = [node for node, _ in cycle if isinstance(node, ThreadNode)]
    if writer := next((thread for thread in threads if thread.mechanism == "pipe_write"), None):
        return End(
            Kind.STUCK, "pipe_full", f"{writer.label} writes to a full pipe whose reader waits for it", blame=writer
        )
    holding = [thread for thread in threads if thread.has("has_holder")]
    if not holding and not any(thread.has("awaits_work") for thread in threads):
        waiter = min(threads, key=lambda thread: (thread is not thread.proc.main, thread.proc.parent is not None))
        starved = End(Kind.WAITING, "queue_starved", "each side waits for the other to send something", blame=waiter)
        return next((edge.unless_stuck for _, edge in cycle if edge.unless_stuck), starved)
    certain = all(edge.strength == "firm" and not edge.inferred for _, edge in cycle) and all(
        map(locks.is_fixed, threads)
    )
    certain &= all(collectives.awaits_every_rank(node) for node, _ in cycle if isinstance(node, Group))
    if len(cycle) == 1:
        summary = (
            f"{threads[0].label} waits for {'a lock that it holds itself' if holding else 'work that only it can do'}"
        )
    else:
        summary = f"{counted(len(threads), 'thread')} wait for each other in a cycle"
    return End(Kind.PROVEN if certain else Kind.STUCK, "lock_cycle", summary, blame=(holding or threads)[0])
