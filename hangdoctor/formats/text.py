"""Text as a terminal would have shown it."""

import codecs
import re

_ESCAPES = re.compile(r"\x1b\[[0-?]{0,40}[ -/]{0,4}[@-~]|\x1b\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\)|\x1b[()][A-Z0-9]")
_CONTROLS = bytes([*range(7), *range(14, 27), *range(28, 32)])
MOST_LINE_CHARACTERS = 4000


def without_escapes(text: str) -> str:
    return _ESCAPES.sub("", text) if "\x1b" in text else text


def screen_lines(text: str) -> list[str]:
    """Colours are dropped, and of a progress bar that redrew its line only the last state is kept."""
    lines = without_escapes(text).rstrip("\n").split("\n") if text else []
    return [line.rstrip("\r").rpartition("\r")[2][:MOST_LINE_CHARACTERS] for line in lines]


def decode(data: bytes) -> str | None:
    """None for bytes that are not text. PowerShell's `>` writes UTF-16, with a byte order mark or without."""
    head = data[:4096]
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    for encoding, zeros, others in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if zeros.count(0) > 0.8 * len(zeros) and others.count(0) < 0.1 * len(others):
            return data.decode(encoding, "replace")
    # A log that was rotated under its writer begins with a run of zeros.
    sample = data.lstrip(b"\0")[:4096]
    if data and len(sample.translate(None, _CONTROLS)) <= 0.95 * len(sample):
        return None
    return data.decode(errors="backslashreplace").replace("\0", "").replace("\ufeff", "")
