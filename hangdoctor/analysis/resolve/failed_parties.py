"""Child processes that have failed, from their exit statuses and from tracebacks in the log."""

from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.needs import End, Ranking
from hangdoctor.analysis.parties import family
from hangdoctor.model import Culprit


def known_status(proc: ProcessNode) -> int | None:
    return proc.record.exit.status if proc.record.exit and proc.coverage.family else None


def died(thread: ThreadNode, parent: ProcessNode | None = None, below: bool = False) -> End | None:
    """Return the end of a wait for a result, if a child of `parent` (by default the thread's process) has failed.

    `below` says that `parent` is the thread's process or a descendant, so that the child is not called a sibling.
    """
    proc = parent or thread.proc
    kin = fact("word.sibling" if parent and not below else "word.child")
    logged = family.logged_failure(proc, family.OF_A_PROCESS)
    if failed := family.failed_children(proc):
        last = failed[-1]
        oom = fact("word.oom_kill") if last.status == -9 and proc.record.oom_kills else None
        how = fact("word.ended", status=last.status if proc.coverage.family else None, oom=oom)
        blame = proc.host.by_pid.get(last.pid) or Culprit(proc.host.snapshot.host, proc.rank, last.pid)
        reason = fact("end.child_ended", who=thread, kin=kin, how=how)
        return End(Ranking.STUCK, "child_died", reason, fact("thing.ended", pid=last.pid, how=how), blame, logged)
    if logged:
        reason = fact("end.child_failed", who=thread, kin=kin)
        return End(Ranking.STUCK, "child_died", reason, fact("thing.gone", kin=kin), seen=logged)
    return None
