"""Threads that read whatever a connection or named pipe brings, where silence may mean that there is no news."""

from collections.abc import Iterable
from itertools import takewhile

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.channels import far_ends, holds_far_end
from hangdoctor.analysis.job.results import Wait
from hangdoctor.analysis.parties import serving
from hangdoctor.analysis.progress.loops import is_called_by_the_user, is_in_user_code
from hangdoctor.knowledge.calls import LISTS_FILES
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import SourceLine

# Through these files a program reads the socket itself, and not a protocol's reply.
_PLAIN = ("/socket.py", "/ssl.py", "/selectors.py", "/codecs.py", "/asyncio/streams.py", "/asyncio/selector_events.py")
_ANNOUNCED = "self.length"


def only_listens(wait: Wait) -> bool:
    """Return whether a wait reads a connection on which all that was sent has arrived, and no bytes are announced."""
    links = [file.socket for file in wait.files if file.socket]
    selects_sockets = wait.mechanism == "event_loop" and bool(links)
    if wait.mechanism != "socket" and not selects_sockets:
        return False
    # A connection that is still in its server's backlog has no inode at the far end.
    if any(link.state != "connected" or link.unsent or link.peer_inode == 0 for link in links):
        return False
    is_writing = wait.sample.call is not None and wait.sample.call.writing
    lengths = (value for value in wait.sample.values if value.name == _ANNOUNCED)
    of_a_library = (value for value in lengths if not is_in_user_code(wait.frame_at(value.depth)))
    return not is_writing and not any(value.number for value in of_a_library)


def _is_fed_by_the_job(thread: ThreadNode) -> bool:
    """Return whether the job itself should send what a thread reads. Its server may pass on work from outside."""
    proc, senders = thread.proc, []
    # A socket with no details, such as a netlink or raw one, has no known far end.
    for file in (file for file in thread.wait.files if file.socket):
        senders += far_ends(proc, file)
        if holds_far_end(proc, file):
            senders.append(proc)
    return any(sender.record.in_job and not any(map(serving.listens, sender.threads)) for sender in senders)


def _called_files(thread: ThreadNode) -> list[str]:
    """Return the files of the library frames through which the user's code makes its wait."""
    return [frame.file or "" for frame in takewhile(lambda frame: not is_in_user_code(frame), thread.wait.stack)]


def waits_directly(thread: ThreadNode) -> bool:
    """Return whether nothing but the standard library lies between the user's code and its wait."""
    return is_called_by_the_user(thread.wait) and all(owner(file) == "stdlib" for file in _called_files(thread))


def reads_messages(thread: ThreadNode, through: Iterable[str]) -> bool:
    """Return whether these files read a plain socket or a stream of messages. Any other library awaits a reply."""
    return "message_reader" in thread.roles or all(file.endswith(_PLAIN) for file in through)


def _is_in_a_task(line: SourceLine) -> bool:
    """Return whether a line works on one item of a `for` loop. The attempts of a retry are no items."""
    loop = line.loop
    return loop is not None and loop.kind == "for" and not (loop.retries or line.takes_input)


def own_lines(thread: ThreadNode) -> list[SourceLine | None]:
    return [thread.proc.host.source(frame) for frame in thread.wait.stack if is_in_user_code(frame)]


def is_at_its_input(thread: ThreadNode) -> bool:
    """Return whether the user's code waits where a loop takes its next input, with no work in hand."""
    lines = own_lines(thread)
    if any(map(_is_in_a_task, filter(None, lines))):
        return False
    # A line whose source was not read may be such a place.
    answers = (line.takes_input if line else True for line in lines)
    return next((answer for answer in answers if answer is not None), False)


def _goes_on_for_ever(line: SourceLine | None) -> bool:
    """Return whether a line is in a loop that no input ends. One whose source was not read may be."""
    if line is None:
        return True
    loop = line.loop
    return loop is not None and (loop.kind == "endless" or loop.until_stopped or loop.nested)


def awaits_the_next_file(thread: ThreadNode) -> bool:
    """Return whether a thread lists a folder until something comes, and an endless loop around that takes it."""
    if (loop := progress.enclosing_loop(thread)) is None or not any(map(LISTS_FILES.fullmatch, loop.source.tests)):
        return False
    callers = own_lines(thread)[1:]
    return loop.source.nested or any(line and line.takes_input and _goes_on_for_ever(line) for line in callers)


def _awaits_the_next_writer(thread: ThreadNode) -> bool:
    """Return whether the user's loop takes its input from a named pipe, which writers open as they please."""
    return waits_directly(thread) and is_at_its_input(thread) and any(map(_goes_on_for_ever, own_lines(thread)))


def _is_at_a_named_pipe(thread: ThreadNode) -> bool:
    """Return whether a thread opens a named pipe, or reads one to which no other process of the job writes."""
    if thread.mechanism != "pipe_read":
        return thread.has("named_pipe")
    pipes = [file for file in thread.wait.files if file.kind == "fifo"]
    writers = (writer for file in pipes for writer in far_ends(thread.proc, file))
    return bool(pipes) and not any(writer.record.in_job for writer in writers)


def _reads_a_device(thread: ThreadNode) -> bool:
    """Return whether a thread waits for a serial port, a camera or the like. CUDA polls its devices too."""
    has_a_device = any(file.kind in ("device", "terminal") for file in thread.wait.files)
    return has_a_device and thread.mechanism == "event_loop" and not thread.proc.uses_cuda


def _reads_a_managers_queue_over_tcp(thread: ThreadNode) -> bool:
    """Return whether other hosts can fill a manager's queue. A manager for the job alone listens on a Unix socket."""
    return thread.has("proxy") and any(file.socket and file.socket.protocol == "tcp" for file in thread.wait.files)


def reads_what_comes(thread: ThreadNode) -> bool:
    """Return whether the user's loop waits for its next input from outside the job."""
    if _is_at_a_named_pipe(thread):
        return _awaits_the_next_writer(thread)
    if _reads_a_device(thread) or _reads_a_managers_queue_over_tcp(thread):
        return is_at_its_input(thread)
    if not only_listens(thread.wait) or _is_fed_by_the_job(thread):
        return False
    return reads_messages(thread, _called_files(thread)) and is_at_its_input(thread)
