"""The premises `read` and `still`, for one thread."""

from itertools import pairwise

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate import activity
from hangdoctor.analysis.certificate.terms import Objection
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, Node, ProcessNode, TaskNode, ThreadNode, scheduler_roles
from hangdoctor.analysis.progress import traffic
from hangdoctor.knowledge import thresholds


def was_not_examined(proc: ProcessNode) -> bool:
    """Return whether a process outside the job was only named or counted, and so is like a peer on another host."""
    return not (proc.record.in_job or proc.record.command or proc.coverage.gaps)


def unread_process(proc: ProcessNode) -> Objection | None:
    if was_not_examined(proc) or (proc.record.threads and not proc.coverage.denied):
        return None
    key = "objection.denied" if proc.coverage.denied else "objection.unread"
    return Objection("read", fact(key, who=proc), about=proc.main, time_may_tell=False)


def lacks_its_stack(thread: ThreadNode) -> bool:
    """Return whether a thread runs Python, and no sample has its frames."""
    proc = thread.proc
    if any(wait.stack for wait in thread.waits) or not proc.record.python or scheduler_roles.is_daemon(proc):
        return False
    # MPI_Finalize and other exit handlers are called after the interpreter has shut down.
    if "exiting" in proc.main.roles and not thread.record.ident:
        return False
    if thread.record.main or thread.record.ident:
        return True
    frames = proc.host.stack(thread.wait.sample.native)
    in_python = any("PyEval_EvalFrame" in frame.function for frame in frames)
    return in_python and not progress.has_not_run(thread)


def unread(thread: ThreadNode) -> Objection | None:
    if objection := unread_process(thread.proc):
        return objection
    if lacks_its_stack(thread):
        return Objection("read", fact("objection.stack_unread", who=thread), about=thread)
    if thread.mechanism == "unseen" and not thread.burns_cpu:
        return Objection("read", fact("objection.wait_unread", who=thread), about=thread)
    if len(thread.waits) < 2:
        return Objection("read", fact("objection.new", who=thread), about=thread)
    return None


def at_work(thread: ThreadNode) -> Objection:
    key = "objection.works" if activity.does_work(thread) else "objection.may_work"
    return Objection("still", fact(key, who=thread, shown=thread.progress.shown_by), about=thread)


def began_later(party: Node, waiter: ThreadNode) -> bool:
    """Return whether a party began while its waiter was watched. The waiter cannot then have awaited it all along."""
    if not isinstance(party, ThreadNode):
        return False
    if party.proc is waiter.proc:
        return party.waits[0].sample.index > waiter.waits[0].sample.index
    age_s = party.proc.record.age_s
    return age_s is not None and age_s < (waiter.proc.watched_s or 0)


def _read_nothing(thread: ThreadNode) -> bool:
    """Return whether a thread reads a pipe and has got no byte, so that only a signal can have woken it."""
    is_counted = all(sample.io_bytes is not None for sample in thread.record.samples)
    return thread.mechanism == "pipe_read" and is_counted and not traffic.file_bytes(thread)


def _was_woken(job: Job, thread: ThreadNode) -> bool:
    """Return whether a wait with no timeout has lately ended and begun again. Somebody has then served it."""
    if not thread.has("fed") or thread.has("polls") or isinstance(thread, TaskNode):
        return False
    if traffic.rearms_an_alarm(thread) or _read_nothing(thread):
        return False
    if (thread.wait.sample.asleep_s or 0) >= max(job.capture.timeout_s, thresholds.LONG_STALL_S):
        return False
    alike = (wait for wait in thread.waits if wait.stack == thread.wait.stack and wait.sample.state == "S")
    untimed = (wait.sample for wait in alike if wait.sample.call and not wait.timed)
    return any(before.runs != after.runs for before, after in pairwise(untimed))


def moves(job: Job, thread: ThreadNode, leads_on: bool) -> Objection | None:
    """Return an objection unless a thread is blocked or repeats. `leads_on`: it has awaited one party all along."""
    # A thread that is bound to its party can do nothing but wait for it, whatever changes in the thread meanwhile.
    is_bound = leads_on and (thread.has("names_party") or thread.wait.timed is False)
    only_waits_again = is_bound and thread.motion in ("ticking", "unread")
    if thread.motion not in ("still", "repeating", "spinning") and not only_waits_again:
        return at_work(thread)
    if _was_woken(job, thread):
        return Objection("still", fact("objection.woken", who=thread), about=thread)
    return None
