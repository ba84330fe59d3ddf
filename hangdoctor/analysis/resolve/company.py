"""The other threads and processes that a wait may be for, where nothing names one."""

import re
from collections.abc import Iterable
from typing import Literal

from hangdoctor.analysis import progress
from hangdoctor.analysis.graph import Edge, End, Kind
from hangdoctor.analysis.recognition import is_listener
from hangdoctor.analysis.scene import Proc, Task
from hangdoctor.knowledge import thresholds
from hangdoctor.model import Culprit, Exit
from hangdoctor.model.phrases import ending, shortened

# Guessed edges from each of a thousand threads to all the others would make the graph quadratic.
_MOST_GUESSES = 32
_EXCEPTION = re.compile(r"^(?:\[\w+\]: ?)?([\w.]*(?:Error|Exception|Exit|Interrupt)\b.*)")


def guesses(tasks: Iterable[Task], strength: Literal["likely", "possible"], why: str) -> tuple[Edge, ...]:
    telling = sorted(
        dict.fromkeys(tasks), key=lambda task: (not task.working, not task.lively, task.mechanism in ("queue", "sleep"))
    )
    return tuple(Edge(task, strength, f"{task.label} {why}") for task in telling[:_MOST_GUESSES])


def without_stalls(edges: Iterable[Edge]) -> tuple[Edge, ...]:
    return tuple(each for each in edges if isinstance(each.target, Task) and each.target.working)


def other_threads(task: Task) -> list[Task]:
    return [each for each in task.proc.python_tasks if each is not task and not each.parked]


def live_children(proc: Proc) -> list[Proc]:
    """A fork server stands between a parent and its workers."""
    found = []
    for child in proc.children:
        if any("multiprocessing.forkserver" in word for word in child.record.command) and not child.record.forked:
            found += live_children(child)
        elif not child.dead and "helper" not in child.roles:
            found.append(child)
    return found


def worker_below(task: Task, periodic: bool = False) -> Task | None:
    """A thread of this process, or of one below it, that does real work. `periodic`: also in an endless, paced loop."""

    def works(other: Task) -> bool:
        advances = periodic and other.lively and other.motion == "advancing"
        return other.working or (advances and not (progress.is_heartbeat(other) or progress.is_chatter(other)))

    procs = (proc for proc in (task.proc, *task.proc.descendants()) if "helper" not in proc.roles)
    return next((each for proc in procs for each in proc.tasks if each is not task and works(each)), None)


def busy_helpers(proc: Proc) -> list[Task]:
    """Threads that compute in a helper such as a compile pool, or in the compilers that it has started."""
    helpers = (each for each in proc.descendants() if "helper" in each.roles)
    below = dict.fromkeys(each for helper in helpers for each in (helper, *helper.descendants()))
    return [task for each in below for task in each.tasks if (task.cpu_share or 0) >= thresholds.BUSY_SHARE]


def listens(task: Task) -> bool:
    if "background" in task.roles or (task.proc.record.python and not task.wait.stack):
        return False
    return any(map(is_listener, task.wait.files)) or (not task.proc.live and task.has("listens"))


def listeners(proc: Proc) -> list[Task]:
    procs = (each for each in (proc, *proc.descendants()) if "helper" not in each.roles)
    return [task for each in procs for task in each.tasks if listens(task) and not task.has("internal")]


def busy_native_thread(proc: Proc) -> Task | None:
    """A thread with no Python in it that computes, as those of a math library do for a waiting caller."""
    native = (task for task in proc.tasks if not task.wait.stack and task.mechanism == "running")
    return next((task for task in native if (task.cpu_share or 0) >= thresholds.BUSY_SHARE), None)


def logged_failure(proc: Proc, opening: str) -> str | None:
    """The exception that ended a thread or child, from the traceback that begins with `opening`."""
    for log in proc.host.snapshot.logs:
        if proc.record.pid in log.pids or not proc.live:
            starts = [at for at, line in enumerate(log.lines) if re.search(opening, line)]
            for line in log.lines[starts[-1] + 1 :] if starts else ():
                if found := _EXCEPTION.match(line):
                    return f"the log has `{shortened(log.lines[starts[-1]], 60)}` ... `{shortened(found[1], 120)}`"
    return None


def failed_children(proc: Proc) -> list[Exit]:
    exits = [child.record.exit for child in proc.children if child.record.exit and "helper" not in child.roles]
    # ps does not show how a zombie ended.
    return [each for each in (*exits, *proc.record.ended_children) if each.status or not proc.live]


def died(task: Task, parent: Proc | None = None) -> End | None:
    """The end of a wait for a result, where a child has failed: its own, or else one of `parent`."""
    proc, kin = parent or task.proc, "sibling" if parent else "child"
    logged = logged_failure(proc, r"^Process [\w:-]+:$")
    if failed := failed_children(proc):
        last = failed[-1]
        how = (ending(last.status) if proc.live else "has ended") + (
            ", and this control group has had an OOM kill" if last.status == -9 and proc.record.oom_kills else ""
        )
        blame = proc.host.by_pid.get(last.pid) or Culprit(proc.host.snapshot.host, proc.rank, last.pid)
        return End(
            Kind.STUCK,
            "child_died",
            f"{task.label} waits for a {kin} that {how}",
            f"pid {last.pid}, which {how}",
            blame,
            logged,
        )
    if logged:
        return End(
            Kind.STUCK,
            "child_died",
            f"{task.label} waits for a {kin} that failed",
            f"a {kin} that is gone",
            seen=logged,
        )
    return None


def unexplained(task: Task, why: str) -> End:
    return End(Kind.WAITING, "unknown", f"{task.waiting}; {why}", guess=True)
