"""The wakers of a wait on a descriptor or a path: whoever has its other end, in the job or on this host."""

from collections.abc import Iterable

from hangdoctor.analysis.certificate.terms import Objection
from hangdoctor.analysis.certificate.wakers import processes
from hangdoctor.analysis.certificate.wakers.base import Anyone, Wakers, anyone_in, party_unseen
from hangdoctor.analysis.facts import fact
from hangdoctor.analysis.job import Job, ThreadNode
from hangdoctor.analysis.job.channels import far_ends, holds_far_end, is_accepted, socket_peer
from hangdoctor.analysis.parties import family, holders
from hangdoctor.model import OpenFile

_TIMER = "anon_inode:[timerfd]"


def other_ends(job: Job, thread: ThreadNode, files: Iterable[OpenFile]) -> tuple[Anyone, ...]:
    """Return the processes that have the other end of these pipes and sockets."""
    proc, call = thread.proc, thread.wait.sample.call
    writing = call is not None and call.writing
    ends: list[Anyone] = []
    for file in files:
        if file.kind not in ("pipe", "fifo", "socket"):
            continue
        if holds_far_end(proc, file, writing):
            ends.append(Anyone(proc))
        if file.socket and (peer := socket_peer(job, proc, file)):
            ends += anyone_in([peer])
        elif not file.socket:
            ends += (Anyone(peer, messages_count=not writing) for peer in far_ends(proc, file, writing))
    return tuple(dict.fromkeys(ends))


def of_pipe(job: Job, thread: ThreadNode) -> Wakers:
    if not thread.wait.files:
        return Wakers(processes.relatives(thread.proc), outside=fact("outside.pipe"))
    ends = other_ends(job, thread, thread.wait.files)
    has_others = any(end.proc is not thread.proc for end in ends)
    # Anybody may open a named pipe.
    is_known = has_others and thread.wait.files[0].kind == "pipe"
    return Wakers(ends, outside=None if is_known else fact("outside.pipe"))


def of_socket(job: Job, thread: ThreadNode) -> Wakers:
    """Return a socket's peer. The wait is open unless the peer cannot run, since SO_RCVTIMEO cannot be read."""
    if not thread.wait.files:
        return of_message(job, thread)
    ends = other_ends(job, thread, thread.wait.files)
    is_final = bool(ends) and all(end.proc.main.has("halted") for end in ends)
    return Wakers(ends, outside=None if is_final else fact("outside.peer"))


def of_message(job: Job, thread: ThreadNode) -> Wakers:
    """Return every process to which a thread's process is connected, since a library's own thread holds the socket."""
    proc = thread.proc
    outgoing = (file for file in proc.record.files if file.socket and not is_accepted(proc, file))
    peers = [*family.connected(job, proc), *filter(None, (socket_peer(job, proc, file) for file in outgoing))]
    unread = family.unread_processes(job)
    parties = (*anyone_in([*family.live_children(proc), *unread]), *map(Anyone, dict.fromkeys(peers)))
    return Wakers(parties, outside=fact("outside.peer"))


def of_event_loop(job: Job, thread: ThreadNode) -> Wakers:
    """Return the wakers of a poll on several descriptors, or of an event loop whose tasks were not read."""
    files = thread.wait.files
    has_a_peer = any(file.kind == "pipe" or (file.socket and file.socket.peer) for file in files)
    is_stranded = thread.wait.timed is False and "event_loop" in thread.roles
    # A timer's descriptor has no peer, and when it fires was not read.
    has_a_timer = any(file.path == _TIMER for file in files)
    has_a_peer = has_a_peer or (holders.selects_by_itself(thread) and not has_a_timer)
    listens = any(file.socket and file.socket.local for file in files)
    is_understood = has_a_peer or is_stranded or listens
    if thread.proc.record.in_job and not is_understood:
        return party_unseen(thread)
    return Wakers((*other_ends(job, thread, files), *anyone_in([thread.proc])), outside=fact("outside.peer"))


def of_storage(job: Job, thread: ThreadNode) -> Wakers:
    if thread.has("named_pipe"):
        return Wakers(processes.relatives(thread.proc), outside=fact("outside.pipe"))
    return Wakers(other_ends(job, thread, thread.wait.files), outside=fact("outside.storage"))


def of_prompt(job: Job, thread: ThreadNode) -> Wakers:
    return Wakers(other_ends(job, thread, thread.wait.files), outside=fact("outside.keyboard"))


def of_file_lock(job: Job, thread: ThreadNode) -> Wakers:
    proc, file = thread.proc, holders.awaited_file(thread)
    holding = holders.file_holders(proc, file) if file else []
    if not holding:
        if unread := [neighbour for neighbour in proc.host.procs if neighbour.coverage.gaps]:
            return Wakers(objection=Objection("read", fact("objection.read_in_part", who=unread[0])))
        return Wakers((Anyone(proc),), outside=fact("outside.file_lock"))
    if all(holder.main.has("halted") for holder in holding):
        return Wakers(tuple(holder.main for holder in holding), is_named=True)
    return Wakers(anyone_in(holding), outside=fact("outside.file_lock"))
