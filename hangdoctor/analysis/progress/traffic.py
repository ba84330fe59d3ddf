"""Bytes that a thread moves, and wake-ups that show it being fed."""

from collections.abc import Iterable
from itertools import pairwise

from hangdoctor.analysis.job import ProcessNode, ThreadNode, Wait
from hangdoctor.knowledge import thresholds

_LEAST_FEEDS = 3


def growth(counts: Iterable[int | None]) -> int:
    known = [count for count in counts if count is not None]
    return sum(max(0, after - before) for before, after in pairwise(known))


def heartbeat_bytes(proc: ProcessNode) -> float:
    """The most that heartbeats and messages move in the window. More is a transfer."""
    return thresholds.TRANSFER_BYTES_PER_S * (proc.watched_s or 1)


def file_bytes(thread: ThreadNode) -> int:
    return growth(sample.io_bytes for sample in thread.record.samples)


def written_bytes(thread: ThreadNode) -> int:
    return growth(sample.written_bytes for sample in thread.record.samples)


def socket_bytes(thread: ThreadNode) -> int:
    by_socket: dict[int | None, list[int | None]] = {}
    for wait in thread.waits:
        for file in wait.files if wait.mechanism in ("socket", "event_loop") else ():
            if file.socket and file.socket.received is not None:
                by_socket.setdefault(file.inode, []).append(file.socket.received + (file.socket.sent or 0))
    return sum(map(growth, by_socket.values()))


def new_log_lines(proc: ProcessNode) -> list[str]:
    logs = (log for log in proc.host.snapshot.logs if proc.record.pid in log.pids and log.new_lines)
    return [line for log in logs for line in log.lines[-(log.new_lines or 0) :]]


def _wakes_only_if_fed(wait: Wait) -> bool:
    call = wait.sample.call
    if call is None or not wait.has("fed"):
        return False
    if wait.mechanism == "sleep":
        return call.timed is False
    return not call.timed or (call.expires_s or 0) > thresholds.LONG_STALL_S


def is_fed(thread: ThreadNode) -> bool:
    waits = list(filter(_wakes_only_if_fed, thread.waits))
    rounds = sum(before.sample.runs != after.sample.runs for before, after in pairwise(waits))
    return rounds >= _LEAST_FEEDS and _wakes_only_if_fed(thread.wait) and "exiting" not in thread.roles
