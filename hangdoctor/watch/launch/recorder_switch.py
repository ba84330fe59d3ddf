"""Turns the Flight Recorder on where torch has it off. A newer torch gets no variable: it warns of the old name."""

import importlib.metadata
import re
import shutil
from pathlib import Path

_NEW_NAME, _OLD_NAME = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
# FlightRecorder.hpp knows the new name from torch 2.8 on, and records 2,000 calls by default from 2.11 on.
_KNOWS_NEW_NAME, _ON_BY_DEFAULT = (2, 8), (2, 11)
_ENTRIES = "2000"
_SITE_FOLDERS = "lib*/python3*/*-packages"


def _torch_version(program: str, environment: dict[str, str]) -> tuple[int, int] | None:
    """Return the version of the torch beside the job's program, or else beside the Python on its PATH."""
    on_path = (shutil.which(name, path=environment.get("PATH")) for name in (program, "python", "python3"))
    for executable in filter(None, on_path):
        folders = [str(folder) for folder in Path(executable).absolute().parent.parent.glob(_SITE_FOLDERS)]
        for torch in importlib.metadata.distributions(name="torch", path=folders):
            if version := re.match(r"(\d+)\.(\d+)", torch.version or ""):
                return int(version[1]), int(version[2])
    return None


def variables_for(program: str, environment: dict[str, str]) -> dict[str, str]:
    """Return what to add to the environment of a job that starts with this program."""
    if environment.keys() & {_NEW_NAME, _OLD_NAME}:
        return {}
    version = _torch_version(program, environment)
    if version is None or version >= _ON_BY_DEFAULT:
        return {}
    return {_NEW_NAME if version >= _KNOWS_NEW_NAME else _OLD_NAME: _ENTRIES}
