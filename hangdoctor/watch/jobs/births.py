"""Whether a job may have a new process. Listing its processes takes milliseconds, and this a few microseconds."""

from collections.abc import Collection

from hangdoctor.system import procfs

# Most of them have ended, or are threads. To try this many costs about as much as a listing.
_MOST_NEW_PIDS = 512


def _last_pid() -> int | None:
    """Return the id that the kernel gave out last in our PID namespace, or None where it does not tell."""
    text = procfs.read("/proc/sys/kernel/ns_last_pid").strip()
    return int(text) if text.isdigit() else None


class Births:
    def __init__(self) -> None:
        self._last_pid: int | None = None

    def may_concern(self, members: Collection[int]) -> bool:
        """Return whether a process that began since the last call may be a child of these, or have one's old PID."""
        before, self._last_pid = self._last_pid, _last_pid()
        if before is None or self._last_pid is None or not 0 <= self._last_pid - before <= _MOST_NEW_PIDS:
            return True
        born = filter(None, map(procfs.stat, range(before + 1, self._last_pid + 1)))
        return any(stat.parent in members or stat.pid in members for stat in born)
