"""The threads that a native library computes in, for a caller that waits: at work, calling back, or lost at a fork."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Ranking
from hangdoctor.analysis.parties import native
from hangdoctor.analysis.resolve.candidates import guesses
from hangdoctor.knowledge.names import THREAD_START


def awaited_by(thread: ThreadNode) -> tuple[Edge, ...]:
    """What an executor that does not compute may be held up by."""
    readers = (each for each in native.native_threads(thread.proc) if each.mechanism == "storage")
    return (
        *guesses(native.callbacks(thread), "firm", "inferred.runs_callback"),
        *guesses(readers, "possible", "inferred.reads_for_it"),
    )


def _libraries(thread: ThreadNode) -> set[str]:
    frames = thread.proc.host.stack(thread.wait.sample.native)
    return {each.library for each in frames if each.library and not THREAD_START.search(f"[{each.library}]")}


def _pools(proc: ProcessNode) -> set[tuple[str, str]]:
    """By library and name. A thread that was given no name has that of its process."""
    found = set()
    for thread in native.native_threads(proc):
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
    return End(Ranking.STUCK, "lock_abandoned", reason, fact("thing.left_at_fork"), inferred=why)
