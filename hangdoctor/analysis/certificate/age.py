"""The premise `old enough`: for how long a stall is known to have lasted."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate import activity, timers
from hangdoctor.analysis.certificate.stall import Stall
from hangdoctor.analysis.certificate.terms import Objection
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, Node, RecordedGroup, TaskNode, ThreadNode
from hangdoctor.knowledge import thresholds


def _still_s(job: Job, thread: ThreadNode) -> float | None:
    """Return how long a thread has been still by the kernel, its socket or its records. None if it wakes or spins."""
    files = thread.wait.files if thread.mechanism == "socket" else ()
    if silences_s := [file.socket.silent_s for file in files if file.socket and file.socket.silent_s]:
        return min(silences_s)
    rank = job.recorded.get(thread.proc)
    last_call = rank.calls[-1] if rank and rank.pending and rank.calls else None
    if thread.has("communicates") and last_call and last_call.age_s:
        return last_call.age_s
    if isinstance(thread, TaskNode):
        thread = thread.loop
    wakes = thread.wait.timed and thread.has("rearms") and not thread.has("halted")
    return thread.wait.sample.asleep_s if progress.has_not_run(thread) and not wakes else None


def _may_have_just_begun(stall: Stall, thread: ThreadNode) -> bool:
    """Return whether a wait of unknown age may be what holds the others up, and not only pass the wait on."""
    if not thread.proc.record.in_job and not progress.runs_user_code(thread):
        return False
    wakers = stall.wakers[thread]
    if thread.has("communicates"):
        # Where every rank has come, the ranks' own waits are the end of the chain.
        return any(stall.wakers[node].outside for node in (thread, *wakers.parties))
    return not wakers.is_named


def watched_s(job: Job) -> float:
    """Return for how long the job was seen to be still, by these samples or by a watchdog."""
    known = [job.window_s, job.capture.silence.seconds if job.capture.silence else None]
    if (history := job.capture.history) and history.longest_pause_s is not None and history.step:
        known.append(history.stood_s)
    return max(filter(None, known), default=0)


def stalled_s(job: Job, stall: Stall, witnesses: list[Node]) -> float:
    """Return the age of the stall, which is as young as the youngest wait that it rests on."""
    ages: list[float] = []
    for node in witnesses:
        if isinstance(node, RecordedGroup):
            # Until the ranks' newest call was made, the job was still moving.
            if pending_s := min((call.age_s or 0 for rank in node.calls for call in rank.calls[-1:]), default=0):
                ages.append(pending_s)
        elif isinstance(node, ThreadNode) and node.mechanism != "idle" and not activity.only_keeps_alive(node):
            if (still_s := _still_s(job, node)) is not None:
                ages.append(still_s)
            elif _may_have_just_begun(stall, node):
                ages.append(0)
    return max(min(ages, default=0), watched_s(job))


def youngest_wait_s(job: Job, threads: list[ThreadNode]) -> float:
    """Return for how long all these threads have been still. One that wakes has been so only while it was watched."""
    waiting = (thread for thread in threads if thread.mechanism != "idle" and not activity.only_keeps_alive(thread))
    return max(min((_still_s(job, thread) or 0 for thread in waiting), default=0), watched_s(job))


def unread_timer(witnesses: list[Node], age_s: float) -> Objection | None:
    """Return an objection while an alarm or a timeout of unknown length may still fire within a minute."""
    left_s = thresholds.LONG_STALL_S + thresholds.TIMER_LAG_S - age_s
    if left_s <= 0:
        return None
    for thread in witnesses:
        if not isinstance(thread, ThreadNode) or thread.has("halted"):
            continue
        if timers.may_have_an_alarm(thread):
            reason = fact("objection.alarm", who=thread.proc)
        elif timers.has_unread_timeout(thread) and thread.proc.record.in_job:
            reason = fact("objection.timeout_unread", who=thread)
        else:
            continue
        return Objection("no way out", reason, fact("next.await_timer"), due_s=left_s, is_timer=True)
    return None


def too_young(job: Job, age_s: float) -> Objection | None:
    """Return an objection if an open stall is younger than the timeout."""
    timeout_s = job.capture.timeout_s
    # A watchdog has waited out the timeout, unless it asks about one process of a job that goes on.
    has_waited = job.capture.history is not None and job.capture.history.trigger != "member"
    if has_waited or age_s >= timeout_s:
        return None
    reason = fact("objection.young", age_s=age_s, timeout_s=timeout_s)
    return Objection("old enough", reason, fact("next.watch_on", timeout_s=timeout_s), due_s=timeout_s - age_s)
