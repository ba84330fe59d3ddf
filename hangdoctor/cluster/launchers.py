"""Starts the collectors, and hands their lines on as they arrive, until all have answered or the time is up."""

import contextlib
import os
import resource
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from hangdoctor.errors import TargetError
from hangdoctor.system.libc import terminate_with_parent

MOST_LINE_BYTES = 1 << 16
_GRACE_S = 0.4
POLL_S = 0.1
CHUNK_BYTES = 1 << 18


class Command(NamedTuple):
    words: tuple[str, ...]
    stdin: bytes = b""


class Listener(Protocol):
    def line(self, source: str, text: str) -> None: ...
    def ended(self, source: str, status: int) -> None: ...
    @property
    def done(self) -> bool:
        """Whether all hosts have answered, and will end by themselves."""

    @property
    def given_up(self) -> bool:
        """Whether the answers are no longer wanted."""


def allow_many_files() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))


def _await(children: list["subprocess.Popen[bytes]"], limit_s: float) -> None:
    until = time.monotonic() + limit_s
    while any(child.poll() is None for child in children) and time.monotonic() < until:
        time.sleep(0.01)


def _end(children: list["subprocess.Popen[bytes]"], patience_s: float) -> None:
    """End the children, with SIGTERM first: srun then ends its tasks, which it does not do when killed."""
    _await(children, patience_s)
    for number in (signal.SIGTERM, signal.SIGKILL):
        for child in children:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, number)
        _await(children, _GRACE_S)


def _write(selector: selectors.BaseSelector, key: selectors.SelectorKey) -> None:
    stream, rest = key.data
    try:
        rest = rest[os.write(key.fd, rest[:CHUNK_BYTES]) :]
    except BlockingIOError:
        return
    except BrokenPipeError:
        rest = b""
    if rest:
        selector.modify(stream, selectors.EVENT_WRITE, (stream, rest))
    else:
        selector.unregister(stream)
        stream.close()


def _read(selector: selectors.BaseSelector, listener: Listener, until: float) -> None:
    while selector.get_map() and not (listener.done or listener.given_up):
        if (left_s := until - time.monotonic()) <= 0:
            return
        for key, _ in selector.select(min(left_s, POLL_S)):
            if key.events == selectors.EVENT_WRITE:
                _write(selector, key)
                continue
            source, child, partial = key.data
            data = os.read(key.fd, 1 << 16)
            *lines, partial[:] = (partial + (data or b"\n")).split(b"\n")
            del partial[MOST_LINE_BYTES:]
            for line in lines:
                listener.line(source, line.decode(errors="replace"))
            if not data:
                selector.unregister(key.fileobj)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE_S)
                listener.ended(source, child.returncode or 0)


def run_commands(
    commands: Mapping[str, Command], listener: Listener, until: float, environment: Mapping[str, str] | None = None
) -> None:
    allow_many_files()
    children: list[subprocess.Popen[bytes]] = []
    with selectors.DefaultSelector() as selector:
        try:
            for source, command in commands.items():
                try:
                    child = subprocess.Popen(
                        command.words,
                        stdin=subprocess.PIPE if command.stdin else subprocess.DEVNULL,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.STDOUT,
                        env=environment,
                        start_new_session=True,
                        preexec_fn=terminate_with_parent,
                    )
                except OSError as error:
                    remedy = "Check that it is installed and on PATH."
                    raise TargetError(f"Cannot run {command.words[0]}: {error.strerror}.", remedy) from None
                children.append(child)
                assert child.stdout
                selector.register(child.stdout, selectors.EVENT_READ, (source, child, bytearray()))
                if child.stdin:
                    os.set_blocking(child.stdin.fileno(), False)
                    selector.register(child.stdin, selectors.EVENT_WRITE, (child.stdin, memoryview(command.stdin)))
            _read(selector, listener, until)
        finally:
            _end(children, 1.0 if listener.done else 0)
            for child in children:
                for stream in filter(None, (child.stdin, child.stdout)):
                    stream.close()


Launch = Callable[[Mapping[str, Command], Listener, float], None]


def per_host(prefix: Callable[[str], list[str]]) -> Launch:
    """Return a launcher that runs one local command for each host, with the remote command appended."""

    def launch(commands: Mapping[str, Command], listener: Listener, until: float) -> None:
        local = {host: Command((*prefix(host), *words), stdin) for host, (words, stdin) in commands.items()}
        run_commands(local, listener, until)

    return launch
