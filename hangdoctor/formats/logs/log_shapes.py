"""Tells which lines of a log are alike, and what they count."""

import re

_NUMBER = re.compile(r"\b(?:0x)?[0-9a-f]{0,40}\d[0-9a-f]{0,40}\b|\d+")
_SPACE = re.compile(r"\s+")
STEP = re.compile(r"(?i)(?:step|(?:(?<![a-z])i|(?-i:I))ter(?:ation)?|epoch|batch|throughput)s?\W{0,12}(\d+(?:\.\d+)?)")
_NO_COUNT = re.compile(r"(?i)(?:rank|worker|gpu|cuda|node|pid|[tdpe]p)\W{0,3}\d+|(?<!\d)\d+(?:[-:/.,]\d+){2,}")
_INTEGER = re.compile(r"(?<![\w.])\d{1,12}(?!\w|\.\d)")
CUT = "_cut_"
"""Stands for text that a postable bundle leaves out. It is one word, so that it fits where a pattern takes any."""
MARK = re.compile(r"_cut(\d{1,9})(?:n(\d{1,9}))?_")
"""The first cut in a line. It has the number of the line's shape, and the place of its count among that shape's."""


def mark(number: int, place: int | None = None) -> str:
    return f"_cut{number}_" if place is None else f"_cut{number}n{place}_"


def shape(line: str) -> str:
    """Return a text that is the same for lines that differ only in their numbers and ids."""
    if "_cut" in line and (marked := MARK.search(line)):
        return mark(int(marked[1]))
    return _SPACE.sub(" ", _NUMBER.sub("0", line))


def steps(line: str) -> tuple[str, ...]:
    """Return the numbers in a line that are named as a measure of progress."""
    return tuple(STEP.findall(line))


def count(line: str) -> tuple[float, ...]:
    """Return how far a line's writer had come: the steps, or else the first integer that is no rank, date or time."""
    if (marked := MARK.search(line)) and marked[2]:
        return (float(marked[2]),)
    return tuple(map(float, steps(line) or _INTEGER.findall(_NO_COUNT.sub(" ", line))[:1]))
