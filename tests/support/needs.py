"""Marks for tests that need more than the `test` extra. CONTRIBUTING.md describes the tiers."""

import importlib.util
import os
import shutil
import subprocess

import pytest

from tests.support.harness import YAMA_SCOPE


def _works(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def in_tier(tier, what=None, is_there=True):
    """Return the mark of a test that belongs in `tier` or a later one, and that is skipped unless `what` is there."""
    return pytest.mark.needs(tier=tier, lacks=None if is_there else what)


def programs(*names):
    missing = [name for name in names if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]
    return in_tier("slow", ", ".join(missing), not missing)


def packages(*names):
    missing = [name for name in names if not importlib.util.find_spec(name)]
    return in_tier("frameworks", f"{', '.join(missing)}, from the `frameworks` extra", not missing)


_IS_ROOT = os.geteuid() == 0

time = in_tier("slow")
other_pythons = in_tier("slow")
to_read_any_program = in_tier("slow", "root, or: sudo sysctl kernel.yama.ptrace_scope=0", YAMA_SCOPE == 0)
torch = packages("torch")
root = in_tier("rigs", "root, with namespaces", _IS_ROOT and _works("unshare", "-mnpf", "true"))
fuse = in_tier("rigs", "root and /dev/fuse", _IS_ROOT and os.path.exists("/dev/fuse"))
cgroup_v1 = in_tier("cgroup_v1", "cgroup v1", os.path.isdir("/sys/fs/cgroup/unified"))
