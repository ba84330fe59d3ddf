"""Values that are known to be secret, wherever else they appear and however they are written there."""

import base64
import html
import json
import re
import urllib.parse
from collections.abc import Iterable, Iterator

from hangdoctor.redact.lines import in_line
from hangdoctor.redact.secret_names import suspicion_of
from hangdoctor.redact.shapes import Suspicion, is_path, is_secret, looks_random
from hangdoctor.redact.spans import REMOVED, Span

_SHORTEST = 6
# Each value costs a search of all the text.
_MOST_VALUES = 256
# A word that shares this much with a random value is a piece of that value, left by a cut or a line break.
_PIECE = 10
_RUN = re.compile(rf"[A-Za-z0-9]{{{_PIECE},}}")
# What people set where a secret is not needed. Logs use these words for other things.
_STAND_INS = {"password", "secret", "default", "offline", "online", "example", "changeme", "unused", "timeout"}


def in_variable(name: str, value: str) -> list[Span]:
    if is_secret(value, suspicion_of(name)):
        return [Span(0, len(value))]
    skip = len(name) + 1
    return [span._replace(start=max(0, span.start - skip), end=span.end - skip) for span in in_line(f"{name}={value}")]


def secret_values(variables: Iterable[tuple[str, str]]) -> set[str]:
    secrets = [(value, in_variable(name, value)) for name, value in variables]
    # A variable may hold a whole file of credentials.
    secrets += [(value, in_line(value)) for value, spans in secrets if spans]
    return {part for text, spans in secrets for span in spans for part in parts_of(text, span)}


def parts_of(text: str, span: Span) -> set[str]:
    """Return the values to look for elsewhere, given a secret in a text."""
    value = text[span.start : span.end].strip()
    if span.kind == "credentials in URLs":
        value = value.partition(":")[2] or value
        return {value, urllib.parse.unquote(value)}
    if span.kind in ("forty hex digits", "random strings"):
        # These kinds are guesses, which a word such as `commit` elsewhere overrules.
        return set()
    return {value, *filter(looks_random, map(str.strip, value.splitlines()))}


def _spellings(value: str) -> Iterator[str]:
    data = value.encode(errors="replace")
    yield from (value, repr(value)[1:-1], html.escape(value), value.replace("'", "'\\''"))
    yield from (json.dumps(value)[1:-1], json.dumps(json.dumps(value)[1:-1])[1:-1])
    yield from (urllib.parse.quote(data), urllib.parse.quote(data, safe=""), urllib.parse.quote_plus(data))
    # Base64 spells a value in one of three ways, by its offset. The ends depend on the value's neighbours.
    if len(data) >= 12:
        yield from (base64.b64encode(bytes(shift) + data).decode()[4 if shift else 0 : -4] for shift in range(3))


def _is_distinct(value: str) -> bool:
    if value.isdigit():
        return len(value) >= 8
    is_common = value.lower() in _STAND_INS or is_path(value)
    return len(value) >= _SHORTEST and REMOVED not in value and not is_common


def _pieces(run: str) -> Iterator[str]:
    return (run[start : start + _PIECE] for start in range(len(run) - _PIECE + 1))


class Known:
    def __init__(self, values: Iterable[str], texts: Iterable[str]) -> None:
        """`texts` are all that will be searched."""
        chosen = [value for value in dict.fromkeys(values) if _is_distinct(value) or looks_random(value)][:_MOST_VALUES]
        whole = "\n".join(texts) if chosen else ""
        spellings = {spelling for value in chosen for spelling in _spellings(value)}
        self._spellings = [spelling for spelling in spellings if spelling in whole]
        runs = [run for value in chosen for run in _RUN.findall(value) if len(run) > _PIECE and looks_random(run)]
        pieces = {piece for run in runs for piece in _pieces(run)}
        self._pieces = {piece for piece in pieces if is_secret(piece, Suspicion.MIXED) or looks_random(piece)}

    def __bool__(self) -> bool:
        return bool(self._spellings or self._pieces)

    def spans(self, text: str) -> Iterator[Span]:
        for spelling in filter(text.__contains__, self._spellings):
            # A short word or number is also part of longer ones.
            is_short = len(spelling) < 16 and (spelling.isalpha() or spelling.isdigit())
            is_plain = is_short and not looks_random(spelling)
            pattern = rf"(?<![^\W_]){spelling}(?![^\W_])" if is_plain else re.escape(spelling)
            yield from (Span(*match.span(), "known values") for match in re.finditer(pattern, text))
        if self._pieces:
            runs = (run for run in _RUN.finditer(text) if not self._pieces.isdisjoint(_pieces(run[0])))
            yield from (Span(*run.span(), "known values") for run in runs)
