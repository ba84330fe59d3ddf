"""What `hangdoctor run` adds to its job's environment, unless `--no-prepare` is given."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hangdoctor.watch import spawning


def _job_environment(environment: dict[str, str], watcher: int, folder: str) -> dict[str, str]:
    # Not TORCH_NCCL_DUMP_ON_TIMEOUT, although torch reads the pipe only once in minutes without it: with it, every
    # rank polls the store, and one rank's timeout aborts them all (ProcessGroupNCCL.cpp, 2.13).
    added = {}
    if "TORCH_NCCL_DEBUG_INFO_PIPE_FILE" not in environment:
        # Not in `folder`: ranks that are started on other hosts inherit the name, and torch fails if it cannot make it.
        added["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] = f"/tmp/{os.path.basename(folder)}-rank"
    if not environment.keys() & {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}:
        added["TORCH_NCCL_TRACE_BUFFER_SIZE"] = "2000"
    if spawning.must_allow_ptrace():
        shutil.copy(Path(__file__).with_name("allow_ptrace.py"), Path(folder, "sitecustomize.py"))
        added["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, environment.get("PYTHONPATH"))))
        added["HANGDOCTOR_WATCHER"] = str(watcher)
    return environment | added


def _remove_pipes(folder: str) -> None:
    for pipe in Path("/tmp").glob(f"{os.path.basename(folder)}-rank*"):
        with contextlib.suppress(OSError):
            pipe.unlink()


@contextlib.contextmanager
def prepared(environment: dict[str, str], watcher: int) -> Iterator[dict[str, str]]:
    """The files that it names last as long as the block."""
    folder = tempfile.mkdtemp(prefix="hangdoctor-run-")
    try:
        yield _job_environment(environment, watcher, folder)
    finally:
        _remove_pipes(folder)
        shutil.rmtree(folder, ignore_errors=True)
