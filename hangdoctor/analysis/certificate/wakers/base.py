"""Who could end a wait, and the nodes that stand for many threads at once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate import activity, stillness
from hangdoctor.analysis.certificate.terms import Objection
from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import Job, Node, ProcessNode, ThreadNode
from hangdoctor.analysis.parties import serving
from hangdoctor.knowledge import thresholds


class Wakers(NamedTuple):
    parties: tuple[Node, ...] = ()
    needs: Literal["any", "all", "maybe all"] = "any"
    """With `maybe all`, one party that can never go on is enough; a party that only waits for the outside is not."""
    outside: Fact | None = None
    """What else may end the wait, and cannot be read."""
    is_named: bool = False
    """The wait itself says who the parties are, as a lock does of its holder."""
    objection: Objection | None = None


@dataclass(frozen=True)
class Anyone(Node):
    """Every thread and task of a process. As one node, it keeps the edges linear in the number of waiters."""

    proc: ProcessNode
    unsearched_only: bool = False
    """Leaves out the threads whose code was searched for what it can wake."""
    messages_count: bool = False
    """The waiter reads what the process prints, so a thread that only logs can wake it too."""


@dataclass(frozen=True)
class Entries(Node):
    """The main thread of each of the job's ranks or programs."""


def party_unseen(thread: ThreadNode) -> Wakers:
    return Wakers(objection=Objection("read", fact("objection.party_unseen", who=thread), about=thread))


def anyone_in(procs: Iterable[ProcessNode], messages_count: bool = False) -> tuple[Anyone, ...]:
    """Return the nodes for these processes and all below them, less the libraries' helpers."""
    trees = (member for proc in procs for member in (proc, *proc.descendants()))
    needed = (proc for proc in dict.fromkeys(trees) if "helper" not in proc.roles)
    return tuple(Anyone(proc, messages_count=messages_count) for proc in needed)


def is_quiet(thread: ThreadNode) -> bool:
    """Return whether a thread has not run, and only another thread or process of the job can wake it."""
    if not progress.has_not_run(thread) or serving.listens(thread):
        return False
    if thread.mechanism == "idle" and thread.wait.stack:
        return True
    if thread.is_between_tasks:
        # asyncio's loop always watches one socket, on which other threads wake it.
        return thread.wait.timed is False and len(thread.wait.files) <= 1
    call = thread.wait.sample.call
    return call is not None and call.name == "futex" and call.timed is False


def _can_only_tick(job: Job, node: Anyone, thread: ThreadNode) -> bool:
    if progress.only_logs(thread) and not node.messages_count:
        return True
    # The previous timer has fired, and the wait goes on.
    if activity.is_a_renewed_timer(thread):
        return True
    return thread.may_be_working and activity.was_a_bystander(job, thread)


def _unread(proc: ProcessNode) -> Objection | None:
    if objection := stillness.unread_process(proc):
        return objection
    if proc.coverage.gaps:
        return Objection("read", fact("objection.read_in_part", who=proc))
    return next(map(stillness.unread, filter(stillness.lacks_its_stack, proc.threads)), None)


def _at_work(proc: ProcessNode, others: list[ThreadNode]) -> Objection | None:
    """Return an objection if a thread that is not followed any further is seen to work."""
    if worker := next((thread for thread in others if thread.is_working and activity.is_a_frameworks(thread)), None):
        return stillness.at_work(worker)
    # A worker or a server with short tasks is nearly always caught between two tasks.
    between = [thread for thread in proc.threads if thread.mechanism in ("idle", "event_loop", "unseen")]
    between = [thread for thread in between if not thread.roles & {"service", "background"}]
    if sum(thread.share("cpu_s") or 0 for thread in between) >= thresholds.POOL_BUSY_SHARE:
        return stillness.at_work(max(between, key=lambda thread: thread.share("cpu_s") or 0))
    if proc.record.python and proc.record.in_job and activity.threads_come_and_go(proc):
        return Objection("still", fact("objection.threads_come_and_go"))
    return None


def of_anyone(job: Job, node: Anyone) -> Wakers:
    proc = node.proc
    if proc.main.has("halted"):
        return Wakers((proc.main,))
    parties = [thread for thread in activity.activities(proc) if not _can_only_tick(job, node, thread)]
    if node.unsearched_only:
        # A pool's thread has other work queued, whose code was not searched.
        parties = [thread for thread in parties if thread.wait.sample.serves is None or "executor" in thread.roles]
    others = [thread for thread in set(proc.threads).difference(parties) if thread.present]
    others.sort(key=lambda thread: thread.record.tid or 0)
    objection = _unread(proc) or _at_work(proc, others)
    outside = None if all(map(is_quiet, others)) else fact("outside.other_threads", who=proc)
    return Wakers(tuple(parties), outside=outside, objection=objection)
