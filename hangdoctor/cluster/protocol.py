"""What passes between hangdoctor and its collectors.

A request is one word, safe in any shell. A reply is short marked lines, since srun cuts lines at 1,024 bytes,
ClusterShell does not keep raw bytes, and a login script may print anything in between.
"""

import base64
import binascii
import re
import zlib
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from hangdoctor.model import CAPTURE_FORMAT, Snapshot
from hangdoctor.model.variables import Inquiry
from hangdoctor.version import __version__

PROTOCOL = 1
MOST_WAIT_S = 2.0
NO_PROCESS = "no process of the job runs there"
_PIECE = 760
_KEPT_LINES, _KEPT_CHARACTERS = 4, 600
_MOST_BYTES = 256 << 20
MARKED_LINE = re.compile(r"hangdoctor:(hello|python|data|end|error) ?(.*)")


class Request(msgspec.Struct, frozen=True, kw_only=True):
    protocol: int = PROTOCOL
    slurm_job: str | None = None
    match: str | None = None
    start_at: float = 0
    most_wait_s: float = MOST_WAIT_S
    """Clocks may be far apart, so no host waits longer than this for the common start."""
    window_s: float = 0
    deadline_s: float = 30
    pause: bool = False
    ask_nccl: bool = False
    salt: bytes = b""
    inquiry: Inquiry | None = None

    def word(self) -> str:
        return msgspec.json.encode(self).hex()


class Hello(msgspec.Struct, frozen=True):
    protocol: int
    format: int
    version: str
    slurm_node: str | None = None
    slurm_step: str | None = None


class Python(msgspec.Struct, frozen=True):
    """A host's interpreter, as shipping/survey.py describes it."""

    version: tuple[int, int]
    abi_flags: Literal["", "t"]
    machine: Annotated[str, msgspec.Meta(pattern=r"^\w+$")]
    glibc: Annotated[int, msgspec.Meta(ge=0, le=200)]
    """glibc's minor version, or 0 for musl."""
    magic: str
    """The magic number of its bytecode."""
    obstacle: str = ""
    """Why it cannot run the collector."""
    others: tuple[Annotated[str, msgspec.Meta(pattern=r"^/[\w/.+-]+$")], ...] = ()
    """Where it has an obstacle, the other Pythons there."""

    @property
    def abi(self) -> str:
        return "cp{}{}{}".format(*self.version, self.abi_flags)

    def __str__(self) -> str:
        libc = f"glibc 2.{self.glibc}" if self.glibc else "musl"
        return f"Python {self.version[0]}.{self.version[1]}{self.abi_flags}, {self.machine}, {libc}"


def hello_line(slurm_node: str | None, slurm_step: str | None) -> str:
    hello = Hello(PROTOCOL, CAPTURE_FORMAT, __version__, slurm_node, slurm_step)
    return "hangdoctor:hello " + msgspec.json.encode(hello).decode()


def error_line(text: str) -> str:
    return "hangdoctor:error " + " ".join(text.split())[:_PIECE]


def snapshot_lines(snapshot: Snapshot) -> Iterator[str]:
    text = base64.b64encode(zlib.compress(msgspec.json.encode(snapshot), 3)).decode()
    yield from (f"hangdoctor:data {text[start : start + _PIECE]}" for start in range(0, len(text), _PIECE))
    yield "hangdoctor:end"


def _shortened(line: str) -> str:
    """Return the line, cut in the middle: an error that has been wrapped many times ends with its cause."""
    half = _KEPT_CHARACTERS // 2
    return line if len(line) <= _KEPT_CHARACTERS else f"{line[:half]} ... {line[-half:]}"


class Reply:
    """One host's reply, as it arrives."""

    def __init__(self) -> None:
        self.hello: Hello | None = None
        self.snapshot: Snapshot | None = None
        self.error: str | None = None
        self.python: Python | None = None
        self.other_lines: list[str] = []
        """The last few lines that were not ours, in which launchers and shells explain themselves."""
        self.status: int | None = None
        self.pieces: list[str] = []

    @property
    def other_output(self) -> str:
        return " | ".join(self.other_lines)

    @property
    def compatible(self) -> bool:
        return self.hello is None or (self.hello.protocol == PROTOCOL and self.hello.format <= CAPTURE_FORMAT)

    @property
    def done(self) -> bool:
        has_answered = bool(self.snapshot or self.python or self.error)
        return has_answered or not self.compatible or self.status is not None

    def feed(self, line: str) -> None:
        marked = MARKED_LINE.search(line)
        if not marked:
            text = _shortened(line.strip())
            if text and text not in self.other_lines:
                self.other_lines = [*self.other_lines, text][-_KEPT_LINES:]
            return
        try:
            self._take(marked[1], marked[2].strip())
        except (msgspec.DecodeError, binascii.Error, zlib.error, ValueError):
            self.error = "its reply is damaged"

    def _take(self, kind: str, text: str) -> None:
        if kind == "hello":
            self.hello = msgspec.json.decode(text, type=Hello)
        elif kind == "python":
            self.python = msgspec.json.decode(text, type=Python)
        elif kind == "error":
            self.error = text
        elif kind == "data" and len(self.pieces) * _PIECE < _MOST_BYTES:
            self.pieces.append(text)
        elif kind == "end" and self.compatible:
            packed, self.pieces = base64.b64decode("".join(self.pieces)), []
            self.snapshot = msgspec.json.decode(zlib.decompressobj().decompress(packed, _MOST_BYTES), type=Snapshot)
