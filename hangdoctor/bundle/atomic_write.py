"""Writes a bundle whole or not at all, privately, never over another file, and within a time limit."""

import os
import time

from hangdoctor.bundle import plain_write
from hangdoctor.errors import OutputError
from hangdoctor.system.linux_only import on_linux
from hangdoctor.system.spawn import Program

# It runs in our folder, since the path may be relative.
WRITER = Program("hangdoctor-save", "hangdoctor.bundle.atomic_write_child", folder=None)
_LIMIT_S = 4.0
_SLOWEST_BYTES_PER_S = 2_000_000


def _cannot_write(target: str, why: object) -> OutputError:
    return OutputError(f"Cannot write {target}: {why}.", "Give another path with --output.")


def write(data: bytes, target: str, default_name: str) -> str:
    """Return the new file's path. `target` is that path, or a folder in which it gets `default_name`."""
    if on_linux():
        return _write_in_a_child(data, target, default_name)
    try:
        return plain_write.write(data, target, default_name)
    except (OSError, ValueError) as error:
        raise _cannot_write(target, getattr(error, "strerror", error)) from None


def _write_in_a_child(data: bytes, target: str, default_name: str) -> str:
    from hangdoctor.bundle import atomic_write_child
    from hangdoctor.system.child import Child

    limit_s = _LIMIT_S + len(data) / _SLOWEST_BYTES_PER_S
    writer = Child(WRITER, limit_s, time.monotonic() + limit_s)
    outcome = writer.run(atomic_write_child.write, os.fsencode(target), os.fsencode(default_name), data)
    # Not in a `finally`: after Ctrl-C the writer is left to finish.
    writer.close()
    result = outcome.last()
    if result and result.path:
        return os.fsdecode(result.path)
    if outcome.stalled or outcome.cut_short:
        why = "its file system does not answer"
    else:
        why = result.error if result else outcome.error or "it failed"
    raise _cannot_write(target, why)
