"""Text as a terminal would have shown it."""

import codecs
import re

_ESCAPES = re.compile(r"\x1b\[[0-?]{0,40}[ -/]{0,4}[@-~]|\x1b\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\)|\x1b[()][A-Z0-9]")
_CONTROLS = bytes([*range(7), *range(14, 27), *range(28, 32)])
MOST_LINE_CHARACTERS = 4000


def without_escapes(text: str) -> str:
    return _ESCAPES.sub("", text) if "\x1b" in text else text


def screen_lines(text: str) -> list[str]:
    """Return the lines without colours, and with only the last state of a progress bar that redrew its line."""
    lines = without_escapes(text).rstrip("\n").split("\n") if text else []
    return [line.rstrip("\r").rpartition("\r")[2][:MOST_LINE_CHARACTERS] for line in lines]


def decode(data: bytes) -> str | None:
    """Return a file's text, or None if it is binary. It is UTF-8 unless a byte order mark says otherwise."""
    # UTF-32's mark begins like UTF-16's.
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = "utf-8"
        # A log that was rotated under its writer begins with a run of zeros.
        sample = data.lstrip(b"\0")[:4096]
        if data and len(sample.translate(None, _CONTROLS)) <= 0.95 * len(sample):
            return None
    # Files that were joined have a mark each.
    return data.decode(encoding, "replace").replace("\0", "").replace("\ufeff", "")
