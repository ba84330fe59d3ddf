"""The words that hangdoctor knows. A postable bundle keeps only these words of the job's text."""

import functools
import re
from collections.abc import Iterable
from typing import Literal

from hangdoctor.knowledge import toml

WordList = Literal["words", "labels", "units", "choices", "settings", "errors"]
# In a pattern, `\bqueue` has the word `queue`, and a set of characters has none.
_NO_WORDS = re.compile(r"\\[a-zA-Z]|\(\?P<\w+>|\[[^\]]{3,}\]")
_EITHER_CASE = re.compile(r"\[([a-zA-Z])[a-zA-Z]\]")
_WORD = re.compile(r"[^\W_]+")
_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@functools.cache
def listed(name: WordList) -> frozenset[str]:
    return frozenset(toml.own_file("knowledge/vocabulary.toml")[name].split())


def parts_of(word: str) -> list[str]:
    """Return the parts of a word in camel case, in lower case and without its digits."""
    return [part.lower() for part in _PART.findall(word)]


def words_in(texts: Iterable[str]) -> frozenset[str]:
    """Return the words of some code or prose, whole and in parts, in lower case."""
    words = {word for word in _WORD.findall(" ".join(texts)) if not word.isdecimal()}
    return frozenset(part for word in words for part in (word.lower(), *parts_of(word)))


def words_in_patterns(patterns: Iterable[str]) -> frozenset[str]:
    return words_in(_NO_WORDS.sub(" ", _EITHER_CASE.sub(r"\1", pattern)) for pattern in patterns)
