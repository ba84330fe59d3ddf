"""Waits between the threads of one process: joins, queues, events and futures."""

from collections.abc import Collection

from hangdoctor.analysis import progress
from hangdoctor.analysis.graph import Edge, End, Kind, Need
from hangdoctor.analysis.resolve import company
from hangdoctor.analysis.scene import Proc, Scene, Task
from hangdoctor.knowledge.paths import is_library


def _joined(task: Task) -> list[Task]:
    awaited, others = task.wait.sample.lock, [each for each in task.proc.tasks if each.present]
    if awaited and awaited.kind == "join":
        return [each for each in others if each.record.tid == awaited.holder]
    if threads := {value.address for value in task.wait.values_in("join", "self")} - {None}:
        return [each for each in others if any(v.address in threads for v in each.wait.values_in("_bootstrap", "self"))]
    if "exiting" in task.roles:
        return [
            each for each in others if any(v.number == 0 for v in each.wait.values_in("_bootstrap", "self._daemonic"))
        ]
    return []


def _ends_by_itself(task: Task) -> bool:
    """It only pauses, and not in a loop that needs to be told to stop."""
    if not (task.proc.live and progress.pauses(task) and task.wait.timed and task.motion == "still"):
        return False
    loop = progress.circled_loop(task)
    if loop is None:
        return progress.wakes_soon(task)
    polls = loop.only_waits and not loop.source.assigns
    return not (loop.is_endless or polls or loop.source.until_stopped or loop.tested == {"pause"})


def blocks_exit(task: Task, other: Task) -> End | None:
    if "exiting" not in task.roles or other.lively or _ends_by_itself(other):
        return None
    summary = f"{task.label} has ended, and its shutdown waits for {other.label}"
    return End(
        Kind.STUCK, "exit_blocked", summary, blame=other, seen=company.logged_failure(task.proc, r"^Traceback \(most")
    )


def _outlives_the_main_code(task: Task, other: Task) -> End | None:
    """A monitor that goes on counting looks like a worker that was left to run."""
    loop = progress.circled_loop(other) if "exiting" in task.roles and other.lively and progress.pauses(other) else None
    if loop is None or not (loop.is_endless or loop.source.until_stopped or loop.tested == {"pause"}):
        return None
    summary = f"{task.label} has ended, and its shutdown waits for {other.label}, which may be work or a monitor"
    failure = company.logged_failure(task.proc, r"^Traceback \(most")
    is_doubted = failure or progress.is_heartbeat(other)
    return End(Kind.DOUBT, "exit_blocked", summary, blame=other, seen=failure) if is_doubted else None


def join(scene: Scene, task: Task) -> Need:
    end, targets = company.unexplained(task, "that thread was not seen"), _joined(task)
    others = targets or company.other_threads(task)
    # A paste does not show a sleep, which has no frame.
    unseen = others and not task.proc.live and all(each.mechanism == "unseen" for each in others)
    if unseen and (blocked := blocks_exit(task, others[0])):
        return Need(blocked)
    if (leftovers := [_outlives_the_main_code(task, each) for each in others]) and all(leftovers) and leftovers[0]:
        return Need(leftovers[0])
    if targets:
        return Need(end, tuple(Edge(each, unless_stuck=blocks_exit(task, each)) for each in targets))
    if "exiting" in task.roles and not others:
        return Need(
            End(
                Kind.STUCK,
                "exit_blocked",
                f"{task.label} has ended, and its shutdown waits for a thread",
                inferred="that thread was not seen",
            )
        )
    edges = company.guesses(others, "likely", "may be the thread that is joined")
    return Need(
        end,
        tuple(
            edge._replace(strength="firm", unless_stuck=blocks_exit(task, edge.target))
            for edge in edges
            if isinstance(edge.target, Task)
        ),
    )


def _awaited_object(task: Task) -> tuple[int | None, str | None]:
    """The queue, event or future that the job's own code called, and the call."""
    stack = task.wait.stack
    own = next((at for at, frame in enumerate(stack) if not is_library(frame.file or "")), 0)
    value = task.wait.value(own - 1, "self") if own else None
    return (value.address, stack[own - 1].function) if value else (None, None)


def queue(scene: Scene, task: Task) -> Need:
    proc, (address, call) = task.proc, _awaited_object(task)
    others = [each for each in company.other_threads(task) if not address or _awaited_object(each) != (address, call)]
    feeders = [each for each in others if address in (each.wait.sample.serves or ())]
    unknown = [each for each in others if not address or each.wait.sample.serves is None]
    # A main thread often parks on an event while the others do the work.
    parks = task.has("event")
    worker, failure = company.worker_below(task), company.logged_failure(proc, "^Exception in thread")
    if worker and parks and not feeders:
        return Need(company.unexplained(task, "others work"), (Edge(worker, relation="waits, while there works"),))
    servers = [
        each
        for each in company.listeners(proc)
        if parks or not address or each.wait.sample.serves is None or address in each.wait.sample.serves
    ]
    if worker and worker not in feeders:
        end = End(Kind.DOUBT, "queue_starved", f"{task.waiting}, while {worker.label} works")
    elif servers and not failure:
        end = End(Kind.IDLE, None, f"{servers[0].label} waits for a request")
    elif task.has("proxy") and (dead := company.died(task)):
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
            f"{task.waiting}, which nobody will feed",
            seen=failure,
            inferred=why,
            guess=not proc.live,
        )
    edges = company.guesses(feeders, "likely", "has code that can feed it")
    # A paste does not show what these wait for, so nothing says that they have given up.
    unread = [each for each in unknown if each.mechanism in ("unseen", "running") and not progress.is_heartbeat(each)]
    edges += company.guesses(() if proc.live else unread, "likely", "may be what feeds it")
    edges += company.guesses(
        [*unknown, *(child.main for child in company.live_children(proc))], "possible", "may be what feeds it"
    )
    return Need(end, edges, any_of=True)


def runners_of(proc: Proc, futures: Collection[int | None]) -> list[Task]:
    return [
        each
        for each in (proc.python_tasks if futures else ())
        if any(value.address in futures for value in each.wait.values_in("run", "self.future"))
    ]


def _pool_threads(proc: Proc) -> list[Task]:
    return [each for each in proc.python_tasks if each.roles & {"executor", "event_loop"} or each.mechanism == "pool"]


def pooled_future(task: Task) -> Need | None:
    """For a future that no thread was seen to run."""
    end = company.unexplained(task, "whoever computes it was not seen")
    busy = [each for each in _pool_threads(task.proc) if not each.parked]
    edges = company.guesses(busy, "likely", "would have to run that future")
    edges += company.guesses(company.busy_helpers(task.proc), "likely", "computes for the job, and may owe that future")
    return Need(end, tuple(edge._replace(strength="firm") for edge in edges), any_of=True) if edges else None


def future(scene: Scene, task: Task) -> Need:
    proc = task.proc
    futures = {value.address for name in ("result", "exception") for value in task.wait.values_in(name, "self")}
    end = company.unexplained(task, "whoever computes it was not seen")
    if runners := runners_of(proc, futures - {None}):
        return Need(end, (Edge(runners[0], relation="waits for a future run by"),))
    if pooled := pooled_future(task):
        return pooled
    if task.has("remote"):
        return Need(End(Kind.DOUBT, "unknown", end.summary))
    if (proc.record.forked or "child_start" in proc.roles) and not _pool_threads(proc):
        summary = f"{task.label} waits for a thread pool that stayed behind at the fork"
        return Need(
            End(Kind.STUCK, "lock_abandoned", summary, inferred="the process was forked, and has no thread of the pool")
        )
    return queue(scene, task)


def native(scene: Scene, task: Task) -> Need:
    """A wait that no row knows, or one that could not be read."""
    proc = task.proc
    if helper := company.busy_native_thread(proc):
        return Need(End(Kind.DOUBT, "unknown", f"{task.label} waits in native code while {helper.label} computes"))
    if worker := company.worker_below(task):
        return Need(company.unexplained(task, "others work"), (Edge(worker, relation="waits, while there works"),))
    others = [
        each
        for each in proc.tasks
        if each is not task and not each.parked and (each.wait.stack or each.has("mutex") or not proc.live)
    ]
    telling = [each for each in others if each.has("communicates") or each.mechanism == "driver"]
    edges = company.guesses(telling, "likely", "does its waiting") + company.guesses(
        (e for e in others if e not in telling), "possible", "may be what it waits for"
    )
    if task.mechanism == "futex" and proc.record.forked and len(proc.tasks) == 1 and task.wait.timed is False:
        summary = f"{task.label} waits for a native lock that was held when its process was forked"
        why = "the process was forked, and has no other thread that could wake it"
        return Need(End(Kind.STUCK, "lock_abandoned", summary, inferred=why))
    if task.mechanism == "futex":
        return Need(company.unexplained(task, "nothing says for whom"), edges)
    state = (
        "is in uninterruptible sleep, in storage or a driver"
        if task.wait.sample.state == "D"
        else "waits, but what for could not be read"
    )
    edges += company.guesses(
        (child.main for child in company.live_children(proc)), "possible", "may be what it waits for"
    )
    return Need(End(Kind.DOUBT, "unknown", f"{task.label} {state}"), edges)
