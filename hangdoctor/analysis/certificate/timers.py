"""The timers that may end a thread's wait: its own timeout or sleep, its event loop's, and an alarm."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.certificate import activity
from hangdoctor.analysis.certificate.terms import Claim, Objection
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import far_ends, holds_far_end
from hangdoctor.analysis.progress import traffic
from hangdoctor.analysis.progress.loops import is_called_by_the_user
from hangdoctor.analysis.progress.timeouts import is_rearmed, sample_times, time_left_s
from hangdoctor.knowledge import thresholds

# An event loop's timeout is rounded up to a millisecond, and its tasks are read a moment after it.
_SAME_TIMER_S = 0.5
# These libraries ask the kernel for short waits of their own, but return to the job at the timeout that it gave.
_RETURN_AT_TIMEOUT = ("cluster", "reply", "futex")
_READS_A_PIPE = ("pipe_read", "prompt")
# A socket is left out: what a loop does after a peer's timeout is to connect or ask again.
_AWAITS_A_COMMAND = ("queue", "channel", *_READS_A_PIPE)


def _waits_again_by_itself(thread: ThreadNode) -> bool:
    """Return whether a thread's library is known to do nothing at a timeout but wait again, or end the job."""
    return thread.has("rearms") and thread.mechanism not in ("futex", "unseen")


def _has_fired(thread: ThreadNode) -> bool:
    """Return whether the timer of a thread's wait was seen to fire. The premise `still` asks what came of that."""
    if thread.motion == "repeating" and thread.wait.sample.runs is None:
        return True
    if len({wait.sample.runs for wait in thread.waits}) < 2:
        return False
    watched_s, left_s = thread.proc.watched_s or 0, time_left_s(thread.wait)
    if left_s is None or left_s <= watched_s:
        return True
    times = sample_times(thread)
    same_place = (wait for wait in thread.waits[:-1] if wait.stack == thread.wait.stack and wait.timed)
    deadlines = ((times.get(wait.sample.index) or 0) + (time_left_s(wait) or 0) for wait in same_place)
    return any(deadline <= max(at_s or 0 for at_s in times.values()) for deadline in deadlines)


def _horizon_s(job: Job, thread: ThreadNode) -> float:
    """Return how soon a timer must fire to be awaited. For `attach` the minute runs from its first sample."""
    spent_s = 0 if job.capture.history else thread.proc.watched_s or 0
    return max(thresholds.LONG_STALL_S - spent_s, thresholds.LAST_MOMENT_S)


def _awaited(thread: ThreadNode, key: str, left_s: float) -> Objection:
    reason = fact(key, who=thread, left_s=left_s)
    return Objection("no way out", reason, fact("next.await_timer"), thread, due_s=left_s, is_timer=True)


def _long_pause(thread: ThreadNode, key: str, left_s: float) -> Objection:
    """Return the objection of a timer that is too far off to be awaited."""
    reason = fact(key, who=thread, left_s=left_s)
    return Objection("no way out", reason, fact("next.after_pause", left_s=left_s), thread, due_s=left_s)


def _polls(thread: ThreadNode) -> bool:
    """Return whether a thread's pause is part of a loop that only waits, and is not the job's own pause."""
    if (loop := progress.enclosing_loop(thread)) is None:
        return False
    if "exiting" in thread.proc.main.roles and (loop.is_endless or loop.source.until_stopped):
        return True
    if thread.has("event") and loop.source.retries and is_rearmed(thread):
        return True
    if not loop.only_waits or loop.may_be_reentered:
        return False
    awaits_something = loop.fails or bool(loop.parties) or "outside" in loop.tested
    counts = loop.source.kind == "for" or loop.source.assigns
    return awaits_something or loop.is_endless or not counts


def _given_timeout(job: Job, thread: ThreadNode) -> Objection | None:
    """Return an objection while the timeout that the job gave to a library that polls may yet pass."""
    given_s, watched_s = thread.wait.sample.timeout_s, thread.proc.watched_s or 0
    if given_s is None or not watched_s < given_s <= thresholds.LONG_STALL_S:
        return None
    if thread.has("rearms") and thread.mechanism not in _RETURN_AT_TIMEOUT:
        return None
    asked_of_kernel_s = (time_left_s(thread.wait) or 0) + (thread.wait.sample.asleep_s or 0)
    if asked_of_kernel_s > given_s - _SAME_TIMER_S:
        return None
    return _awaited(thread, "objection.timeout_at_latest", given_s - watched_s)


def _next_callback_s(loop: ThreadNode, within_s: float) -> float | None:
    """Return when an event loop's next timer fires, if it is new, near enough, and no task's, as with call_later()."""
    select = loop.last_read_wait
    left_s = time_left_s(select)
    if not select.timed or left_s is None:
        return None
    if left_s > within_s or _has_fired(loop):
        return None
    timed = (task for task in loop.proc.task_at.values() if task.loop is loop and task.wait.timed)
    is_a_tasks = any((time_left_s(task.wait) or 0) < left_s + _SAME_TIMER_S for task in timed)
    return None if is_a_tasks else left_s


def _callback_timer(job: Job, loop: ThreadNode) -> Objection | None:
    left_s = _next_callback_s(loop, _horizon_s(job, loop))
    return None if left_s is None else _awaited(loop, "objection.loop_timer", left_s)


def _paced_by_a_callback(task: TaskNode) -> Objection | None:
    """Return an objection if a distant callback may set what a task waits on, as a rate limiter's does.

    Where the loop has a connection or a child to wait for, that timer is more likely a library's timeout.
    """
    loop = task.loop
    if task.mechanism not in ("queue", "lock", "future"):
        return None
    if not all(holds_far_end(loop.proc, file) for file in loop.last_read_wait.files):
        return None
    left_s = _next_callback_s(loop, thresholds.LONGEST_PACE_S)
    return None if left_s is None else _long_pause(loop, "objection.loop_timer", left_s)


def _needs_its_loops_timers(task: TaskNode) -> bool:
    """Return whether a callback may end a task's wait. Only the holder releases a lock that is held."""
    is_held = task.awaits.subject in task.proc.task_holders
    return task.loop.is_between_tasks and not is_held


def may_have_an_alarm(thread: ThreadNode) -> bool:
    """Return whether a thread's process handles SIGALRM, or its code has set an alarm.

    With no handler, an alarm ends the process. Linux does not show another process's ITIMER_REAL.
    """
    lines = map(thread.proc.host.source, (*thread.wait.stack, *thread.proc.main.wait.stack))
    return thread.proc.catches_alarm or any(line and line.after_alarm for line in lines)


def _handler_may_work(thread: ThreadNode) -> bool:
    """Return whether a main thread shows signs that a handler of SIGALRM runs in it."""
    if thread is not thread.proc.main or not thread.proc.catches_alarm:
        return False
    if activity.only_keeps_alive(thread):
        return True
    loop = progress.enclosing_loop(thread)
    # A library's loop is not read, and may report at each timeout.
    logs = "message" in loop.effects if loop else bool(thread.wait.timed) and _has_fired(thread)
    return bool(traffic.written_bytes(thread)) and not logs


def _sleeps_until_an_alarm(thread: ThreadNode) -> bool:
    """Return whether a thread waits for nothing but a signal. An alarm is then its own pause, and no error path."""
    return thread.mechanism == "sleep" and thread.wait.timed is False and may_have_an_alarm(thread)


def has_unread_timeout(thread: ThreadNode) -> bool:
    """Return whether a thread's wait may have a timeout of unknown length, which was not seen to fire."""
    wait, loop = thread.wait, progress.enclosing_loop(thread)
    if loop and loop.source.has_deadline and wait.timed is not False:
        return True
    if isinstance(thread, TaskNode) and _needs_its_loops_timers(thread) and not thread.loop.last_read_wait.sample.call:
        return True
    if wait.sample.state != "S" or _waits_again_by_itself(thread) or activity.only_keeps_alive(thread):
        return False
    may_have_one = wait.sample.call is None if wait.timed is None else wait.timed
    return may_have_one and time_left_s(wait) is None and not _has_fired(thread)


def only_rearms(thread: ThreadNode) -> bool:
    """Return whether a thread's timer has fired, and its loop can never do more than set the timer again."""
    loop, line = progress.enclosing_loop(thread), thread.proc.host.source(thread.wait.place)
    if loop is None or line is None or not thread.wait.timed:
        return False
    may_give_up = loop.source.kind == "for" or loop.source.assigns or loop.source.has_deadline
    if may_give_up or loop.tested & {"outside", "unknown"}:
        return False
    return _has_fired(thread) and (loop.only_waits or line.rearmed)


def may_time_out(thread: ThreadNode) -> bool:
    """Return whether time alone may ever end a thread's wait."""
    if may_have_an_alarm(thread) or has_unread_timeout(thread):
        return True
    if thread.wait.sample.timeout_s and thread.mechanism in _RETURN_AT_TIMEOUT:
        return True
    return bool(thread.wait.timed) and not _waits_again_by_itself(thread) and not only_rearms(thread)


def waiters_left_s(job: Job, claim: Claim) -> float:
    """Return how long the chain's waiters go on waiting, before the first of them fails at its timeout."""
    pending = (group.calls[rank] for group in job.recorded_groups for rank in group.waiting)
    times_left_s = [call.timeout_s - (call.age_s or 0) for call in pending if call.timeout_s]
    for thread in claim.threads[:-1]:
        line, left_s = thread.proc.host.source(thread.wait.place), time_left_s(thread.wait)
        tries_again = line is None or line.loop is not None or _waits_again_by_itself(thread)
        if left_s and left_s > thresholds.LONG_STALL_S and not tries_again:
            times_left_s.append(left_s)
    return min(times_left_s, default=float("inf"))


def pending(job: Job, thread: ThreadNode, waiters_left_s: float) -> Objection | None:
    """Return an objection if a timer that has yet to be seen firing, or the job's own pause, will end the wait."""
    if isinstance(thread, TaskNode) and not thread.loop.is_between_tasks:
        # Its timers fire only once its loop runs again, and that is its waker.
        return None
    if _handler_may_work(thread):
        return Objection("no way out", fact("objection.alarm_handler", who=thread), about=thread)
    if _sleeps_until_an_alarm(thread):
        return Objection("no way out", fact("objection.alarm", who=thread.proc), about=thread)
    if thread.is_between_tasks:
        return _callback_timer(job, thread)
    if objection := _given_timeout(job, thread):
        return objection
    if isinstance(thread, TaskNode) and _needs_its_loops_timers(thread):
        objection = _callback_timer(job, thread.loop) or _paced_by_a_callback(thread)
    return _own_timer(job, thread, waiters_left_s) or objection


def _sets_the_pace(job: Job, thread: ThreadNode) -> bool:
    """Return whether a thread's pauses are the job's: it is a member, or writes to a pipe that a member reads.

    An outsider that sleeps with a lock which the job needs, or with its output unread, is a fault however it ends.
    """
    if thread.proc.record.in_job:
        return True
    readers = (reader for proc in job.members for reader in proc.threads if reader.mechanism in _READS_A_PIPE)
    return any(thread.proc in far_ends(reader.proc, file) for reader in readers for file in reader.wait.files)


def _works_at_its_timeout(thread: ThreadNode) -> bool:
    """Return whether the user's loop waits for a command only until its next round is due. Unread code may."""
    if thread.mechanism not in _AWAITS_A_COMMAND or not is_called_by_the_user(thread.wait):
        return False
    line = thread.proc.host.source(thread.wait.place)
    return line is None or line.works_at_timeout


def _own_timer(job: Job, thread: ThreadNode, waiters_left_s: float) -> Objection | None:
    left_s = time_left_s(thread.wait)
    may_be_timed = thread.may_time_out or (thread.wait.sample.call is None and thread.wait.timed is None)
    is_a_pause = thread.mechanism == "sleep" or thread.has("event")
    is_own_pause = is_a_pause and not _polls(thread)
    if is_own_pause and may_be_timed and left_s is None:
        return Objection("read", fact("objection.pause_unread", who=thread), about=thread)
    if left_s is None or _waits_again_by_itself(thread) or activity.only_keeps_alive(thread):
        return None
    if _has_fired(thread):
        return None
    if left_s <= _horizon_s(job, thread):
        return _awaited(thread, "objection.wakes" if is_a_pause else "objection.timeout", left_s)
    goes_on = is_own_pause or _works_at_its_timeout(thread)
    if goes_on and _sets_the_pace(job, thread) and left_s <= min(thresholds.LONGEST_PACE_S, waiters_left_s):
        return _long_pause(thread, "objection.pause" if is_own_pause else "objection.works_at_timeout", left_s)
    return None
