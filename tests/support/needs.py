"""Marks for tests that need more than a Python. Under CI, a skip fails."""

import os
import shutil
import subprocess

import pytest


def _works(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


root = pytest.mark.skipif(
    not (os.geteuid() == 0 and _works("unshare", "-mnpf", "true")), reason="needs root, with namespaces"
)
fuse = pytest.mark.skipif(not (os.geteuid() == 0 and os.path.exists("/dev/fuse")), reason="needs root and /dev/fuse")


def programs(*names):
    missing = [name for name in names if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")
