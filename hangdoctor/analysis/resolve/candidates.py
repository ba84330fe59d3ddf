"""The other threads and processes that a wait may be for, where nothing names one."""

from collections.abc import Iterable
from typing import Literal

from hangdoctor.analysis import gpu_load, pools, progress
from hangdoctor.analysis.channels import is_listener
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Kind, Need

# Guessed edges from each of a thousand threads to all the others would make the graph quadratic.
_MOST_GUESSES = 32


def guesses(
    threads: Iterable[ThreadNode], strength: Literal["firm", "likely", "possible"], why: str
) -> tuple[Edge, ...]:
    """`why` is the key of a sentence about each thread."""

    def priority(thread: ThreadNode) -> tuple[bool, ...]:
        return not thread.working, not thread.lively, thread.mechanism in ("queue", "sleep")

    best = sorted(dict.fromkeys(threads), key=priority)[:_MOST_GUESSES]
    return tuple(Edge(thread, strength, fact(why, who=thread)) for thread in best)


def without_stalls(edges: Iterable[Edge]) -> tuple[Edge, ...]:
    return tuple(each for each in edges if isinstance(each.target, ThreadNode) and each.target.working)


def other_threads(thread: ThreadNode) -> list[ThreadNode]:
    return [each for each in thread.proc.python_threads if each is not thread and not each.is_idle]


def live_children(proc: ProcessNode) -> list[ProcessNode]:
    """A fork server stands between a parent and its workers."""
    found = []
    for child in proc.children:
        if any("multiprocessing.forkserver" in word for word in child.record.command) and not child.record.forked:
            found += live_children(child)
        elif not child.dead and "helper" not in child.roles:
            found.append(child)
    return found


def main_threads_of_children(proc: ProcessNode) -> list[ThreadNode]:
    return [child.main for child in live_children(proc)]


def unread_processes(job: Job) -> list[ProcessNode]:
    """Living Python processes of the job, of which no stack could be read."""
    living = (proc for proc in job.members if proc.record.python and not proc.dead and not pools.is_daemon(proc))
    # One that is in MPI_Finalize or another exit handler has no interpreter left.
    return [proc for proc in living if not proc.python_threads and "exiting" not in proc.main.roles]


def _tasks_first(proc: ProcessNode) -> list[ThreadNode]:
    return [*filter(progress.runs_user_code, proc.typical_tasks), *proc.threads]


def worker_below(thread: ThreadNode, periodic: bool = False) -> ThreadNode | None:
    """A thread of this process, or of one below it, that does real work. `periodic`: also in an endless, paced loop."""

    def works(other: ThreadNode) -> bool:
        advances = periodic and other.lively and other.motion == "advancing"
        return other.working or (advances and not (progress.is_heartbeat(other) or progress.is_chatter(other)))

    procs = (proc for proc in (thread.proc, *thread.proc.descendants()) if "helper" not in proc.roles)
    return next((each for proc in procs for each in _tasks_first(proc) if each is not thread and works(each)), None)


def busy_helpers(proc: ProcessNode) -> list[ThreadNode]:
    """Threads that compute in a helper such as a compile pool, or in the compilers that it has started."""
    helpers = (each for each in proc.descendants() if "helper" in each.roles)
    below = dict.fromkeys(each for helper in helpers for each in (helper, *helper.descendants()))
    return [thread for each in below for thread in each.threads if thread.burns_cpu]


def listens(thread: ThreadNode) -> bool:
    if "acceptor" in thread.roles:
        return any(map(is_listener, thread.proc.record.files))
    is_a_librarys = thread.proc.record.python and not thread.wait.stack and thread is not thread.proc.main
    if "background" in thread.roles or is_a_librarys:
        return False
    if thread.proc.coverage.lacks_calls:
        may_accept = thread.has("listens") or thread.mechanism == "event_loop"
        return may_accept and any(map(is_listener, thread.proc.record.files))
    return any(map(is_listener, thread.wait.files)) or (not thread.proc.coverage.threads and thread.has("listens"))


def listeners(proc: ProcessNode) -> list[ThreadNode]:
    """MPI starts a daemon below a program that was run without mpirun, and that serves only MPI (Open MPI 4.1)."""
    below = (each for each in proc.descendants() if each.record.python or "launcher" not in each.roles)
    procs = (each for each in (proc, *below) if "helper" not in each.roles)
    return [thread for each in procs for thread in each.threads if listens(thread) and not thread.has("internal")]


def busy_native_thread(proc: ProcessNode) -> ThreadNode | None:
    """A thread with no Python in it that computes, as those of a math library do for a waiting caller."""
    native = (thread for thread in proc.threads if not thread.wait.stack and thread.mechanism == "running")
    return next((thread for thread in native if thread.burns_cpu), None)


def computing_for(thread: ThreadNode) -> ThreadNode | None:
    """A native thread whose computation a wait for the GPU, or for an executor, may really be for."""
    helper = busy_native_thread(thread.proc)
    if helper is None or not (thread.has("cuda") and thread.proc.group) or gpu_load.load(thread.proc.gpu) == "idle":
        return helper
    # Beside a rank that waits in CUDA, a spinner drives the network, unless it is seen to work for that very line.
    return helper if thread.has("from_source") and progress.has_native_stack(helper) else None


def unexplained(thread: ThreadNode, why: str | None = None) -> End:
    """`why` is the key of a sentence. It is left out where an edge always leads further."""
    return End(Kind.WAITING, "unknown", fact("end.unexplained", who=thread, why=why and fact(why)), guess=True)


def starved(thread: ThreadNode) -> Fact:
    """A paste may have left out the thread or process that would feed it."""
    return fact("end.starved" if thread.proc.coverage.threads else "end.feeder_unseen", who=thread)


def waits_for(thread: ThreadNode, other: ThreadNode, relation: Fact) -> Need:
    return Need(unexplained(thread), (Edge(other, relation=relation),))


def waits_beside(thread: ThreadNode, worker: ThreadNode) -> Need:
    return waits_for(thread, worker, fact("relation.waits_beside"))


def awaits_request(server: ThreadNode) -> End:
    return End(Kind.IDLE, None, fact("end.awaits_request", who=server))
