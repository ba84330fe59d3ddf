"""Python stacks, from py-spy."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig

from hangdoctor.formats.pyspy_json import SpyFrame, SpyThread, parse_dump
from hangdoctor.formats.values import local_value
from hangdoctor.knowledge.names import SECRET
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Value
from hangdoctor.observe import procfs
from hangdoctor.observe.worker_main import die_with_parent

INSTALL = "install it beside hangdoctor: pip install py-spy"
_TRIES = 3
_OUTERMOST = re.compile(r".*(<module>|_bootstrap|_run_module_as_main|_shutdown|_exit_function)")
_KEPT_IN_LIBRARIES = {"self", "group"}


class PySpyFailed(Exception):
    pass


def find_py_spy() -> str | None:
    """Beside the interpreter first: under sudo the environment's bin folder is off PATH."""
    if chosen := os.environ.get("HANGDOCTOR_PY_SPY"):
        return shutil.which(os.path.abspath(chosen))
    folders = (os.path.dirname(sys.executable), sysconfig.get_path("scripts"), os.path.dirname(sys.argv[0]))
    return shutil.which("py-spy", path=os.pathsep.join(filter(os.path.isabs, folders))) or shutil.which("py-spy")


def run(program: str, *arguments: str) -> bytes:
    try:
        done = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            preexec_fn=die_with_parent,
            check=False,
        )
    except OSError as error:
        raise PySpyFailed(f"py-spy did not start: {error.strerror}") from None
    if done.returncode:
        said = procfs.decode(done.stderr).strip().partition("\n")[0][:200]
        raise PySpyFailed(said or f"py-spy ended with status {done.returncode}")
    return done.stdout


def _dump(program: str, pid: int, *flags: str) -> list[SpyThread]:
    threads = parse_dump(run(program, "dump", "--json", *flags, "--pid", str(pid)))
    if threads is None:
        raise PySpyFailed("py-spy printed something that is not a dump")
    return threads


def dump(program: str, pid: int, running: bool) -> list[SpyThread]:
    """py-spy 0.4.4 can fail on a running thread, or cut its stack short and still exit 0, so those are read again."""
    for _ in range(_TRIES - 1):
        try:
            threads = _dump(program, pid, "--nonblocking", "--locals")
        except PySpyFailed:
            continue
        if not running or all(_OUTERMOST.match(each.frames[-1].name) for each in threads if each.frames):
            return threads
    try:
        return _dump(program, pid, "--nonblocking", "--locals")
    except PySpyFailed:
        return _dump(program, pid, "--nonblocking")


def dump_pausing(program: str, pid: int) -> list[SpyThread]:
    return _dump(program, pid, "--native")


def local_values(frames: list[SpyFrame], salt: bytes) -> tuple[Value, ...]:
    """Numbers, types and addresses. Of any other content, only a keyed digest that shows whether it changed."""
    values = []
    for depth, frame in enumerate(reversed(frames)):
        library = is_library(frame.filename)
        for local in frame.locals or ():
            if local.repr is None:
                continue
            value = local_value(depth, local.name, local.repr, local.addr)
            if library:
                if value.type == "int" or local.name in _KEPT_IN_LIBRARIES:
                    values.append(value)
            elif value.type in ("str", "list", "tuple", "dict") or SECRET.search(local.name):
                # An object's address changes without its meaning changing.
                content = re.sub(r" at 0x[0-9a-f]+", "", local.repr).encode(errors="replace")
                digest = int.from_bytes(hashlib.blake2s(content, key=salt, digest_size=3).digest(), "little")
                values.append(Value(depth, local.name, value.type, value.address, digest=digest))
            else:
                values.append(value)
    return tuple(values)
