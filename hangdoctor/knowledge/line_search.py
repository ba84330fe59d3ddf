"""Searches a long log for many patterns. A pattern is not run if it needs a word that the log lacks."""

import functools
import re
from collections.abc import Iterable

from hangdoctor.knowledge.rows import pattern

_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{[\d,]*\}|.", re.S)
# Flags and comments, and escapes of several characters.
_NOT_UNDERSTOOD = re.compile(r"\(\?[aiLux#]|\(\?[ms]+[aiLux]|\\[xuUN\d]")
_SHORTEST_WORD = 3


def _is_literal(token: str) -> bool:
    """Return whether a token of a pattern stands for one fixed character, other than a digit."""
    is_a_class = token[0] == "\\" and token[-1].isalpha()
    return not (is_a_class or token[0] in "[.^$+" or token[-1].isdigit())


@functools.cache
def needed_words(text: str) -> tuple[str, ...] | None:
    """Return words without digits, one of which is in every match of the pattern; or None if that cannot be told."""
    if _NOT_UNDERSTOOD.search(text):
        return None
    branches = [[""]]  # for each alternative, its runs of literal characters
    depth = 0
    for token in _TOKEN.findall(text):
        runs = branches[-1]
        depth += (token == "(") - (token == ")")
        if depth or token == ")":
            runs.append("")
        elif token == "|":
            branches.append([""])
        elif token in ("*", "?") or token[0] == "{":
            runs[-1:] = runs[-1][:-1], ""  # the last character is optional
        elif _is_literal(token):
            runs[-1] += token[-1]
        else:
            runs.append("")
    words = tuple(max(runs, key=len) for runs in branches)
    return words if min(map(len, words)) >= _SHORTEST_WORD else None


def is_found(text: str, subject: str) -> bool:
    """Return whether the pattern is in the subject. The pattern is compiled only if it may match."""
    words = needed_words(text)
    return (words is None or any(word in subject for word in words)) and bool(pattern(text).search(subject))


class LineSearch:
    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = list(dict.fromkeys(lines))
        # Without their digits, most of a log's lines are the same.
        bare = "\n".join(self.lines).encode(errors="replace").translate(None, b"0123456789")
        self._wording = b"\n".join(set(bare.split(b"\n")))

    def may_hold(self, text: str) -> bool:
        words = needed_words(text)
        return words is None or any(word.encode(errors="replace") in self._wording for word in words)

    def candidates(self, text: str) -> list[str]:
        """Return the lines that hold a word which the pattern needs, in order."""
        if (words := needed_words(text)) is None:
            return self.lines
        present = [word for word in words if word.encode(errors="replace") in self._wording]
        holding = {line for word in present for line in self.lines if word in line}
        return [line for line in self.lines if line in holding] if holding else []

    def matching(self, text: str) -> list[str]:
        lines = self.candidates(text)
        return list(filter(pattern(text).search, lines)) if lines else []
