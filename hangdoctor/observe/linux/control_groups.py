"""What a process's control groups say: whether it is frozen, and how often memory ran out."""

import re

from hangdoctor.system import procfs

_ROOT = "/sys/fs/cgroup"


def _files(pid: int, controller: str, old_name: str, new_name: str) -> str:
    text = ""
    for line in procfs.read(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if controller in controllers.split(","):
            text += procfs.read(f"{_ROOT}/{controller}{path}/{old_name}")
        elif not controllers:
            text += procfs.read(f"{_ROOT}{path}/{new_name}") or procfs.read(f"{_ROOT}/unified{path}/{new_name}")
    return text


def is_frozen(pid: int) -> bool:
    text = _files(pid, "freezer", "freezer.state", "cgroup.events")
    return "FROZEN" in text or "frozen 1" in text


def oom_kills(pid: int) -> int | None:
    found = re.search(r"^oom_kill (\d+)", _files(pid, "memory", "memory.oom_control", "memory.events"), re.M)
    return int(found[1]) if found else None
