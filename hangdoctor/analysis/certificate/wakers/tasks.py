"""The wakers of an asyncio task, and of the event loop that runs it."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate.wakers import files, processes, threads
from hangdoctor.analysis.certificate.wakers.base import Anyone, Wakers, anyone_in, is_quiet, party_unseen
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, Node, TaskNode, ThreadNode, few_of_each_kind
from hangdoctor.analysis.job.channels import is_accepted
from hangdoctor.analysis.parties import family, holders
from hangdoctor.analysis.topology.requests import delegates


def _peers_of_loop(job: Job, loop: ThreadNode) -> tuple[Node, ...]:
    """Return the processes whose messages the loop hands to callbacks, which may end any task's wait."""
    outgoing = (file for file in loop.wait.files if not is_accepted(loop.proc, file))
    return tuple(end for end in files.other_ends(job, loop, outgoing) if end.proc is not loop.proc)


def of_loop(job: Job, loop: ThreadNode) -> Wakers:
    tasks = [task for task in loop.proc.typical_tasks if task.loop is loop]
    if main := next((task for task in tasks if task.task.main and progress.runs_user_code(task)), None):
        return Wakers((main,))
    outside = None if is_quiet(loop) else fact("outside.event_loop")
    return Wakers((Anyone(loop.proc), *_peers_of_loop(job, loop)), outside=outside)


def of_handover(thread: ThreadNode) -> Wakers | None:
    """Return the task or event loop that alone can set what a thread waits on, if it was the same in every sample."""
    runner = holders.coroutine_runner(thread)
    handovers = {wait.sample.handover for wait in thread.waits} - {None}
    return Wakers((runner,), is_named=len(handovers) == 1) if runner else None


def _of_unnamed_party(job: Job, task: TaskNode) -> Wakers:
    """Return the wakers of a queue, an event, a plain future, or a lock that no task is seen to hold."""
    proc, address = task.proc, task.awaits.subject or task.awaits.future
    if task.awaits.pooled:
        return processes.of_cluster(job, task) if proc.record.pool else threads.of_future(job, task)
    is_searched_for = holders.is_searched_for(task)
    parties = threads.reaching(task, address).parties if address and is_searched_for else anyone_in([proc])
    peers = _peers_of_loop(job, task.loop)
    has_connections = peers or any(file.socket and file.socket.local for file in task.loop.wait.files)
    is_a_librarys_future = task.mechanism == "future" and not is_searched_for
    if is_a_librarys_future and not has_connections and not family.has_a_failure(proc):
        return party_unseen(task)
    return Wakers((*parties, *peers))


def of_task(job: Job, task: TaskNode) -> Wakers | None:
    """Return a task's wakers, or None where they are a thread's: for a socket, a pipe, a child or a sleep."""
    proc, loop = task.proc, task.loop
    if not loop.is_between_tasks:
        return Wakers((loop,), is_named=True)
    team = delegates(task)
    if task.mechanism == "lock" and (holding := proc.task_holders.get(task.awaits.subject or 0)):
        wakers = Wakers(tuple(few_of_each_kind(holding)))
    elif team and task.mechanism in ("join", "future", "idle"):
        tasks = [member for member in team if isinstance(member, TaskNode) and not progress.only_logs(member)]
        runners = [member for member in team if not isinstance(member, TaskNode)]
        wakers = Wakers((*few_of_each_kind(tasks), *runners))
    elif task.mechanism in ("lock", "queue", "future", "join"):
        wakers = _of_unnamed_party(job, task)
    else:
        return None
    # Whatever else runs on the loop can cancel the task.
    return wakers if is_quiet(loop) else wakers._replace(outside=fact("outside.event_loop"))
