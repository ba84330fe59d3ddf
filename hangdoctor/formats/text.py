"""Text as a terminal would have shown it."""

import re

_ESCAPES = re.compile(r"\x1b\[[0-?]{0,40}[ -/]{0,4}[@-~]|\x1b\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\)|\x1b[()][A-Z0-9]")
MOST_LINE_CHARACTERS = 4000


def without_escapes(text: str) -> str:
    return _ESCAPES.sub("", text) if "\x1b" in text else text


def screen_lines(text: str) -> list[str]:
    """Colours are dropped, and of a progress bar that redrew its line only the last state is kept."""
    lines = without_escapes(text).rstrip("\n").split("\n") if text else []
    return [line.rstrip("\r").rpartition("\r")[2][:MOST_LINE_CHARACTERS] for line in lines]
