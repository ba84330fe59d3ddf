"""Writes a bundle whole or not at all, privately, never over another file, and never for ever."""

import os
import subprocess
import sys
from pathlib import Path

from hangdoctor.errors import OutputError

_LIMIT_S = 4.0
_SLOWEST_BYTES_PER_S = 2_000_000


def place(data: bytes, target: str, default_name: str) -> str:
    remedy = "Give another path with --output."
    command = [
        sys.executable,
        "-I",
        "-S",
        str(Path(__file__).with_name("atomic_write_child.py")),
        target,
        default_name,
        str(len(data)),
    ]
    try:
        # Not as a context manager, whose exit would wait for a child that is stuck in the kernel.
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
        )
    except (OSError, ValueError) as error:
        raise OutputError(f"Cannot write {target}: {error}.", remedy) from None
    try:
        said = os.fsdecode(child.communicate(data, _LIMIT_S + len(data) / _SLOWEST_BYTES_PER_S)[0])
    except subprocess.TimeoutExpired:
        child.kill()
        raise OutputError(f"Cannot write {target}: its file system does not answer.", remedy) from None
    if child.returncode:
        raise OutputError(f"Cannot write {target}: {said or 'the writer was killed'}.", remedy)
    return said
