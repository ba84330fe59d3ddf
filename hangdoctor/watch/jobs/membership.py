"""Which processes belong to the watched job, as it changes. Being in a capture is not enough."""

import os
import time

from hangdoctor.errors import TargetError
from hangdoctor.observe.job import discovery
from hangdoctor.observe.job.discovery import Member
from hangdoctor.system import procfs
from hangdoctor.watch.jobs.kept_reader import READER

_RECENT_S = 5.0


def is_alive(member: Member) -> bool:
    stat = procfs.stat(member.pid)
    return stat is not None and stat.started == member.started and not stat.ended


def _family(roots: list[Member]) -> list[procfs.Stat]:
    return discovery.descendants([root.pid for root in roots if is_alive(root)], os.getpid())


class Membership:
    def __init__(self, pids: list[int]) -> None:
        self.named = [Member(pid, stat.started) for pid in pids if (stat := procfs.stat(pid))]
        if not self.named:
            raise TargetError(f"Process {pids[0]} has ended.", "There is nothing left to watch.")
        self.roots = self.named
        """The named processes, and the ranks and launchers that are shown to be of their job."""
        self._seen: list[Member] = []
        self._refreshed_at = float("-inf")

    def processes(self) -> list[procfs.Stat]:
        """Return the living processes. A descendant that was once seen stays in the job when it is orphaned."""
        stats = _family([*self.roots, *self._seen])
        self._seen = [Member(stat.pid, stat.started) for stat in stats]
        return stats

    def refresh_unless_recent(self) -> None:
        if time.monotonic() - self._refreshed_at > _RECENT_S:
            self.refresh()

    def refresh(self) -> None:
        """Find the roots anew. Ranks connect late, and a launching script may since have started another job."""
        stats = {stat.pid: stat for stat in _family(self.roots)}
        roots = [root for root in self.roots if root.pid in stats and is_alive(root)]
        ancestors = set[int]()
        for pid, _ in roots:
            while (pid := stats[pid].parent) in stats:
                ancestors.add(pid)
        launchers = [root for root in roots if root.pid in ancestors and root not in self.named]
        ranks = [root for root in roots if root not in launchers]
        with READER.lent() as worker:
            shown = worker.call(discovery.find_roots, ranks, launchers).last()
        # Ranks that ended meanwhile, as at a restart, show no launcher.
        if shown is not None and any(map(is_alive, ranks)):
            # Forget the old roots' descendants, or those of a launcher that was just dropped would pass for orphans.
            self._seen = [member for member in self._seen if member.pid not in stats]
            self.roots, self._refreshed_at = shown, time.monotonic()
