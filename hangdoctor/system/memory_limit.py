"""Keeps hangdoctor from getting a job killed. Under Slurm and in a container, the two share one memory limit."""

import contextlib
import itertools
from pathlib import PurePosixPath

from hangdoctor.errors import TargetError
from hangdoctor.phrases import MIB, size
from hangdoctor.system import procfs

_ROOT = "/sys/fs/cgroup"
# A worker takes about 20 MB, and so does the reader of NVML. A large job gets 8 workers, and each runs py-spy.
_LEAST_BYTES, _PLENTY_BYTES = 128 * MIB, 512 * MIB
_FEWEST_WORKERS = 2


def _own_groups() -> list[str]:
    """Return the folders of this process's control group and of those above it. cgroup v1 has no group kill."""
    lines = procfs.read("/proc/self/cgroup").splitlines()
    paths = [PurePosixPath(line.removeprefix("0::")) for line in lines if line.startswith("0::")]
    return [f"{_ROOT}{group}".rstrip("/") for path in paths for group in (path, *path.parents)]


def _free_bytes(group: str) -> int | None:
    """Return the room below a group's limit, or None if it has no limit. Cached files give way, so they are room."""
    limit = procfs.read(f"{group}/memory.max").strip()
    if not limit.isdecimal():
        return None
    counts = (line.partition(" ") for line in procfs.read(f"{group}/memory.stat").splitlines())
    return max(0, int(limit) - sum(int(count) for name, _, count in counts if name in ("anon", "shmem")))


def _killed_as_one(groups: list[str]) -> list[str]:
    """Return the groups whose limit, once reached, kills the job along with hangdoctor.

    Kubernetes sets memory.oom.group on each container from 1.28. It acts at that group's limit and at those above it.
    """
    return list(itertools.dropwhile(lambda group: procfs.read(f"{group}/memory.oom.group").strip() != "1", groups))


def _be_killed_first() -> None:
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def offer_to_be_killed_first() -> None:
    """Ask the kernel to kill this process and its later children first, if memory runs out.

    Where it would kill the job with them, asking for that would only make the job the node's first victim.
    """
    if not _killed_as_one(_own_groups()):
        _be_killed_first()


def is_shared_with(pid: int) -> bool:
    """Return whether a process is in our own control group, as after `kubectl exec`."""
    return procfs.read(f"/proc/{pid}/cgroup") == procfs.read("/proc/self/cgroup")


def workers_that_fit() -> int | None:
    """Return how many workers there is room for, or None for the usual number. Raise TargetError if none fit."""
    groups = _killed_as_one(_own_groups())
    free = min((free for free in map(_free_bytes, groups) if free is not None), default=_PLENTY_BYTES)
    if free < _LEAST_BYTES:
        problem = f"only {size(free)} of its memory limit is free, so a read from inside could get the job killed"
        raise TargetError(f"{problem}; run hangdoctor on the node instead", "")
    return _FEWEST_WORKERS if free < _PLENTY_BYTES else None
