"""Whether hangdoctor itself runs in a container."""

import os

from hangdoctor.system import procfs

_INITIAL_PID_NAMESPACE = "pid:[4026531836]"


def sees_every_process() -> bool:
    return procfs.link("/proc/self/ns/pid") == _INITIAL_PID_NAMESPACE


def in_container() -> bool:
    return not sees_every_process() or os.path.exists("/.dockerenv") or "KUBERNETES_SERVICE_HOST" in os.environ
