"""The exceptions in a log, and the file in which torchrun keeps one."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from hangdoctor.model import Frame

OPENING = "Traceback (most recent call last)"
EXCEPTION = re.compile(r"^(?:\w{1,60}\.){0,8}(?:[A-Z]\w{0,60})?(?:Error|Exception|Exit|Interrupt)(?::|$)")
FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,7}), in (\S{1,200})')
ATTEMPT = re.compile(r"attempt_(\d{1,7})/")
"""torchrun's --log-dir has such a folder for each start of the workers."""
WORKERS_FOLDER = re.compile(r"(?:.*/)?attempt_\d+/(\d{1,7})(?=/)")
"""Where torchrun's --log-dir has one rank's files. Its number is the local rank."""
# Directly under a frame, a class of any name.
ANY_EXCEPTION = re.compile(r"(?:\w{1,60}\.){0,8}_?[A-Z][a-z]\w{0,60}(?:: |$)")
CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
HARMLESS = ("Exception ignored", "Exception in thread", "--- Logging error", "Task exception was never retrieved")


class Raised(NamedTuple):
    """An exception, with those that were raised while it was handled."""

    at: int
    """The index of the first exception's line."""
    end: int
    texts: tuple[str, ...]
    frames: tuple[tuple[Frame, ...], ...]
    """Each exception's frames, outermost first. There are none where only its last line was pasted."""


def parse_tracebacks(lines: Sequence[str]) -> list[Raised]:
    """Return the exceptions, less those that Python reports and goes on from. Indents and source are gone already."""
    raised: list[Raised] = []
    frames: list[Frame] = []
    chained = harmless = under_a_frame = False
    for index, line in enumerate(lines):
        if frame := FRAME.match(line):
            frames.append(Frame(frame[3], frame[1], int(frame[2])))
        elif line.startswith(CHAINED):
            chained = True
        elif OPENING in line:
            frames = []
            if not chained:
                harmless = index > 0 and lines[index - 1].startswith(HARMLESS)
        elif EXCEPTION.match(line) or (under_a_frame and ANY_EXCEPTION.match(line)):
            # Tools write "Error: ..." of anything.
            if not harmless and (frames or not line.startswith(("Error", "Exit"))):
                old = raised.pop() if chained and raised else Raised(index, index, (), ())
                raised.append(Raised(old.at, index, (*old.texts[-8:], line), (*old.frames[-8:], tuple(frames))))
            frames, chained = [], False
        under_a_frame = frame is not None
    return raised


class _Details(msgspec.Struct):
    timestamp: float
    py_callstack: str = ""


class _Message(msgspec.Struct):
    message: str
    details: _Details = msgspec.field(name="extraInfo")


class _ErrorFile(msgspec.Struct):
    message: _Message


def parse_error_file(data: bytes) -> tuple[list[str], float] | None:
    """Return the traceback in an error.json (torch 1.9 to 2.13), less its source lines, and when it was raised."""
    try:
        error = msgspec.json.decode(data, type=_ErrorFile, strict=False).message
    except (msgspec.DecodeError, RecursionError):
        return None
    written = error.details.py_callstack if OPENING in error.details.py_callstack else error.message
    lines = [line.strip() for line in written.splitlines() if line.strip() and not line.startswith("    ")]
    return lines, error.details.timestamp
