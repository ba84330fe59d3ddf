"""Python stacks, from py-spy."""

import contextlib
import hashlib
import os
import re
import resource
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator

from hangdoctor.formats.stacks.pyspy_json import SpyFrame, SpyThread, parse_dump
from hangdoctor.formats.stacks.values import local_value
from hangdoctor.knowledge.names import SECRET
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Stack, Value
from hangdoctor.phrases import ending
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation
from hangdoctor.system.libc import die_with_parent, memory_file

INSTALL = "install it in hangdoctor's environment: pip install py-spy"
NEWEST_MINOR = 14
"""The newest CPython that every py-spy from 0.4.2 on knows."""
_TRIES = 3
_MOST_OUTPUT_BYTES = 64 << 20
OUTERMOST = re.compile(r".*(<module>|_bootstrap|_run_module_as_main|_shutdown|_exit_function)")
KEPT_IN_LIBRARIES = {"self", "group"}
DIGESTED = ("str", "list", "tuple", "dict")


class PySpyFailed(Exception):
    pass


def find_py_spy() -> str | None:
    """Return py-spy's path. Look beside the interpreter first: under sudo the environment's bin is not on PATH."""
    if chosen := os.environ.get("HANGDOCTOR_PY_SPY"):
        return shutil.which(os.path.abspath(chosen))
    folders = (os.path.dirname(sys.executable), sysconfig.get_path("scripts"), os.path.dirname(sys.argv[0]))
    return shutil.which("py-spy", path=os.pathsep.join(filter(os.path.isabs, folders))) or shutil.which("py-spy")


def _confine() -> None:
    die_with_parent()
    for limit, most in ((resource.RLIMIT_FSIZE, _MOST_OUTPUT_BYTES), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(limit, (most, most))


def run(program: str, *arguments: str) -> bytes:
    with open(memory_file("out"), "rb") as output, open(memory_file("err"), "rb") as errors:
        try:
            status = subprocess.call(
                [program, *arguments], stdin=subprocess.DEVNULL, stdout=output, stderr=errors, preexec_fn=_confine
            )
        except OSError as error:
            raise PySpyFailed(f"py-spy did not start: {error.strerror}") from None
        if status:
            said = procfs.decode(os.pread(errors.fileno(), 1024, 0)).strip().partition("\n")[0][:200]
            raise PySpyFailed(said or f"py-spy {ending(status)}")
        return os.pread(output.fileno(), output.tell(), 0)


def _dump(program: str, pid: int, *flags: str) -> list[SpyThread]:
    threads = parse_dump(run(program, "dump", "--json", *flags, "--pid", str(pid)))
    if threads is None:
        raise PySpyFailed("py-spy printed something that is not a dump")
    return threads


def dump(program: str, pid: int, running: bool) -> list[SpyThread]:
    """Return a dump. py-spy 0.4.4 can fail on a running thread, or cut its stack short and exit 0, so try again."""
    for _ in range(_TRIES - 1):
        try:
            threads = _dump(program, pid, "--nonblocking", "--locals")
        except PySpyFailed:
            continue
        if not running or all(OUTERMOST.match(thread.frames[-1].name) for thread in threads if thread.frames):
            return threads
    try:
        return _dump(program, pid, "--nonblocking", "--locals")
    except PySpyFailed:
        return _dump(program, pid, "--nonblocking")


def paused_native_stacks(py_spy: str, pid: int) -> Iterator[dict[int, Stack] | Operation]:
    """Stop the process, for --pause, and yield the native frames inside each innermost Python frame, by ident."""
    yield Operation("py-spy --native", 2)
    yield {thread.thread_id: thread.native_stack() for thread in _dump(py_spy, pid, "--native")}


def local_values(frames: list[SpyFrame], salt: bytes) -> tuple[Value, ...]:
    """Return the locals' numbers, types and addresses. Other content gets only a keyed digest, to show changes."""
    values = []
    for depth, frame in enumerate(reversed(frames)):
        library = is_library(frame.filename)
        for local in frame.locals or ():
            if local.repr is None:
                continue
            value = local_value(depth, local.name, local.repr, local.addr)
            if library:
                if value.type == "int" or local.name in KEPT_IN_LIBRARIES:
                    values.append(value)
            elif value.type in DIGESTED or SECRET.search(local.name):
                # An object's address changes without its meaning changing.
                content = re.sub(r" at 0x[0-9a-f]+", "", local.repr).encode(errors="replace")
                digest = int.from_bytes(hashlib.blake2s(content, key=salt, digest_size=3).digest(), "little")
                values.append(Value(depth, local.name, value.type, value.address, digest=digest))
            else:
                values.append(value)
    return tuple(values)
