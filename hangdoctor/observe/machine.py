"""The host: the versions that a maintainer would ask for, and the file systems that a job depends on."""

import contextlib
import os
import platform
import re
import socket
import stat
from collections.abc import Iterator
from string import Template

from hangdoctor.knowledge import libraries
from hangdoctor.model import CompileCache, Machine
from hangdoctor.observe.cpython import pyspy
from hangdoctor.observe.files.job_files import opened
from hangdoctor.observe.linux.descriptors import mounts_of
from hangdoctor.observe.linux.environment import full_environment
from hangdoctor.observe.linux.permissions import in_container
from hangdoctor.observe.memory.reader import maps_of
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation


def iommu_types(groups: str = "/sys/kernel/iommu_groups") -> tuple[str, ...] | None:
    if not os.path.isdir(groups):
        return None
    # A group has no `type` before Linux 5.3.
    return tuple(sorted({procfs.read(f"{groups}/{group}/type").strip() or "unknown" for group in os.listdir(groups)}))


def iommu_options(command_line: str) -> tuple[str, ...]:
    return tuple(word for word in command_line.split() if "iommu" in word.partition("=")[0])


def _py_spy_version(py_spy: str | None) -> str | None:
    with contextlib.suppress(pyspy.PySpyFailed):
        if py_spy and (version := re.search(rb"\d+\.\d+\.\d+", pyspy.run(py_spy, "--version"))):
            return version[0].decode()
    return None


def read_machine(py_spy: str | None) -> Iterator[Machine | Operation]:
    import psutil

    yield Operation("the kernel, libc and py-spy versions")
    entries = (entry for interface in psutil.net_if_addrs().values() for entry in interface)
    addresses = [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
    addresses = [address for address in addresses if not address.startswith(("127.", "::1", "fe80"))]
    version, libc = _py_spy_version(py_spy), " ".join(platform.libc_ver()).strip()
    system = platform.release(), platform.machine(), libc or None, in_container()
    yield Machine(*system, tuple(addresses[:32]), version, iommu_types(), iommu_options(procfs.read("/proc/cmdline")))


def read_shared_memory(pid: int) -> Iterator[int | Operation]:
    yield Operation("free space in /dev/shm")
    with contextlib.suppress(OSError):
        space = os.statvfs(f"/proc/{procfs.live_task(pid)}/root/dev/shm")
        if space.f_blocks:
            yield space.f_bavail * space.f_frsize


def _cache_folder(row: libraries.CacheRow, variables: dict[str, str]) -> str | None:
    for path in row.paths:
        with contextlib.suppress(KeyError):
            return Template(path).substitute(variables)
    return None


def read_caches(pid: int) -> Iterator[CompileCache | Operation]:
    """Yield the file system that each compile cache is on. A cache's locks are what hangs on a shared one."""
    yield Operation("the compile caches")
    variables = {name: value for name, value in (full_environment(pid, maps_of(pid)) or {}).items() if value}
    mounts = mounts_of(pid)
    for row in libraries.rows(lambda library: library.cache):
        if path := _cache_folder(row, variables):
            # The folder is opened, because ~/.cache is often a link to another file system.
            with contextlib.suppress(OSError), opened(pid, path, stat.S_IFDIR, os.O_PATH) as fd:
                if mount := mounts.get(procfs.fields(f"/proc/self/fdinfo/{fd}").get("mnt_id", "")):
                    yield CompileCache(row.name, path, mount[1])
