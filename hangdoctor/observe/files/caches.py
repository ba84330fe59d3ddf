"""Which file systems the job's compile caches are on. Their locks are what hangs on a shared one."""

import contextlib
import os
import stat
from collections.abc import Iterator
from string import Template

from hangdoctor.knowledge import libraries
from hangdoctor.model import CompileCache
from hangdoctor.observe.files.job_files import opened
from hangdoctor.observe.linux.descriptors import mounts_of
from hangdoctor.observe.linux.environment import full_environment, maps_of
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation


def _folder(row: libraries.CacheRow, variables: dict[str, str]) -> str | None:
    for path in row.paths:
        with contextlib.suppress(KeyError):
            return Template(path).substitute(variables)
    return None


def read_caches(pid: int) -> Iterator[CompileCache | Operation]:
    yield Operation("the folders of compile caches")
    variables = {name: value for name, value in (full_environment(pid, maps_of(pid)) or {}).items() if value}
    mounts = mounts_of(pid)
    for row in libraries.rows(lambda library: library.cache):
        if path := _folder(row, variables):
            # The folder is opened, because ~/.cache is often a link to another file system.
            with contextlib.suppress(OSError), opened(pid, path, stat.S_IFDIR, os.O_PATH) as fd:
                if mount := mounts.get(procfs.fields(f"/proc/self/fdinfo/{fd}").get("mnt_id", "")):
                    yield CompileCache(row.name, path, mount[1])
