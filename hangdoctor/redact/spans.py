"""Where in a text a secret is, and cutting it out."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

REMOVED = "[removed]"


class Span(NamedTuple):
    start: int
    end: int
    kind: str = "named secrets"
    """The heading under which the manifest counts the secret."""


def cut(text: str, spans: Iterable[Span], removed: Counter[str]) -> str:
    """Return the text without the spans. Spans that touch are cut and counted as one."""
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and span.start <= joined[-1].end:
            joined[-1] = joined[-1]._replace(end=max(span.end, joined[-1].end))
        elif span.start < span.end:
            joined.append(span)
    parts, at = [], 0
    for span in joined:
        if text[span.start : span.end] != REMOVED:
            parts += [text[at : span.start], REMOVED]
            at = span.end
            removed[span.kind] += 1
    return "".join(parts) + text[at:]
