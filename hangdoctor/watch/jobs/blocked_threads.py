"""Finds a job's threads that have stopped running, from the scheduler's counts alone."""

from collections.abc import Collection
from typing import NamedTuple

from hangdoctor.observe.linux import syscalls
from hangdoctor.system import procfs

_BLOCKED_FOR_S = 2.5


class _LastRun(NamedTuple):
    counts: object
    seen_at: float
    """When the counts were first seen to be these."""


def _counts(pid: int, tid: int) -> object:
    counts = procfs.scheduler_counts(pid, tid)
    return counts or procfs.fields(f"/proc/{pid}/task/{tid}/status").get("voluntary_ctxt_switches")


def _waits_for_ever(pid: int, tid: int) -> bool:
    call = syscalls.parse(procfs.read(f"/proc/{pid}/task/{tid}/syscall"), "")
    futex = call.futex() if call else None
    return futex is not None and not futex.timed


class BlockedThreads:
    def __init__(self) -> None:
        self._last_runs: dict[int, _LastRun] = {}
        self._checked: dict[int, set[tuple[int, object]]] = {}
        self._stalled_mains: dict[int, object] = {}

    def _counts_if_blocked(self, pid: int, tid: int, now: float) -> object:
        """Return the thread's scheduler counts, if it has not run for a while and no timeout will wake it."""
        counts, last = _counts(pid, tid), self._last_runs.get(tid)
        if last is None or counts != last.counts:
            self._last_runs[tid] = _LastRun(counts, now)
            return None
        return counts if now - last.seen_at >= _BLOCKED_FOR_S and _waits_for_ever(pid, tid) else None

    def newly_blocked_pid(self, pids: Collection[int], now: float, rest_s: float) -> int | None:
        """Return a process whose main thread is blocked, again each time that another of its threads blocks.

        A main thread that was seen to run is not read again for `rest_s`.
        """
        seen, suspect_pid = set(pids), None
        for pid in pids:
            last = self._last_runs.get(pid)
            if (last and now - last.seen_at < rest_s) or not self._counts_if_blocked(pid, pid, now):
                continue
            tids = procfs.numbered_entries(f"/proc/{pid}/task")
            seen.update(tids)
            blocked = {(tid, counts) for tid in tids if (counts := self._counts_if_blocked(pid, tid, now))}
            if blocked - self._checked.get(pid, set()) and suspect_pid is None:
                suspect_pid, self._checked[pid] = pid, blocked
        self._last_runs = {tid: last for tid, last in self._last_runs.items() if tid in seen}
        self._checked = {pid: threads for pid, threads in self._checked.items() if pid in seen}
        return suspect_pid

    def newly_stalled_pid(self, pids: Collection[int], now: float, for_s: float) -> int | None:
        """Return, once for each stall, one of these processes whose main thread has not run for so long."""
        for pid in pids:
            last = self._last_runs.get(pid)
            if last and now - last.seen_at >= for_s and (pid, last.counts) not in self._stalled_mains.items():
                self._stalled_mains[pid] = last.counts
                return pid
        return None
