"""A job on this host, as the watchdog sees it: cheap signs from /proc, and captures when they are called for."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from hangdoctor.api import diagnosis
from hangdoctor.api.observing import observe, within_memory
from hangdoctor.api.watched_job import Job
from hangdoctor.errors import TargetError
from hangdoctor.model import CAPTURE_FORMAT, Capture, Snapshot
from hangdoctor.observe.job import discovery
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.job.process_kinds import Launcher, find_launchers
from hangdoctor.observe.recorder import Options, record, resolve_targets
from hangdoctor.system import procfs
from hangdoctor.watch.jobs import killing
from hangdoctor.watch.jobs.births import Births
from hangdoctor.watch.jobs.blocked_threads import BlockedThreads
from hangdoctor.watch.jobs.kept_reader import READER
from hangdoctor.watch.jobs.membership import Membership, is_alive

_MEMBERS_EVERY_S = 4
# While a job steps, its processes are listed only this often, or when one may have been started.
_MEMBERS_WHILE_STEPPING_S = 60
# A thread must stay blocked for as long anyway, so a deadlock is noticed this much later at most.
_TICKS_OF_REST = 2.5
# torchrun (2.13) gives the other nodes 10 minutes to join, and then exits by itself.
_MOST_RENDEZVOUS_S = 660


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
        self._members_read_at = self._members_due_at = float("-inf")
        self._births, self._threads = Births(), BlockedThreads()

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
        roots = [root.pid for root in self._membership.roots if is_alive(root)] or [self._membership.named[0].pid]
        capture = observe(roots, within_memory(options, roots))
        self.outline, self._main_pids = capture, diagnosis.main_pids(capture)
        return capture

    def _capture_process(self, pid: int, options: Options) -> Capture | None:
        def has_answer(snapshot: Snapshot) -> bool:
            check = diagnosis.Diagnosis(Capture(CAPTURE_FORMAT, (snapshot,)))
            return check.verdict.proven or bool(check.work and check.work.moving)

        try:
            alone = dataclasses.replace(within_memory(options, [pid]), whole_job=False)
            snapshot = record([pid], alone, has_answer, kept=READER)
        except TargetError:
            return None
        return Capture(CAPTURE_FORMAT, (snapshot,))

    def capture_one_rank(self, options: Options) -> Capture | None:
        """Return a capture of the first rank. If it advances, so does the job, and it costs far less to read."""
        if self._first_main() is None:
            self._find_main_processes(dataclasses.replace(options, window_s=0, whole_job=False))
        pid = self._first_main()
        return self._capture_process(pid, options) if pid else None

    def _find_main_processes(self, options: Options) -> None:
        """Find the ranks, skipping forks, which are mostly a loader's workers. A full check finds forked ranks."""
        self._membership.refresh_unless_recent()
        roots = {root.pid for root in self._membership.roots}
        pids = [stat.pid for stat in self._membership.processes() if stat.pid in roots or not stat.forked]
        self._read_members()
        with contextlib.suppress(TargetError):
            if pids:
                self.outline = Capture(CAPTURE_FORMAT, (record(pids, within_memory(options, pids), kept=READER),))
        self._main_pids = diagnosis.main_pids(self.outline) if self.outline else []

    def _first_main(self) -> int | None:
        first = (member for member in self._members if member.pid in self._main_pids[:1])
        return next((member.pid for member in first if is_alive(member)), None)

    def _read_members_if_due(self, now: float, has_stepped: bool) -> None:
        if now < self._members_due_at:
            return
        self._members_due_at = now + _MEMBERS_EVERY_S
        is_recent = has_stepped and now - self._members_read_at < _MEMBERS_WHILE_STEPPING_S
        if self._births.may_concern({member.pid for member in self._members}) or not is_recent:
            self._read_members()

    def capture_if_blocked(self, options: Options, has_stepped: bool, tick_s: float) -> Capture | None:
        """Capture a process whose main thread is blocked, again each time that another of its threads blocks."""
        now = time.monotonic()
        self._read_members_if_due(now, has_stepped)
        pids = [member.pid for member in self._members]
        suspect_pid = self._threads.newly_blocked_pid(pids, now, rest_s=_TICKS_OF_REST * tick_s)
        return self._capture_process(suspect_pid, options) if suspect_pid else None

    def stalled_main_pid(self, for_s: float) -> int | None:
        """Return, once for each stall, one of several programs or ranks whose main thread has not run for so long."""
        if len(self._main_pids) < 2:
            return None
        return self._threads.newly_stalled_pid(self._main_pids, time.monotonic(), for_s)

    def living_pids(self) -> list[int]:
        return [stat.pid for stat in self._membership.processes()]

    def kill(self, say: Callable[[str], None], hosts: Collection[str | None]) -> None:
        self._membership.refresh()
        with READER.lent() as worker:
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
