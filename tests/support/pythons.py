"""Other interpreters, for jobs and for installs."""

import glob
import os
import shutil
import subprocess

import pytest


def find_python(version):
    """TEST_PYTHONS lists further prefixes, separated by colons."""
    prefixes = [*os.environ.get("TEST_PYTHONS", "").split(":"), *glob.glob(os.path.expanduser("~/.pyenv/versions/*"))]
    for path in (*(f"{prefix}/bin/python{version}" for prefix in prefixes), shutil.which(f"python{version}")):
        if path and os.path.exists(path) and subprocess.run([path, "-c", ""], capture_output=True).returncode == 0:
            return path
    pytest.skip(f"needs Python {version}")
