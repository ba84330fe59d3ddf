"""Cuts a text down to some of its characters, and finds those that a pattern needs."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator

from hangdoctor.formats.logs.log_shapes import CUT
from hangdoctor.knowledge.vocabulary import parts_of, words_in_patterns

Span = tuple[int, int]

WORD = re.compile(r"[^\W_]+")
_PIECE = re.compile(r"[^\W_]+|\s+|.", re.S)
_FEW_SIGNS = re.compile(r"[ \t!-/:-@\[-`{-~]{0,5}")
# Enough for `: '` and `') `, and too little to tell anything of a password.
_OPENING = re.compile(r"""[\])>'"]?[:=,;.@/_-]? ?[(\[{<'"]?""")
_CLOSING = re.compile(r"""[\])}>'"]?[:=,;.@/_-]? ?[(\[<'"]?$""")
_REST_OF_A_NUMBER = re.compile(r"\d{1,4}(?![^\W_])")
_TO_ZEROS = str.maketrans("123456789", "0" * 9)
# The groups that the analysis reads, in log rows, death rows and source rows. Any other may hold the job's data.
_READ_GROUP = re.compile(
    r"(?:culprit|waiter|size|hours|minutes|seconds|ms)\d?|(?:local_)?rank|tasks|pid|host|status|signal|function"
)
_MOST_PIECES = 600
_SHORTEST_PART = 2


def _stand_in(gap: str, cut: str) -> str:
    """Return the cut for a stretch of text, between the brackets and quotes that the stretch has at its ends."""
    opening = _OPENING.match(gap)
    start = opening.end() if opening else 0
    closing = _CLOSING.search(gap, max(start, len(gap) - 4))
    return gap[:start].rstrip("_") + cut + (closing[0].lstrip("_") if closing else "")


def cut_down(text: str, kept: Iterable[Span], first_cut: str = CUT, later_cut: str = CUT) -> str:
    """Return the kept spans of a text, with a word that says so in the place of each stretch between them."""
    parts = []
    at, cut = 0, first_cut
    for start, end in (*sorted(kept), (len(text), len(text))):
        if start > at:
            gap = text[at:start]
            if not _FEW_SIGNS.fullmatch(gap.strip()):
                gap, cut = _stand_in(gap, cut), later_cut
            parts.append(gap)
        parts.append(text[max(at, start) : end])
        at = max(at, end)
    return "".join(parts)


def is_known(word: str, vocabulary: Collection[str]) -> bool:
    """Return whether a word is in the vocabulary, or is put together from such words, as QueueFeederThread is."""
    if word.lower() in vocabulary:
        return True
    if not (word.isascii() and word.isalpha()):
        return False
    return all(len(part) > _SHORTEST_PART and part in vocabulary for part in parts_of(word))


def known_words(text: str, vocabulary: Collection[str]) -> Iterator[Span]:
    return (word.span() for word in WORD.finditer(text) if is_known(word[0], vocabulary))


def needed_by(reading: Callable[[str], object], text: str) -> list[Span]:
    """Return the pieces of a text without which it would be read differently. Each is blotted out in turn."""
    wanted, needed = reading(text), []
    pieces = [piece.span() for piece in _PIECE.finditer(text)]
    if len(pieces) > _MOST_PIECES:
        pieces[_MOST_PIECES:] = [(pieces[_MOST_PIECES][0], len(text))]
    for start, end in pieces:
        blotted = text[:start] + "_" * (end - start) + text[end:]
        if reading(blotted) == wanted:
            text = blotted
        else:
            needed.append((start, end))
    return needed


def groups_of(found: re.Match[str] | None) -> tuple[str | None, ...] | None:
    """Return what the analysis takes from a match, or None if there is no match."""
    return found and tuple(value for name, value in found.groupdict().items() if _READ_GROUP.fullmatch(name))


@functools.cache
def _own_words(pattern: re.Pattern[str]) -> frozenset[str]:
    return words_in_patterns([pattern.pattern])


class Matches:
    """Finds the parts of a match that its pattern spells out, unlike those that a wildcard lets through."""

    def __init__(self) -> None:
        self._known: dict[tuple[re.Pattern[str], str], list[Span]] = {}

    def wording(self, found: re.Match[str]) -> list[Span]:
        key = found.re, found[0].translate(_TO_ZEROS)
        if key not in self._known:
            self._known[key] = self._wording_within(found)
        spans = [(found.start() + start, found.start() + end) for start, end in self._known[key]]
        # A pattern may ask for only a number's first digit, and half a number would mislead.
        if found[0][-1:].isdigit() and (rest := _REST_OF_A_NUMBER.match(found.string, found.end())):
            spans.append(rest.span())
        return spans

    def wording_in(self, text: str, patterns: Iterable[re.Pattern[str]]) -> list[Span]:
        return [span for pattern in patterns if (found := pattern.search(text)) for span in self.wording(found)]

    @staticmethod
    def _wording_within(found: re.Match[str]) -> list[Span]:
        # One character shows whether the match begins a line or a word, and a pattern may look far ahead.
        before = found.string[max(0, found.start() - 1) : found.start()]
        after = found.string[found.end() : found.end() + 4096]

        def reading(text: str) -> object:
            again = found.re.match(before + text + after, len(before))
            return again and (groups_of(again), again.end())

        return [*needed_by(reading, found[0]), *known_words(found[0], _own_words(found.re))]
