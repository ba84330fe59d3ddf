"""Bytes that a thread moves, and wake-ups that show it being fed."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.job.channels import is_listener
from hangdoctor.analysis.job.results import Wait
from hangdoctor.analysis.progress.timeouts import is_rearmed
from hangdoctor.knowledge import thresholds
from hangdoctor.knowledge.ranks import standard
from hangdoctor.model import Socket

_LEAST_FEEDS = 3


def _growth(counts: Iterable[int | None]) -> int:
    known = [count for count in counts if count is not None]
    return sum(max(0, after - before) for before, after in pairwise(known))


def heartbeat_bytes(proc: ProcessNode) -> float:
    """Return the most bytes that heartbeats and messages move in the window. More is a transfer."""
    return thresholds.TRANSFER_BYTES_PER_S * (proc.watched_s or 1)


def _store_ports(proc: ProcessNode) -> set[int | None]:
    waits = (wait for thread in proc.threads if "store" in thread.roles for wait in thread.waits)
    ports = {file.socket.local_port for wait in waits for file in wait.files if file.socket}
    named = proc.variables.get(standard().port, "")
    return ports | {int(named) if named.isdecimal() else None}


def bytes_from_peers(proc: ProcessNode) -> int:
    """Return the bytes that a process received, if heartbeats cannot explain them. Rank 0 often hosts the store."""
    samples, seconds = proc.record.samples, proc.watched_s or 1
    arrived = _growth(sample.socket_bytes for sample in samples)
    if arrived <= heartbeat_bytes(proc):
        return 0
    to_store = sum(_growth(sample.served_bytes.get(port or 0) for sample in samples) for port in _store_ports(proc))
    store_heartbeats = min(to_store, thresholds.STORE_HEARTBEATS_BYTES_PER_S * seconds)
    # Where neither a thread nor a port identifies the store, every connection is allowed its heartbeats.
    connections = sum(bool(file.socket and file.socket.peer) for file in proc.record.files)
    arrived -= int(store_heartbeats or connections * thresholds.HEARTBEAT_BYTES_PER_S * seconds)
    return arrived if arrived > heartbeat_bytes(proc) else 0


def passes_messages(proc: ProcessNode) -> bool:
    """Return whether a process's shared memory changes. The first sample may be from just before a stall."""
    return len({sample.segment_digest for sample in proc.record.samples[1:]} - {None}) > 1


def file_bytes(thread: ThreadNode) -> int:
    return _growth(sample.io_bytes for sample in thread.record.samples)


def written_bytes(thread: ThreadNode) -> int:
    return _growth(sample.written_bytes for sample in thread.record.samples)


def _received_and_sent(thread: ThreadNode) -> Iterator[tuple[int, int]]:
    """Yield the bytes received and sent on each socket that a thread waited on."""
    by_inode: dict[int | None, list[Socket]] = {}
    for file in (file for wait in thread.waits if wait.mechanism in ("socket", "event_loop") for file in wait.files):
        if file.socket and file.socket.received is not None:
            by_inode.setdefault(file.inode, []).append(file.socket)
    for readings in by_inode.values():
        yield _growth(socket.received for socket in readings), _growth(socket.sent for socket in readings)


def socket_bytes(thread: ThreadNode) -> int:
    return sum(map(sum, _received_and_sent(thread)))


def downloads(thread: ThreadNode) -> bool:
    """Return whether a thread receives without sending. A poll would have to ask again."""
    return thread.mechanism == "socket" and any(got and not sent for got, sent in _received_and_sent(thread))


def streams_data(thread: ThreadNode) -> bool:
    """Return whether a thread reads or writes more than heartbeats explain."""
    return file_bytes(thread) + socket_bytes(thread) > heartbeat_bytes(thread.proc)


def may_be_probed(thread: ThreadNode) -> bool:
    """Return whether a thread is a server's event loop that moves no more bytes than health probes do."""
    files = thread.proc.record.files if thread.proc.coverage.lacks_calls else thread.wait.files
    return thread.mechanism == "event_loop" and any(map(is_listener, files)) and not streams_data(thread)


def new_log_lines(proc: ProcessNode) -> list[str]:
    logs = (log for log in proc.host.snapshot.logs if proc.record.pid in log.pids and log.new_lines)
    return [line for log in logs for line in log.lines[-(log.new_lines or 0) :]]


def _wakes_only_if_fed(wait: Wait) -> bool:
    call = wait.sample.call
    if call is None or not wait.has("fed") or wait.has("polls"):
        return False
    if wait.mechanism == "sleep":
        return call.timed is False
    return not call.timed or (call.expires_s or 0) > thresholds.LONG_STALL_S


def rearms_an_alarm(thread: ThreadNode) -> bool:
    """Return whether an alarm may end a main thread's wait, after which its loop only logs and waits again."""
    return thread is thread.proc.main and thread.proc.catches_alarm and is_rearmed(thread)


def is_fed(thread: ThreadNode) -> bool:
    """Return whether a thread keeps waking from a wait that ends only when it is given something."""
    if rearms_an_alarm(thread) or "exiting" in thread.roles or not _wakes_only_if_fed(thread.wait):
        return False
    waits = list(filter(_wakes_only_if_fed, thread.waits))
    wakeups = sum(before.sample.runs != after.sample.runs for before, after in pairwise(waits))
    # A thread that computes between its waits is caught in fewer of them.
    enough = 1 if (thread.share("cpu_s") or 0) >= thresholds.POOL_BUSY_SHARE and len(waits) > 1 else _LEAST_FEEDS
    return wakeups >= enough
