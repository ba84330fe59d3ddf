"""Waits for a compile by a party whose waits otherwise count for nothing: a pool of helpers, or another run."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Ranking
from hangdoctor.analysis.resolve.candidates import guesses


def _has_work_out(proc: ProcessNode) -> bool:
    values = (value for thread in proc.python_threads for value in thread.wait.sample.values)
    return any(value.name == "self.pending_compiles" and value.number for value in values)


def owing_workers(proc: ProcessNode) -> tuple[Edge, ...]:
    """Those that have a task. If none has, one that cannot run keeps the task or the result."""
    if not _has_work_out(proc):
        return ()
    pool = [each for each in proc.descendants() if "compile_pool" in each.roles and not each.dead]
    busy = [each.main for each in pool if "compiling" in each.main.roles]
    halted = [each.main for each in pool if each.main.mechanism == "stopped"]
    # A dead process has no command line. Nor does its pipe close, since the parent keeps both ends (torch 2.13).
    failed = [each.main for each in proc.children if not pool and each.record.exit and each.record.exit.status]
    return guesses(busy or halted or failed, "firm", "inferred.owes_compile")


def build_elsewhere(thread: ThreadNode, holders: list[ProcessNode]) -> End | None:
    """A lock that another run holds while it builds. Its compilers are its children, which are not read."""
    for other in (each for each in thread.proc.host.procs if not each.record.in_job and not each.main.has("halted")):
        if other in holders and "compiling" in other.main.roles:
            return End(Ranking.UNCLEAR, "file_lock", fact("end.holder_compiles", who=thread, holder=other))
        if "compiling" in thread.roles and other.coverage.gaps and not other.python_threads:
            return End(Ranking.UNCLEAR, "file_lock", fact("end.sharer_unread", who=thread, other=other))
    return None
