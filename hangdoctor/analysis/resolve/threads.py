"""Waits between the threads of one process: joins, queues, events and futures."""

from collections.abc import Collection

from hangdoctor.analysis import progress
from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.resolve import candidates
from hangdoctor.knowledge.paths import is_library


def _joined(thread: ThreadNode) -> list[ThreadNode]:
    awaited, others = thread.wait.sample.lock, [each for each in thread.proc.threads if each.present]
    if awaited and awaited.kind == "join":
        return [each for each in others if each.record.tid == awaited.holder]
    if threads := {value.address for value in thread.wait.values_in("join", "self")} - {None}:
        return [each for each in others if any(v.address in threads for v in each.wait.values_in("_bootstrap", "self"))]
    if "exiting" in thread.roles:
        return [
            each for each in others if any(v.number == 0 for v in each.wait.values_in("_bootstrap", "self._daemonic"))
        ]
    return []


def _ends_by_itself(thread: ThreadNode) -> bool:
    """It only pauses, and not in a loop that needs to be told to stop."""
    if not (thread.proc.live and progress.pauses(thread) and thread.wait.timed and thread.motion == "still"):
        return False
    loop = progress.circled_loop(thread)
    if loop is None:
        return progress.wakes_soon(thread)
    polls = loop.only_waits and not loop.source.assigns
    return not (loop.is_endless or polls or loop.source.until_stopped or loop.tested == {"pause"})


def blocks_exit(thread: ThreadNode, other: ThreadNode) -> End | None:
    if "exiting" not in thread.roles or other.lively or _ends_by_itself(other):
        return None
    summary = f"{thread.label} has ended, and its shutdown waits for {other.label}"
    return End(
        Kind.STUCK,
        "exit_blocked",
        summary,
        blame=other,
        seen=candidates.logged_failure(thread.proc, r"^Traceback \(most"),
    )


def _outlives_the_main_code(thread: ThreadNode, other: ThreadNode) -> End | None:
    """A monitor that goes on counting looks like a worker that was left to run."""
    loop = (
        progress.circled_loop(other) if "exiting" in thread.roles and other.lively and progress.pauses(other) else None
    )
    if loop is None or not (loop.is_endless or loop.source.until_stopped or loop.tested == {"pause"}):
        return None
    summary = f"{thread.label} has ended, and its shutdown waits for {other.label}, which may be work or a monitor"
    failure = candidates.logged_failure(thread.proc, r"^Traceback \(most")
    is_doubted = failure or progress.is_heartbeat(other)
    return End(Kind.DOUBT, "exit_blocked", summary, blame=other, seen=failure) if is_doubted else None


def join(job: Job, thread: ThreadNode) -> Need:
    end, targets = candidates.unexplained(thread, "that thread was not seen"), _joined(thread)
    others = targets or candidates.other_threads(thread)
    # A paste does not show a sleep, which has no frame.
    unseen = others and not thread.proc.live and all(each.mechanism == "unseen" for each in others)
    if unseen and (blocked := blocks_exit(thread, others[0])):
        return Need(blocked)
    if (leftovers := [_outlives_the_main_code(thread, each) for each in others]) and all(leftovers) and leftovers[0]:
        return Need(leftovers[0])
    if targets:
        return Need(end, tuple(Edge(each, unless_stuck=blocks_exit(thread, each)) for each in targets))
    if "exiting" in thread.roles and not others:
        return Need(
            End(
                Kind.STUCK,
                "exit_blocked",
                f"{thread.label} has ended, and its shutdown waits for a thread",
                inferred="that thread was not seen",
            )
        )
    edges = candidates.guesses(others, "likely", "may be the thread that is joined")
    return Need(
        end,
        tuple(
            edge._replace(strength="firm", unless_stuck=blocks_exit(thread, edge.target))
            for edge in edges
            if isinstance(edge.target, ThreadNode)
        ),
    )


def _awaited_object(thread: ThreadNode) -> tuple[int | None, str | None]:
    """The queue, event or future that the job's own code called, and the call."""
    stack = thread.wait.stack
    own = next((at for at, frame in enumerate(stack) if not is_library(frame.file or "")), 0)
    value = thread.wait.value(own - 1, "self") if own else None
    return (value.address, stack[own - 1].function) if value else (None, None)


def queue(job: Job, thread: ThreadNode) -> Need:
    proc, (address, call) = thread.proc, _awaited_object(thread)
    others = [
        each for each in candidates.other_threads(thread) if not address or _awaited_object(each) != (address, call)
    ]
    feeders = [each for each in others if address in (each.wait.sample.serves or ())]
    unknown = [each for each in others if not address or each.wait.sample.serves is None]
    # A main thread often parks on an event while the others do the work.
    parks = thread.has("event")
    worker, failure = candidates.worker_below(thread), candidates.logged_failure(proc, "^Exception in thread")
    if worker and parks and not feeders:
        return Need(candidates.unexplained(thread, "others work"), (Edge(worker, relation="waits, while there works"),))
    servers = [
        each
        for each in candidates.listeners(proc)
        if parks or not address or each.wait.sample.serves is None or address in each.wait.sample.serves
    ]
    if worker and worker not in feeders:
        end = End(Kind.DOUBT, "queue_starved", f"{thread.waiting}, while {worker.label} works")
    elif servers and not failure:
        end = End(Kind.IDLE, None, f"{servers[0].label} waits for a request")
    elif thread.has("proxy") and (dead := candidates.died(thread)):
        end = dead
    else:
        why = (
            "the threads that could feed it wait as well"
            if feeders
            else "no living thread's code can feed it"
            if address
            else "no thread was seen that would feed it"
        )
        end = End(
            Kind.WAITING,
            "queue_starved",
            f"{thread.waiting}, which nobody will feed",
            seen=failure,
            inferred=why,
            guess=not proc.live,
        )
    edges = candidates.guesses(feeders, "likely", "has code that can feed it")
    # A paste does not show what these wait for, so nothing says that they have given up.
    unread = [each for each in unknown if each.mechanism in ("unseen", "running") and not progress.is_heartbeat(each)]
    edges += candidates.guesses(() if proc.live else unread, "likely", "may be what feeds it")
    edges += candidates.guesses(
        [*unknown, *(child.main for child in candidates.live_children(proc))], "possible", "may be what feeds it"
    )
    return Need(end, edges, any_of=True)


def runners_of(proc: ProcessNode, futures: Collection[int | None]) -> list[ThreadNode]:
    return [
        each
        for each in (proc.python_threads if futures else ())
        if any(value.address in futures for value in each.wait.values_in("run", "self.future"))
    ]


def _pool_threads(proc: ProcessNode) -> list[ThreadNode]:
    return [each for each in proc.python_threads if each.roles & {"executor", "event_loop"} or each.mechanism == "pool"]


def pooled_future(thread: ThreadNode) -> Need | None:
    """For a future that no thread was seen to run."""
    end = candidates.unexplained(thread, "whoever computes it was not seen")
    busy = [each for each in _pool_threads(thread.proc) if not each.is_idle]
    edges = candidates.guesses(busy, "likely", "would have to run that future")
    edges += candidates.guesses(
        candidates.busy_helpers(thread.proc), "likely", "computes for the job, and may owe that future"
    )
    return Need(end, tuple(edge._replace(strength="firm") for edge in edges), any_of=True) if edges else None


def future(job: Job, thread: ThreadNode) -> Need:
    proc = thread.proc
    futures = {value.address for name in ("result", "exception") for value in thread.wait.values_in(name, "self")}
    end = candidates.unexplained(thread, "whoever computes it was not seen")
    if runners := runners_of(proc, futures - {None}):
        return Need(end, (Edge(runners[0], relation="waits for a future run by"),))
    if pooled := pooled_future(thread):
        return pooled
    if thread.has("remote"):
        return Need(End(Kind.DOUBT, "unknown", end.summary))
    if (proc.record.forked or "child_start" in proc.roles) and not _pool_threads(proc):
        summary = f"{thread.label} waits for a thread pool that stayed behind at the fork"
        return Need(
            End(Kind.STUCK, "lock_abandoned", summary, inferred="the process was forked, and has no thread of the pool")
        )
    return queue(job, thread)


def native(job: Job, thread: ThreadNode) -> Need:
    """A wait that no row knows, or one that could not be read."""
    proc = thread.proc
    if helper := candidates.busy_native_thread(proc):
        return Need(End(Kind.DOUBT, "unknown", f"{thread.label} waits in native code while {helper.label} computes"))
    if worker := candidates.worker_below(thread):
        return Need(candidates.unexplained(thread, "others work"), (Edge(worker, relation="waits, while there works"),))
    others = [
        each
        for each in proc.threads
        if each is not thread and not each.is_idle and (each.wait.stack or each.has("mutex") or not proc.live)
    ]
    telling = [each for each in others if each.has("communicates") or each.mechanism == "driver"]
    edges = candidates.guesses(telling, "likely", "does its waiting") + candidates.guesses(
        (e for e in others if e not in telling), "possible", "may be what it waits for"
    )
    if thread.mechanism == "futex" and proc.record.forked and len(proc.threads) == 1 and thread.wait.timed is False:
        summary = f"{thread.label} waits for a native lock that was held when its process was forked"
        why = "the process was forked, and has no other thread that could wake it"
        return Need(End(Kind.STUCK, "lock_abandoned", summary, inferred=why))
    if thread.mechanism == "futex":
        return Need(candidates.unexplained(thread, "nothing says for whom"), edges)
    state = (
        "is in uninterruptible sleep, in storage or a driver"
        if thread.wait.sample.state == "D"
        else "waits, but what for could not be read"
    )
    edges += candidates.guesses(
        (child.main for child in candidates.live_children(proc)), "possible", "may be what it waits for"
    )
    return Need(End(Kind.DOUBT, "unknown", f"{thread.label} {state}"), edges)
