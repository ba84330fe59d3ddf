"""Bytes that a thread moves, and wake-ups that show it being fed."""

from collections.abc import Iterable
from itertools import pairwise

from hangdoctor.analysis.scene import Proc, Task, Wait
from hangdoctor.knowledge import thresholds

_LEAST_FEEDS = 3


def growth(counts: Iterable[int | None]) -> int:
    known = [count for count in counts if count is not None]
    return sum(max(0, after - before) for before, after in pairwise(known))


def file_bytes(task: Task) -> int:
    return growth(sample.io_bytes for sample in task.record.samples)


def written_bytes(task: Task) -> int:
    return growth(sample.written_bytes for sample in task.record.samples)


def socket_bytes(task: Task) -> int:
    by_socket: dict[int | None, list[int | None]] = {}
    for wait in task.waits:
        for file in wait.files if wait.mechanism in ("socket", "event_loop") else ():
            if file.socket and file.socket.received is not None:
                by_socket.setdefault(file.inode, []).append(file.socket.received + (file.socket.sent or 0))
    return sum(map(growth, by_socket.values()))


def new_log_lines(proc: Proc) -> list[str]:
    logs = (log for log in proc.host.snapshot.logs if proc.record.pid in log.pids and log.new_lines)
    return [line for log in logs for line in log.lines[-(log.new_lines or 0) :]]


def _wakes_only_if_fed(wait: Wait) -> bool:
    call = wait.sample.call
    if call is None or not wait.has("fed"):
        return False
    if wait.mechanism == "sleep":
        return call.timed is False
    return not call.timed or (call.expires_s or 0) > thresholds.LONG_STALL_S


def is_fed(task: Task) -> bool:
    waits = list(filter(_wakes_only_if_fed, task.waits))
    rounds = sum(before.sample.runs != after.sample.runs for before, after in pairwise(waits))
    return rounds >= _LEAST_FEEDS and _wakes_only_if_fed(task.wait) and "exiting" not in task.roles
