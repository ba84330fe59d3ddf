"""Waits for a thread, task or child to end, as in the shutdown of a process whose main code has ended."""

from dataclasses import replace

from hangdoctor.analysis import progress
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, TaskNode, ThreadNode
from hangdoctor.analysis.needs import Edge, End, Need, Ranking
from hangdoctor.analysis.parties import family, holders
from hangdoctor.analysis.resolve import base, candidates
from hangdoctor.analysis.resolve.base import guesses, resolves, stuck, unclear, unexplained
from hangdoctor.analysis.resolve.threads import tasks


def _ends_by_itself(thread: ThreadNode) -> bool:
    """Return whether a thread only pauses, and not in a loop that must be told to stop."""
    is_still = thread.proc.coverage.clock and thread.motion == "still"
    if not (is_still and progress.pauses(thread) and thread.may_time_out):
        return False
    if (loop := progress.enclosing_loop(thread)) is None:
        return progress.wakes_soon(thread)
    return not (loop.runs_until_told or (loop.only_waits and not loop.source.assigns))


def _exit_blocked(ranking: Ranking, key: str, thread: ThreadNode, awaited: ThreadNode) -> End:
    failure = family.logged_failure(thread.proc, family.TRACEBACK)
    return End(ranking, "exit_blocked", fact(key, who=thread, other=awaited), blame=awaited, seen=failure)


def _blocked_by(thread: ThreadNode, awaited: ThreadNode) -> End | None:
    """Return the end of an exiting thread's wait for a thread that neither works nor will end by itself."""
    if "exiting" not in thread.roles or awaited.may_be_working or _ends_by_itself(awaited):
        return None
    return _exit_blocked(Ranking.STUCK, "end.exit_awaits", thread, awaited)


def _outlived_by(thread: ThreadNode, awaited: ThreadNode) -> End | None:
    """Return the end of a wait for a thread that loops until told to stop: a monitor, or a worker left to run."""
    loop = progress.enclosing_loop(awaited) if awaited.may_be_working and progress.pauses(awaited) else None
    if not (loop and loop.runs_until_told):
        return None
    if thread.proc.record.main_raised:
        return _exit_blocked(Ranking.STUCK, "end.exit_awaits", thread, awaited)
    end = _exit_blocked(Ranking.UNCLEAR, "end.outlived", thread, awaited)
    return end if end.seen or progress.is_heartbeat(awaited) else None


def _blocked_in_join(thread: ThreadNode, joined: list[ThreadNode]) -> End | None:
    """Return the end of an exiting thread's join, where following the joined threads would explain no more."""
    if "exiting" not in thread.roles:
        return None
    if not joined:
        return stuck(thread, "exit_blocked", "end.exit_awaits_a_thread", inferred=fact("why.thread_unseen"))
    # A paste does not show a sleep, which has no frame.
    may_all_sleep = not thread.proc.coverage.threads and all(awaited.mechanism == "unseen" for awaited in joined)
    if may_all_sleep and (blocked := _blocked_by(thread, joined[0])):
        return blocked
    ends = [_outlived_by(thread, awaited) for awaited in joined]
    return ends[0] if all(ends) else None


def _joined_tasks(waiter: TaskNode) -> Need:
    awaited = tasks.living(waiter, waiter.awaits.tasks or waiter.awaits.started)
    if server := next((task for task in awaited if task.has("listens")), None):
        return Need(base.awaits_request(server))
    edges = tuple(map(Edge, list(filter(tasks.may_do_work, awaited)) or awaited))
    edges += tuple(Edge(thread, relation=fact("relation.future")) for thread in tasks.running_threads(waiter))
    edges = edges or guesses(tasks.own_tasks(waiter), "firm", "inferred.may_be_awaited")
    return Need(unexplained(waiter, "why.task_unseen"), edges)


def _started_thread(starter: ThreadNode) -> Need:
    """Return the need of Thread.start(), which returns once the new thread has said that it runs."""
    if started := holders.joined_threads(starter):
        return base.waits_for("relation.waits", *started)
    if not starter.proc.coverage.threads:
        return Need(unexplained(starter, "why.thread_unseen"))
    # A new thread has no frame until it has the GIL.
    new = (thread for thread in starter.proc.threads if thread.mechanism == "gil" and not thread.wait.stack)
    end = base.starved(starter, "inferred.never_started")
    return Need(
        replace(end, reason=fact("end.never_started", who=starter)), guesses(new, "firm", "inferred.may_be_awaited")
    )


@resolves("join")
def join(job: Job, thread: ThreadNode) -> Need:
    if isinstance(thread, TaskNode):
        return _joined_tasks(thread)
    if thread.has("starts"):
        return _started_thread(thread)
    named = holders.joined_threads(thread)
    joined = named or candidates.other_threads(thread)
    if not named and any((frame.file or "").endswith("futures/thread.py") for frame in thread.wait.stack[:3]):
        joined = [worker for worker in joined if "executor" in worker.roles] or joined
    if blocked := _blocked_in_join(thread, joined):
        return Need(blocked)
    edges = []
    for edge in tuple(map(Edge, named)) or guesses(joined, "firm", "inferred.may_be_joined"):
        assert isinstance(edge.target, ThreadNode)
        edges.append(edge._replace(end_if_target_idles=_blocked_by(thread, edge.target)))
    return Need(unexplained(thread, "why.thread_unseen"), tuple(edges))


@resolves("child")
def child(job: Job, thread: ThreadNode) -> Need:
    children, awaited = family.live_children(thread.proc), holders.awaited_children(thread)
    why = None if awaited or len(children) == 1 else fact("inferred.any_child")
    edges = tuple(
        Edge(proc.main, "firm", why, end_if_target_idles=_blocked_by(thread, proc.main))
        for proc in dict.fromkeys(awaited or children)
    )
    if "exiting" in thread.roles:
        return Need(stuck(thread, "exit_blocked", "end.exit_awaits_a_child", inferred=fact("why.child_unseen")), edges)
    return Need(unclear(fact("end.child_unseen", who=thread)), edges)
