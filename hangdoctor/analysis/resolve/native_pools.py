"""The threads that a native library computes in, for a caller that waits: at work, calling back, or lost at a fork."""

from hangdoctor.analysis import gpu_load, progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Kind
from hangdoctor.analysis.resolve import candidates
from hangdoctor.analysis.resolve.candidates import guesses
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.names import THREAD_START


def _native_threads(proc: ProcessNode) -> list[ThreadNode]:
    return [each for each in proc.threads if each is not proc.main and not each.wait.stack]


def working_thread(proc: ProcessNode) -> ThreadNode | None:
    """The busiest thread of a pool that is at work. The work may be spread so thin that no one of them is busy."""
    if busy := candidates.busy_native_thread(proc):
        return busy
    # A runtime polls for the end of its GPU's work, in threads that nothing marks.
    if gpu_load.load(proc.gpu) == "waiting":
        return None
    pool = [each for each in _native_threads(proc) if "service" not in each.roles and not each.has("communicates")]
    if sum(each.share("cpu_s") or 0 for each in pool) >= thresholds.POOL_BUSY_SHARE:
        return max(pool, key=lambda each: each.share("cpu_s") or 0)
    return next(filter(progress.streams_data, pool), None)


def working_tool(proc: ProcessNode) -> ThreadNode | None:
    """A program that computes for it, as ptxas does while XLA compiles."""
    tools = (each.main for each in candidates.live_children(proc) if not each.record.python)
    return next((each for each in tools if each.burns_cpu), None)


def callbacks(thread: ThreadNode) -> list[ThreadNode]:
    """The threads in which an executor runs the job's own code, such as a generator."""
    return [each for each in candidates.other_threads(thread) if "callback" in each.roles]


def awaited_by(thread: ThreadNode) -> tuple[Edge, ...]:
    """What an executor that does not compute may be held up by."""
    readers = (each for each in _native_threads(thread.proc) if each.mechanism == "storage")
    return (
        *guesses(callbacks(thread), "firm", "inferred.runs_callback"),
        *guesses(readers, "possible", "inferred.reads_for_it"),
    )


def _libraries(thread: ThreadNode) -> set[str]:
    frames = thread.proc.host.stack(thread.wait.sample.native)
    return {each.library for each in frames if each.library and not THREAD_START.search(f"[{each.library}]")}


def _pools(proc: ProcessNode) -> set[tuple[str, str]]:
    """By library and name. A thread that was given no name has that of its process."""
    found = set()
    for thread in _native_threads(proc):
        name = "" if thread.record.os_name == proc.main.record.os_name else thread.record.os_name or ""
        found |= {(library, name.rstrip("0123456789")) for library in _libraries(thread) if "python" not in library}
    return found


def lost_at_fork(thread: ThreadNode) -> End | None:
    """It waits in a library whose pool was started before the fork, and so runs only in the parent."""
    proc = thread.proc
    if not (proc.record.forked and proc.parent and thread.motion == "still") or proc.group:
        return None
    lost = {library for library, _ in _pools(proc.parent) - _pools(proc)} & _libraries(thread)
    if not lost:
        return None
    reason, why = fact("end.pool_left_at_fork", who=thread), fact("inferred.pool_in_parent", library=min(lost))
    return End(Kind.STUCK, "lock_abandoned", reason, fact("thing.left_at_fork"), inferred=why)
