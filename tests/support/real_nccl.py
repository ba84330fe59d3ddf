"""NVIDIA's own libnccl, on the stand-in driver in tests/standin/nccl."""

import fcntl
import os
import shutil
import subprocess
import sys

from tests.support import cuda_torch
from tests.support.harness import ROOT

LIBRARY = os.environ.get("TEST_LIBNCCL", "")


def missing():
    """Return what this machine lacks to run it, or None."""
    if not os.path.exists(LIBRARY):
        return "TEST_LIBNCCL, the libnccl.so.2 of a wheel: see tests/standin/nccl/README.md"
    lacking = [name for name in ("cc", "nm", "gdb") if not shutil.which(name)]
    return f"{', '.join(lacking)}, for the stand-in driver" if lacking else None


def build_once(parent, library=LIBRARY, with_torch=False):
    """Return the interpreter that runs jobs on that library. Whoever comes first builds, and the others wait."""
    folder = parent / ("libnccl-torch-standin" if with_torch else "libnccl-standin")
    # The script also builds for any torch that it can import, and -S hides the tests' own.
    python = [cuda_torch.PYTHON] if with_torch else [sys.executable, "-S"]
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            subprocess.run([*python, ROOT / "tests/standin/nccl/build.py", folder, "--nccl", library], check=True)
            (folder / "built").touch()
    return folder / "python"


def equip(lab, python, driver=None):
    """Let `options` start the lab's jobs with that interpreter. hangdoctor gets the NVML of the plain `driver`."""
    (lab.folder / "state").mkdir()
    lab.env |= {"STANDIN_STATE": str(lab.folder / "state/devices"), "LIBNCCL_PYTHON": str(python)}
    if driver:
        lab.env["LD_LIBRARY_PATH"] = str(driver)


def options(lab):
    """Return the options of `Lab.scenario`. The job gets its own network, since all NCCL jobs share RAS's port."""
    return {"python": lab.env["LIBNCCL_PYTHON"], "before": lab.own_network()}
