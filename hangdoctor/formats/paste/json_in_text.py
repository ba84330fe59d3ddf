"""Finds py-spy's, RAS's and the Flight Recorder's JSON among other lines, as in what was copied from a terminal."""

import re
from collections.abc import Iterator

_START = re.compile(
    r'\[\s{0,40}\{\s{0,40}"(?:pid|thread_id)"'
    r'|\{\s{0,40}"(?:nccl_version|communicators|comm_lib_version|nccl_comm_state|entries|pg_config|version)"'
)
_KEYS = ('"thread_id"', '"communicators"', '"pg_config"')
# Some versions of RAS leave out a comma, so a JSON parser cannot be asked where a document ends.
_BRACKET_OR_TEXT = re.compile(r'[][{}]|"[^"\\\n]*(?:\\.[^"\\\n]*)*"?')
_DEPTHS = {"[": 1, "{": 1, "]": -1, "}": -1}


def _end_of(text: str, start: int) -> int | None:
    depth = 0
    for token in _BRACKET_OR_TEXT.finditer(text, start):
        depth += _DEPTHS.get(token[0], 0)
        if not depth:
            return token.end()
    return None


def documents(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each document begins and ends, up to one that is cut short."""
    if not any(key in text for key in _KEYS):
        return
    end: int | None = 0
    while end is not None and (opening := _START.search(text, end)):
        if end := _end_of(text, opening.start()):
            yield opening.start(), end
