"""Which processes are the watched job's, as it changes. Being in a capture does not make a process one."""

import contextlib
import os

from hangdoctor.errors import TargetError
from hangdoctor.observe.job import discovery
from hangdoctor.observe.job.discovery import Member
from hangdoctor.observe.recorder import probe_worker
from hangdoctor.system import procfs


def is_alive(member: Member) -> bool:
    stat = procfs.stat(member.pid)
    return stat is not None and stat.started == member.started and not stat.ended


def _family(roots: list[Member]) -> list[procfs.Stat]:
    return discovery.descendants([each.pid for each in roots if is_alive(each)], os.getpid())


class Membership:
    def __init__(self, pids: list[int]) -> None:
        self.named = [Member(pid, stat.started) for pid in pids if (stat := procfs.stat(pid))]
        if not self.named:
            raise TargetError(f"Process {pids[0]} has ended.", "There is nothing left to watch.")
        self.roots = self.named
        """The named processes, and the ranks and launchers that are shown to be of their job."""
        self._seen: list[Member] = []

    def processes(self) -> list[procfs.Stat]:
        """The living ones. A descendant that was once seen stays one when it is orphaned."""
        found = _family([*self.roots, *self._seen])
        self._seen = [Member(stat.pid, stat.started) for stat in found]
        return found

    def refresh(self) -> None:
        """Ranks connect late, and a script that launched the job may since have started another beside it."""
        stats = {stat.pid: stat for stat in _family(self.roots)}
        roots = [each for each in self.roots if each.pid in stats and is_alive(each)]
        above = set[int]()
        for pid, _ in roots:
            while (pid := stats[pid].parent) in stats:
                above.add(pid)
        launchers = [each for each in roots if each.pid in above and each not in self.named]
        ranks = [each for each in roots if each not in launchers]
        with contextlib.closing(probe_worker()) as worker:
            found = worker.call(discovery.find_roots, ranks, launchers)
        # Ranks that ended meanwhile, as at a restart, show no launcher.
        if (shown := found.last()) is not None and any(map(is_alive, ranks)):
            # Forget the old roots' descendants, or those of a launcher that was just dropped would pass for orphans.
            self._seen = [each for each in self._seen if each.pid not in stats]
            self.roots = shown
