"""Waits between processes: children, pools, multiprocessing's queues and the DataLoader."""

from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode, bare_name
from hangdoctor.analysis.resolve import candidates, threads
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.rules import Role
from hangdoctor.model import OpenFile
from hangdoctor.model.phrases import size


def far_ends(proc: ProcessNode, file: OpenFile, writing: bool = False) -> list[ProcessNode]:
    """The other processes that hold the far end of a pipe or of a Unix socket."""
    path = f"socket:[{file.socket.peer_inode}]" if file.socket else file.path
    held = proc.host.open_files.get(path, ())
    found = (each for each, end in held if (end.readable if writing else end.writable) and not each.dead)
    return [each for each in dict.fromkeys(found) if each is not proc and "helper" not in each.roles]


def child(job: Job, thread: ThreadNode) -> Need:
    proc, call = thread.proc, thread.wait.sample.call
    named = {call.child if call else None} | {
        v.number for f in ("wait", "_wait", "communicate") for v in thread.wait.values_in(f, "self.pid")
    }
    children = candidates.live_children(proc)
    exact = [each for each in children if each.record.pid in named] or [
        e for file in thread.wait.files for e in far_ends(proc, file)
    ]
    why = None if exact or len(children) == 1 else "it may be waiting for any of its children"
    edges = (
        Edge(each.main, "firm", why, unless_stuck=threads.blocks_exit(thread, each.main))
        for each in dict.fromkeys(exact or children)
    )
    if "exiting" in thread.roles:
        end = End(
            Kind.STUCK,
            "exit_blocked",
            f"{thread.label} has ended, and its shutdown waits for a child",
            inferred="that child was not seen",
        )
    else:
        end = End(Kind.DOUBT, "unknown", f"{thread.label} waits for a child process, which was not seen")
    return Need(end, tuple(edges))


def _workers(thread: ThreadNode, role: Role) -> list[ProcessNode]:
    """A paste seldom says whose child a worker is."""
    proc = thread.proc
    loose = (
        ()
        if proc.live
        else (each for each in proc.host.procs if each.parent is None and each.rank in (None, proc.rank))
    )
    return [each for each in (*candidates.live_children(proc), *loose) if role in each.roles and each is not proc]


def _owing(workers: list[ThreadNode], noun: str) -> tuple[Edge, ...]:
    busy = [each for each in workers if not each.is_idle]
    why = f"the other {noun} are idle, so it owes the result" if len(busy) == 1 < len(workers) else None
    return tuple(Edge(each, "firm", why) for each in busy)


def _carriers(thread: ThreadNode, workers: list[ProcessNode]) -> tuple[Edge, ...]:
    """Feeder, handler and pin-memory threads, which a result passes through."""
    helpers = (
        each
        for proc in (thread.proc, *workers)
        for each in proc.python_threads
        if each is not thread and each is not proc.main
    )
    return candidates.guesses((each for each in helpers if not each.is_idle), "possible", "may carry the result")


def pool(job: Job, thread: ThreadNode) -> Need:
    proc, workers = thread.proc, _workers(thread, "pool_worker")
    pooled = [each for each in proc.python_threads if "pool_worker" in each.roles and each is not proc.main]
    if edges := _owing([*(each.main for each in workers), *pooled], "workers"):
        return Need(candidates.unexplained(thread, "its workers are busy"), edges)
    for each in proc.python_threads:
        if not each.is_idle and any(bare_name(frame) == "_handle_results" for frame in each.wait.stack):
            return Need(
                candidates.unexplained(thread, "a callback runs"), (Edge(each, relation="waits for a callback of"),)
            )
    starting = [each.main for each in candidates.live_children(proc) if each not in workers]
    edges = _carriers(thread, workers) + candidates.guesses(starting, "possible", "may be a worker that is starting")
    if not (workers or pooled) or any(each.mechanism == "unseen" for each in starting):
        return Need(candidates.died(thread) or candidates.unexplained(thread, "not every worker was seen"), edges)
    if failure := candidates.logged_failure(proc, "^Exception in thread"):
        return Need(
            End(
                Kind.WAITING,
                "queue_starved",
                f"{thread.label} waits for a pool whose own thread has failed",
                seen=failure,
            ),
            edges,
        )
    why = "every worker is idle, so the task was lost with a worker that the pool has replaced"
    oom = "; this control group has had an OOM kill" if proc.record.oom_kills else ""
    lost = End(
        Kind.STUCK,
        "child_died",
        f"{thread.label} waits for a result that no worker is computing",
        "a task whose worker is gone",
        inferred=why + oom,
    )
    return Need(candidates.died(thread) or lost, edges)


def loader(job: Job, thread: ThreadNode) -> Need:
    proc, workers = thread.proc, _workers(thread, "loader_worker")
    if edges := _owing([each.main for each in workers], "workers"):
        return Need(candidates.unexplained(thread, "its workers are busy"), edges)
    starting = [each.main for each in candidates.live_children(proc) if each not in workers]
    edges = _carriers(thread, workers) + candidates.guesses(
        starting, "likely" if not workers else "possible", "may be a worker that is starting"
    )
    if not workers or any(each.mechanism == "unseen" for each in starting):
        return Need(
            candidates.died(thread) or candidates.unexplained(thread, "its DataLoader workers were not seen"), edges
        )
    free = min(
        (each.record.shm_free_bytes for each in proc.host.procs if each.record.shm_free_bytes is not None), default=None
    )
    seen = f"/dev/shm is full: {size(free)} is free" if free is not None and free < thresholds.SHM_FULL_BYTES else None
    lost = End(
        Kind.WAITING,
        "queue_starved",
        f"{thread.label} waits for a batch that no DataLoader worker is making",
        seen=seen or candidates.logged_failure(proc, r"^Traceback \(most"),
        inferred="every worker is idle, so the batch was lost on its way",
        now="restart with a larger /dev/shm (docker run --shm-size)" if seen else None,
        guess=not proc.live,
    )
    return Need(candidates.died(thread) or lost, edges)


def channel(job: Job, thread: ThreadNode) -> Need:
    """After a fork nearly every relative holds both ends, so who would send is always a guess."""
    proc = thread.proc
    peers = [each for file in thread.wait.files for each in far_ends(proc, file)]
    if not thread.wait.files:
        peers = [
            *candidates.live_children(proc),
            *((proc.parent, *candidates.live_children(proc.parent)) if proc.parent else ()),
        ]
        peers += [each for each in proc.host.procs if each.group] if not proc.live and not proc.group else []
    senders = [
        each.main for each in peers if each is not proc and "launcher" not in each.roles and not each.main.is_idle
    ]
    edges = candidates.guesses(senders, "likely", "could send what it waits for")
    edges += _carriers(thread, [each for each in peers if each is not proc])
    top = proc.parent or proc
    if (servers := candidates.listeners(top)) and not candidates.failed_children(proc):
        return Need(End(Kind.IDLE, None, f"{servers[0].label} waits for a request"), edges, any_of=True)
    why = "the processes that could send wait as well" if senders else "no living process would send it"
    starved = End(Kind.WAITING, "queue_starved", f"{thread.waiting}, which nobody will feed", inferred=why)
    if not proc.live and not senders:
        starved = candidates.unexplained(thread, "the other side was not seen")
    # A worker's peers are its siblings, as at a barrier.
    failure = candidates.died(thread) or (candidates.died(thread, proc.parent) if proc.parent else None)
    return Need(failure or starved, edges, any_of=True)
