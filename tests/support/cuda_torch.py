"""torch's CUDA wheel, on the stand-in libraries in tests/standin/torch."""

import fcntl
import os
import shutil
import subprocess

from tests.support.harness import ROOT

PYTHON = os.environ.get("TEST_CUDA_PYTHON", "")
NEWEST_PYTHON = os.environ.get("TEST_NEWEST_CUDA_PYTHON", "")
"""The same, with the newest torch that is supported."""
_NVML = "libnvidia-ml.so.1"


def missing(variable="TEST_CUDA_PYTHON"):
    """Return what this machine lacks to run it, or None."""
    if not os.path.exists(os.environ.get(variable, "")):
        return f"{variable}, a Python with torch's CUDA wheel: see tests/standin/torch/README.md"
    lacking = [name for name in ("cc", "readelf", "nm") if not shutil.which(name)]
    return f"{', '.join(lacking)}, for the stand-in libraries" if lacking else None


def build_once(parent, python=PYTHON):
    """Whoever comes first builds, and the others wait for that."""
    folder = parent / "torch-standin"
    with open(parent / "torch-standin.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            subprocess.run([python, ROOT / "tests/standin/torch/build.py", folder], check=True)
            (folder / "built").touch()
    return folder


def equip(lab, libraries, driver):
    """All that the lab starts, hangdoctor included, gets torch's libcuda, and of the plain `driver` only NVML."""
    (folder := lab.folder / "nvml").mkdir()
    (folder / _NVML).symlink_to(driver / _NVML)
    (lab.folder / "state").mkdir()
    lab.env |= {"LD_LIBRARY_PATH": f"{libraries}:{folder}", "STANDIN_STATE": str(lab.folder / "state/devices")}
