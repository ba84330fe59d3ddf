"""Waits beside code that is on no stack until there is work: a signal's handler, or a subscriber's callback."""

import re

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import holds_far_end, is_accepted
from hangdoctor.analysis.parties import consumers, family, holders

# Nothing else has a future that is awaited where it is made.
_AWAITS_A_NEW_FUTURE = re.compile(r"await .*(Future|create_future)\(\)$")
_RUNS_FOR_EVER = re.compile(r"\.run_forever\(\)$")


def _may_stand_on(thread: ThreadNode, code: re.Pattern[str]) -> bool:
    """Return whether a thread's line has this code. A line that was not read may."""
    line = thread.proc.host.source(thread.wait.place)
    return line is None or bool(code.search(line.text or ""))


def _waits_for_its_own_process(thread: ThreadNode) -> bool:
    """Return whether the user's code waits on a queue, an event, or a pipe whose other end is in the same process."""
    files = thread.wait.files
    has_both_ends = bool(files) and all(holds_far_end(thread.proc, file) for file in files)
    reads_its_own_pipe = thread.mechanism in ("pipe_read", "socket") and has_both_ends
    return (thread.mechanism == "queue" or reads_its_own_pipe) and consumers.waits_directly(thread)


def takes_what_is_handed_in(thread: ThreadNode) -> bool:
    """Return whether the user's loop waits for its next input from its own process."""
    has_an_item = thread.wait.operation == "put"
    return not has_an_item and _waits_for_its_own_process(thread) and consumers.is_at_its_input(thread)


def has_parked(thread: ThreadNode) -> bool:
    """Return whether the user's code waits once, for an event or a future that no thread or task is seen to set."""
    if any(line and line.loop for line in consumers.own_lines(thread)) or not consumers.waits_directly(thread):
        return False
    if thread.mechanism == "future":
        return _may_stand_on(thread, _AWAITS_A_NEW_FUTURE)
    address, _ = holders.awaited_object(thread)
    peers = (peer for peer in (*thread.proc.searched_threads, *thread.proc.typical_tasks) if peer is not thread)
    return thread.has("event") and not any(address in peer.serves for peer in peers)


def runs_only_callbacks(loop: ThreadNode) -> bool:
    """Return whether the user's code runs an event loop for ever, and has no task on it."""
    return _may_stand_on(loop, _RUNS_FOR_EVER) and not any(map(progress.runs_user_code, loop.proc.tasks))


def may_take_signals(thread: ThreadNode) -> bool:
    """Return whether a loop's next input may come from a signal's handler."""
    has_a_handler = any(sample.catches_user_signal for sample in thread.proc.record.samples[-1:])
    return has_a_handler and takes_what_is_handed_in(thread) and not family.has_a_failure(thread.proc)


def may_await_its_stop(thread: ThreadNode) -> bool:
    """Return whether a thread has parked in a process that handles a signal to stop."""
    latest = thread.proc.record.samples[-1:]
    has_a_handler = any(sample.survives_term or sample.catches_user_signal for sample in latest)
    return has_a_handler and has_parked(thread) and not family.has_a_failure(thread.proc)


def may_call_back(thread: ThreadNode) -> bool:
    """Return whether an event loop, or a package's thread or task, listens to a server for whatever it may send."""
    is_an_event_loop = thread.mechanism == "event_loop" and "event_loop" in thread.roles
    if "background" in thread.roles or (progress.runs_user_code(thread) and not is_an_event_loop):
        return False
    sockets = (file for file in thread.wait.files if file.socket)
    is_a_client = any(not (is_accepted(thread.proc, file) or holds_far_end(thread.proc, file)) for file in sockets)
    return is_a_client and consumers.only_listens(thread.wait)


def only_relays(thread: ThreadNode) -> bool:
    """Return whether a thread is a task that a package has made to take the next message from its own queue."""
    return isinstance(thread, TaskNode) and thread.mechanism == "queue" and not progress.runs_user_code(thread)
