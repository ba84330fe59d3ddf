"""What a process's control groups say: whether it is frozen, and how often memory ran out."""

import re

from hangdoctor.system import procfs

_ROOT = "/sys/fs/cgroup"


def _group_text(pid: int, controller: str, v1_file: str, v2_file: str) -> str:
    text = ""
    for line in procfs.read(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if controller in controllers.split(","):
            text += procfs.read(f"{_ROOT}/{controller}{path}/{v1_file}")
        elif not controllers:
            text += procfs.read(f"{_ROOT}{path}/{v2_file}") or procfs.read(f"{_ROOT}/unified{path}/{v2_file}")
    return text


def is_frozen(pid: int) -> bool:
    text = _group_text(pid, "freezer", "freezer.state", "cgroup.events")
    return "FROZEN" in text or "frozen 1" in text


def oom_kills(pid: int) -> int | None:
    count = re.search(r"^oom_kill (\d+)", _group_text(pid, "memory", "memory.oom_control", "memory.events"), re.M)
    return int(count[1]) if count else None
