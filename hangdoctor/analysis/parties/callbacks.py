"""Waits beside code that is on no stack until there is work: a signal's handler, or a subscriber's callback."""

import re
from itertools import takewhile

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import TaskNode, ThreadNode
from hangdoctor.analysis.job.channels import holds_far_end, is_accepted
from hangdoctor.analysis.parties import consumers, family, holders, standby
from hangdoctor.knowledge.names import STOP_FLAG
from hangdoctor.knowledge.paths import owner, package_of

# Nothing else has a future that is awaited where it is made. One with a name such as `stop` is no result either.
_PARKS_ON_A_FUTURE = re.compile(rf"await [\w.()]*(future\(\)|{STOP_FLAG.pattern})", re.I)
# Only the code counts, because a bundle has no comments.
_AWAITS_A_STOP_FLAG = re.compile(rf"^[^#]*({STOP_FLAG.pattern})", re.I)
_RUNS_FOR_EVER = re.compile(r"\.run_forever\(\)")
# These frameworks start the user's main function, and give it no work of theirs.
_ONLY_CALL_MAIN = frozenset({"click", "hydra", "typer", "uvloop"})


def _may_stand_on(thread: ThreadNode, code: re.Pattern[str]) -> bool:
    """Return whether a thread's line has this code. A line that was not read may."""
    line = thread.proc.host.source(thread.wait.place)
    return line is None or line.text is None or bool(code.search(line.text))


def _waits_for_its_own_process(thread: ThreadNode) -> bool:
    """Return whether the user's code waits on a queue, an event, or a pipe whose other end is in the same process."""
    files = thread.wait.files
    has_both_ends = bool(files) and all(holds_far_end(thread.proc, file) for file in files)
    reads_its_own_pipe = thread.mechanism in ("pipe_read", "socket") and has_both_ends
    return (thread.mechanism == "queue" or reads_its_own_pipe) and consumers.waits_directly(thread)


def _takes_what_is_handed_in(thread: ThreadNode) -> bool:
    has_an_item = thread.wait.operation == "put"
    return not has_an_item and _waits_for_its_own_process(thread) and consumers.is_at_its_input(thread)


def _has_parked(thread: ThreadNode) -> bool:
    """Return whether the user's code waits once, for an event or a future that no thread or task is seen to set."""
    if any(line and line.loop for line in consumers.own_lines(thread)) or not consumers.waits_directly(thread):
        return False
    if thread.mechanism == "future":
        return _may_stand_on(thread, _PARKS_ON_A_FUTURE)
    address, _ = holders.awaited_object(thread)
    peers = (peer for peer in (*thread.proc.searched_threads, *thread.proc.typical_tasks) if peer is not thread)
    return thread.has("event") and not any(address in peer.serves for peer in peers)


def _may_own_the_handler(thread: ThreadNode) -> bool:
    """Return whether a signal's handler may be the waiter's own. A framework that calls the waiter has its own too."""
    files = (frame.file or "" for frame in thread.wait.stack)
    frameworks = {package_of(file) for file in files if owner(file) == "framework"}
    return frameworks <= _ONLY_CALL_MAIN and not family.has_a_failure(thread.proc)


def may_take_signals(thread: ThreadNode) -> bool:
    """Return whether a loop's next input may come from a signal's handler."""
    return thread.proc.catches_user_signal and _takes_what_is_handed_in(thread) and _may_own_the_handler(thread)


def may_await_its_stop(thread: ThreadNode) -> bool:
    """Return whether a thread has parked on a flag such as `stop`, in a process that handles a signal to stop.

    The handler alone shows nothing, since many training scripts have one that saves a checkpoint.
    """
    if not (thread.proc.survives_term or thread.proc.catches_user_signal):
        return False
    return _has_parked(thread) and _may_stand_on(thread, _AWAITS_A_STOP_FLAG) and _may_own_the_handler(thread)


def _is_a_packages_reader(thread: ThreadNode) -> bool:
    """Return whether a package has started a thread or task to read its own connection.

    One that uploads, and awaits the reply, does so through a library for HTTP.
    """
    files = [frame.file or "" for frame in thread.wait.stack]
    packages = [package_of(file) for file in files if owner(file) == "package"]
    if not packages or progress.runs_user_code(thread) or thread.roles & {"executor", "background"}:
        return False
    through = takewhile(lambda file: package_of(file) != packages[-1], files)
    return consumers.reads_messages(thread, through)


def may_call_back(thread: ThreadNode) -> bool:
    """Return whether an event loop, or a package's thread or task, listens to a server for whatever it may send."""
    is_an_event_loop = thread.mechanism == "event_loop" and "event_loop" in thread.roles
    if not (is_an_event_loop or _is_a_packages_reader(thread)):
        return False
    sockets = (file for file in thread.wait.files if file.socket)
    is_a_client = any(not (is_accepted(thread.proc, file) or holds_far_end(thread.proc, file)) for file in sockets)
    return is_a_client and consumers.only_listens(thread.wait)


def needs_no_result(thread: ThreadNode) -> bool:
    """Return whether a thread only keeps its process alive, or takes whatever a callback may hand in."""
    if thread.mechanism == "event_loop":
        return _may_stand_on(thread, _RUNS_FOR_EVER) and not any(map(progress.runs_user_code, thread.proc.tasks))
    if "message_reader" in thread.roles:
        return consumers.is_at_its_input(thread)
    if isinstance(thread, TaskNode) and not progress.runs_user_code(thread):
        # A package makes such a task to take the next message from its own queue.
        return thread.mechanism == "queue"
    if not consumers.waits_directly(thread):
        return "exiting" in thread.roles and thread.mechanism == "join"
    if thread.mechanism in ("join", "child"):
        return True
    if thread.mechanism == "sleep":
        return standby.may_be_parked(thread)
    if thread.mechanism == "channel":
        return thread.wait.operation != "put" and consumers.is_at_its_input(thread)
    return _has_parked(thread) or _takes_what_is_handed_in(thread)
