"""A job on this host, as the watchdog sees it: cheap signs from /proc, and captures when they are called for."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from hangdoctor.api import diagnosis
from hangdoctor.api.observing import observe
from hangdoctor.api.watched_job import Job
from hangdoctor.errors import TargetError
from hangdoctor.model import CAPTURE_FORMAT, Capture, Snapshot
from hangdoctor.observe.job import discovery
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.job.process_kinds import Launcher, find_launchers
from hangdoctor.observe.linux import syscalls
from hangdoctor.observe.recorder import Options, probe_worker, record, resolve_targets
from hangdoctor.system import procfs
from hangdoctor.watch.jobs import killing
from hangdoctor.watch.jobs.membership import Membership, is_alive

_MEMBERS_EVERY_S = 4
_BLOCKED_FOR_S = 2.5
# torchrun (2.13) gives the other nodes 10 minutes to join, and then exits by itself.
_MOST_RENDEZVOUS_S = 660


def _waits_for_ever(pid: int, tid: int) -> bool:
    call = syscalls.parse(procfs.read(f"/proc/{pid}/task/{tid}/syscall"), "")
    futex = call.futex() if call else None
    return futex is not None and not futex.timed


class LocalJob(Job):
    def __init__(self, pids: Sequence[int], kill_grace_s: float, alone: bool = False) -> None:
        """With `alone`, follow these processes for as long as they live, and not the launcher above them."""
        targets = resolve_targets(pids)
        self.name = f"pid {targets[0]}"
        self._membership, self._alone, self._kill_grace_s = Membership(targets), alone, kill_grace_s
        first = procfs.stat(targets[0])
        self.began = time.time() - first.age_s if first else None
        if not alone:
            self._membership.refresh()
        self._members: list[Member] = []
        self._youngest: int | None = None
        self._main_pids: list[int] = []
        self._members_read_at = float("-inf")
        self._last_ran: dict[int, tuple[object, float]] = {}
        """Each thread's scheduler counts, and when they last changed."""
        self._stalled_mains: dict[int, object] = {}
        self._checked: dict[int, set[tuple[int, object]]] = {}

    def is_alive(self) -> bool:
        return any(map(is_alive, self._membership.named if self._alone else self._membership.roots))

    def likely_workers(self) -> list[int]:
        """Return the first rank, and the program that was started last, which may be a rank that no check has seen."""
        return list(dict.fromkeys(filter(None, (self._first_main(), self._youngest))))

    def _read_members(self) -> None:
        self._members_read_at, stats = time.monotonic(), self._membership.processes()
        self._members = [Member(stat.pid, stat.started) for stat in stats]
        _, self._youngest = max(((stat.started, stat.pid) for stat in stats if not stat.forked), default=(0, None))

    def capture(self, options: Options) -> Capture:
        self._membership.refresh()
        self._read_members()
        roots = [root.pid for root in self._membership.roots if is_alive(root)]
        capture = observe(roots or [self._membership.named[0].pid], options)
        self.outline, self._main_pids = capture, diagnosis.main_pids(capture)
        return capture

    def _capture_process(self, pid: int, options: Options) -> Capture | None:
        def has_answer(snapshot: Snapshot) -> bool:
            check = diagnosis.Diagnosis(Capture(CAPTURE_FORMAT, (snapshot,)))
            return check.verdict.proven or bool(check.work and check.work.moving)

        try:
            return Capture(CAPTURE_FORMAT, (record([pid], dataclasses.replace(options, whole_job=False), has_answer),))
        except TargetError:
            return None

    def capture_one_rank(self, options: Options) -> Capture | None:
        """Return a capture of the first rank. If it advances, so does the job, and it costs far less to read."""
        if self._first_main() is None:
            self._find_main_processes(dataclasses.replace(options, window_s=0, whole_job=False))
        pid = self._first_main()
        return self._capture_process(pid, options) if pid else None

    def _find_main_processes(self, options: Options) -> None:
        """Find the ranks, skipping forks, which are mostly a loader's workers. A full check finds forked ranks."""
        self._membership.refresh()
        roots = {root.pid for root in self._membership.roots}
        pids = [stat.pid for stat in self._membership.processes() if stat.pid in roots or not stat.forked]
        self._read_members()
        with contextlib.suppress(TargetError):
            self.outline = Capture(CAPTURE_FORMAT, (record(pids, options),)) if pids else self.outline
        self._main_pids = diagnosis.main_pids(self.outline) if self.outline else []

    def _first_main(self) -> int | None:
        first = (member for member in self._members if member.pid in self._main_pids[:1])
        return next((member.pid for member in first if is_alive(member)), None)

    def _counts_if_blocked(self, pid: int, tid: int, now: float) -> object:
        """Return the thread's scheduler counts, if it has not run for a while and no timeout will wake it."""
        status = f"/proc/{pid}/task/{tid}/status"
        counts = procfs.scheduler_counts(pid, tid) or procfs.fields(status).get("voluntary_ctxt_switches")
        counts_before, ran_at = self._last_ran.get(tid, (None, now))
        if counts != counts_before:
            self._last_ran[tid] = counts, now
            return None
        return counts if now - ran_at >= _BLOCKED_FOR_S and _waits_for_ever(pid, tid) else None

    def capture_if_blocked(self, options: Options) -> Capture | None:
        """Capture a process whose main thread is blocked, again each time that another of its threads blocks."""
        now, seen, suspect_pid = time.monotonic(), set(), None
        if now - self._members_read_at > _MEMBERS_EVERY_S:
            self._read_members()
        for pid, _ in self._members:
            seen.add(pid)
            if self._counts_if_blocked(pid, pid, now):
                tids = procfs.numbered_entries(f"/proc/{pid}/task")
                seen.update(tids)
                blocked = {(tid, counts) for tid in tids if (counts := self._counts_if_blocked(pid, tid, now))}
                if blocked - self._checked.get(pid, set()) and suspect_pid is None:
                    suspect_pid, self._checked[pid] = pid, blocked
        self._last_ran = {tid: last for tid, last in self._last_ran.items() if tid in seen}
        self._checked = {pid: threads for pid, threads in self._checked.items() if pid in seen}
        return self._capture_process(suspect_pid, options) if suspect_pid else None

    def stalled_main_pid(self, for_s: float) -> int | None:
        """Return, once for each stall, one of several programs or ranks whose main thread has not run for so long."""
        if len(self._main_pids) < 2:
            return None
        now = time.monotonic()
        for pid in self._main_pids:
            counts, ran_at = self._last_ran.get(pid, (None, now))
            if now - ran_at >= for_s and (pid, counts) not in self._stalled_mains.items():
                self._stalled_mains[pid] = counts
                return pid
        return None

    def living_pids(self) -> list[int]:
        return [stat.pid for stat in self._membership.processes()]

    def kill(self, say: Callable[[str], None], hosts: Collection[str | None]) -> None:
        self._membership.refresh()
        with contextlib.closing(probe_worker()) as worker:
            launchers = worker.call(find_launchers, self.living_pids()).values
        killing.end(self._membership.processes, launchers, self._kill_grace_s, say)

    def end_ranks(self, launchers: Mapping[int, int], say: Callable[[str], None]) -> bool:
        """End the ranks, which are given with their launchers, and return whether the launchers restarted them."""
        known = {member.pid for member in self._members}
        parents = [Member(stat.pid, stat.started) for stat in map(procfs.stat, set(launchers.values())) if stat]
        # Another rank's Watchdog may have ended them already.
        with contextlib.suppress(TargetError):
            ranks = Membership(list(launchers))
            agents = [Launcher(parent.pid, is_python=True) for parent in parents]
            killing.end(ranks.processes, agents, self._kill_grace_s, say)
        until = time.monotonic() + _MOST_RENDEZVOUS_S
        while any(map(is_alive, parents)) and time.monotonic() < until:
            family = discovery.descendants([parent.pid for parent in parents], os.getpid())
            if any(stat.pid not in known and stat.parent in launchers.values() for stat in family):
                return True
            time.sleep(0.1)
        return False
