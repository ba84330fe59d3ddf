"""The secrets in one line, and in one command line."""

import re
from collections.abc import Sequence

from hangdoctor.redact.named import named_secrets
from hangdoctor.redact.places import placed_secrets
from hangdoctor.redact.providers import tokens
from hangdoctor.redact.spans import Span

# A terminal's colour code, also as JSON, repr() and `cat -v` write it.
_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\033|\\u001[bB]|\^\[|\\e)\[[\d;]{0,20}m")
_SHORTEST = 5


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text) if "[" in text else text


def with_colours(text: str, spans: list[Span]) -> list[Span]:
    """Return the places in a coloured text of spans that were found in the text without its colours."""
    hidden = {at for code in _COLOUR.finditer(text) for at in range(*code.span())} if spans else None
    if not hidden:
        return spans
    shown = [at for at in range(len(text)) if at not in hidden]
    return [Span(shown[start], shown[end - 1] + 1, kind) for start, end, kind in spans if start < end]


def in_line(text: str, is_code: bool = False, line_before: str = "") -> list[Span]:
    if len(text) < _SHORTEST:
        return []
    plain = without_colours(text)
    spans = [*named_secrets(plain, is_code), *placed_secrets(plain), *tokens(plain, line_before)]
    return with_colours(text, spans)


def in_command(words: Sequence[str]) -> list[list[Span]]:
    """Return the secrets in each word. A name may be in one word and its value in the next, spaces and all."""
    spans = in_line("\0".join(words))
    # A pasted command line was split at every space, even between quotes.
    if any(re.match(r"(?:[\w-]+=)?[\"']", word) for word in words):
        spans += in_line(" ".join(words))
    by_word, at = [], 0
    for word in words:
        within = (span for span in spans if span.start < at + len(word) and span.end > at)
        by_word.append([Span(max(0, start - at), min(len(word), end - at), kind) for start, end, kind in within])
        at += len(word) + 1
    return by_word
