"""What passes between hangdoctor and its collectors.

A request is one word, safe in any shell. A reply is short marked lines, since srun cuts lines at 1,024 bytes,
ClusterShell does not keep raw bytes, and a login script may print anything in between.
"""

import base64
import binascii
import re
import zlib
from collections.abc import Iterator

import msgspec

from hangdoctor.model import CAPTURE_FORMAT, Snapshot
from hangdoctor.version import __version__

PROTOCOL = 1
_PIECE = 760
_MOST_BYTES = 256 << 20
_LINE = re.compile(r"hangdoctor:(hello|data|end|error) ?(.*)")


class Request(msgspec.Struct, frozen=True, kw_only=True):
    protocol: int = PROTOCOL
    slurm_job: str | None = None
    match: str | None = None
    start_at: float = 0
    window_s: float = 0
    deadline_s: float = 30
    pause: bool = False
    ask_nccl: bool = False
    salt: bytes = b""

    def word(self) -> str:
        return msgspec.json.encode(self).hex()


class Hello(msgspec.Struct, frozen=True):
    protocol: int
    format: int
    version: str
    slurm_node: str | None = None
    slurm_step: str | None = None


def hello_line(slurm_node: str | None, slurm_step: str | None) -> str:
    return (
        "hangdoctor:hello "
        + msgspec.json.encode(Hello(PROTOCOL, CAPTURE_FORMAT, __version__, slurm_node, slurm_step)).decode()
    )


def error_line(text: str) -> str:
    return "hangdoctor:error " + " ".join(text.split())[:_PIECE]


def snapshot_lines(snapshot: Snapshot) -> Iterator[str]:
    text = base64.b64encode(zlib.compress(msgspec.json.encode(snapshot), 3)).decode()
    yield from (f"hangdoctor:data {text[at : at + _PIECE]}" for at in range(0, len(text), _PIECE))
    yield "hangdoctor:end"


class Reply:
    """One host's, as it arrives."""

    def __init__(self) -> None:
        self.hello: Hello | None = None
        self.snapshot: Snapshot | None = None
        self.error: str | None = None
        self.other_output = ""
        """The last line that was not ours, which is where ssh and shells explain themselves."""
        self.status: int | None = None
        self.pieces: list[str] = []

    @property
    def compatible(self) -> bool:
        return self.hello is None or (self.hello.protocol == PROTOCOL and self.hello.format <= CAPTURE_FORMAT)

    @property
    def done(self) -> bool:
        return bool(self.snapshot or self.error or not self.compatible or self.status is not None)

    def feed(self, line: str) -> None:
        if not (found := _LINE.search(line)):
            self.other_output = line.strip()[:200] or self.other_output
            return
        try:
            self._take(found[1], found[2].strip())
        except (msgspec.DecodeError, binascii.Error, zlib.error, ValueError):
            self.error = "its reply is damaged"

    def _take(self, kind: str, text: str) -> None:
        if kind == "hello":
            self.hello = msgspec.json.decode(text, type=Hello)
        elif kind == "error":
            self.error = text
        elif kind == "data" and len(self.pieces) * _PIECE < _MOST_BYTES:
            self.pieces.append(text)
        elif kind == "end" and self.compatible:
            packed, self.pieces = base64.b64decode("".join(self.pieces)), []
            self.snapshot = msgspec.json.decode(zlib.decompressobj().decompress(packed, _MOST_BYTES), type=Snapshot)
