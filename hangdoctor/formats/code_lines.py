"""Python source without its comments, the contents of its strings, and its odd numbers.

`tokenize` cannot do this. It refuses a line taken out of its file and the syntax of a newer Python, and it reads
f-strings differently from one version to the next.
"""

import keyword
import re
from collections.abc import Iterator

ELLIPSIS = "..."
_MOST_DIGITS = 3
_START = re.compile(r"""#[^\n]*|(?P<prefix>(?<!\w)[rRbBuUfFtT]{1,2})?(?P<quote>\"\"\"|'''|["'])""")
_IN_A_STRING = re.compile(r"""\\[^{]|\{\{|[{}\n]|\"\"\"|'''|["']""")
_NUMBER = re.compile(r"(?<![\w.])(?:0[xXoObB]\w+|\.?\d[\d_.]*(?:[eE][-+]?\d+)?\w*)")
_DECIMAL = re.compile(r"[-+]?(\d{0,15})\.?(\d{0,15})(?:[eE][-+]?\d{1,3})?")
_TOKEN = re.compile(r"""(?P<string>\w{0,2}(?:"[."]*|'[.']*))|(?P<name>\w+)|\S""")
_KEYWORDS = {*keyword.kwlist, "match", "case", "type"} - {"True", "False", "None"}
_FOREIGN_SIGNS = {"$", "?", "`", "%", "!", "<", "/"}
_BEFORE_A_STRING = re.compile(r"(?:^|[(\[{=,:+]|\b(?:return|yield|in))\s*\w{0,2}$")


def is_round(number: str) -> bool:
    """Return whether a number is of the kind that people choose as a setting, and too plain to identify anything."""
    match = _DECIMAL.fullmatch(number.replace("_", ""))
    if not match or not (match[1] or match[2]):
        return False
    if len((match[1] + match[2]).strip("0")) <= _MOST_DIGITS:
        return True
    return number.isdecimal() and int(number).bit_count() == 1


def _end_of_string(text: str, start: int, quote: str, has_fields: bool) -> int:
    """Return where a string ends. From Python 3.12, a field of an f-string may hold the string's own quotes."""
    open_fields = 0
    position = start
    while match := _IN_A_STRING.search(text, position):
        sign, position = match[0], match.end()
        if sign == "\n" and len(quote) == 1 and not open_fields:
            return match.start()
        if sign.startswith(quote) and not open_fields:
            return match.start() + len(quote)
        if has_fields and sign == "{":
            open_fields += 1
        elif open_fields and sign == "{{":
            open_fields += 2
        elif open_fields and sign == "}":
            open_fields -= 1
    return len(text)


def _pieces(text: str, keeps_strings: bool) -> Iterator[str]:
    position = 0
    while match := _START.search(text, position):
        yield text[position : match.start()]
        position = match.end()
        if quote := match["quote"]:
            prefix = match["prefix"] or ""
            end = _end_of_string(text, position, quote, has_fields=not {"f", "t"}.isdisjoint(prefix.lower()))
            content = "" if text[position:end] == quote else ELLIPSIS
            emptied = f"{prefix}{quote[0]}{content}{quote[0]}" + "\n" * text.count("\n", position, end)
            yield text[match.start() : end] if keeps_strings else emptied
            position = end
    yield text[position:]


def without_comments(source: str) -> str:
    return "".join(_pieces(source, keeps_strings=True))


def without_contents(source: str) -> list[str]:
    """Return the lines of a whole file. A line that lies within a string is empty."""
    code = "".join(_pieces(source, keeps_strings=False))
    code = _NUMBER.sub(lambda match: match[0] if is_round(match[0]) else ELLIPSIS, code)
    return [line.rstrip() for line in code.split("\n")]


def _is_code(line: str) -> bool:
    """Return whether a line without its strings can be Python. In prose, one word follows another."""
    if line[:1] in _FOREIGN_SIGNS:
        return False
    before = None
    for token in _TOKEN.finditer(line):
        kind = None if token[0] in _KEYWORDS else token.lastgroup
        if before and kind and "name" in (before, kind):
            return False
        before = kind
    return True


def lone_line(line: str) -> str:
    """Return one line without its contents, or an ellipsis if it may begin inside a string of its unread file."""
    for quote in ('"""', "'''"):
        if line.count(quote) % 2 and not _BEFORE_A_STRING.search(line.partition(quote)[0][-80:]):
            return ELLIPSIS
    code = " ".join(without_contents(line)).strip()
    return code if code and _is_code(code) else ELLIPSIS
