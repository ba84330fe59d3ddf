"""What `hangdoctor run` adds to its job's environment, unless `--no-prepare` is given."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from hangdoctor.watch import spawning

_PIPE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
# Ranks that are started on other hosts inherit the pipe's name, so its folder must be one that every host has.
_PIPE_FOLDERS = ("/tmp", "/dev/shm")


def _pipe_stem() -> str | None:
    """Return a name at which torch can make its pipes. A rank aborts if it cannot (torch 2.14.1, `DumpPipe`)."""
    name = f"hangdoctor-run-{os.urandom(6).hex()}-rank"
    for path in (f"{folder}/{name}" for folder in _PIPE_FOLDERS):
        with contextlib.suppress(OSError):
            os.mkfifo(path)
            os.unlink(path)
            return path
    return None


@contextlib.contextmanager
def prepared(environment: dict[str, str], watcher: int, asks_nccl: bool) -> Iterator[dict[str, str]]:
    """Yield the job's environment. The pipes that torch makes because of it are removed after the block."""
    if spawning.must_allow_ptrace():
        folders = filter(None, (str(Path(__file__).with_name("job_site")), environment.get("PYTHONPATH")))
        environment = environment | {"PYTHONPATH": os.pathsep.join(folders), "HANGDOCTOR_WATCHER": str(watcher)}
    # Not TORCH_NCCL_DUMP_ON_TIMEOUT, although torch reads the pipe only once in minutes without it: with it, every
    # rank polls the store, and one rank's timeout aborts them all (ProcessGroupNCCL.cpp, 2.13).
    stem = _pipe_stem() if asks_nccl and _PIPE not in environment else None
    if stem is None:
        yield environment
        return
    try:
        yield environment | {_PIPE: stem}
    finally:
        for pipe in Path(stem).parent.glob(f"{Path(stem).name}*"):
            with contextlib.suppress(OSError):
                pipe.unlink()
