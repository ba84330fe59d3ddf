"""Undoes what launchers, log collectors, terminals and forums do to lines, and keeps what their prefixes said."""

import functools
import html
import re
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.formats.stack_lines import FrameLine, classify
from hangdoctor.formats.text import MOST_LINE_CHARACTERS, without_escapes

_DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d|\d\d[-/]\d\d(?:[-/]\d{2,4})?|(?:[A-Z][a-z]{2} )?[A-Z][a-z]{2} [ \d]?\d)"
_TIME = rf"(?:{_DATE}[T ])?\d\d:\d\d:\d\d(?:[.,]\d{{1,9}})?(?:Z|[+-]\d\d:?\d\d| UTC| [AP]M)?(?:(?<=\d) 20[0-4]\d\b)?"
_LEVEL = r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)"
_PREFIX = re.compile(
    "|".join(
        (
            r" ?>(?: |$|(?=>))|\^C|`{3,9}(?:[A-Za-z-]{0,12}$)?|~~~[a-z]{0,12}$|\"\"\"|</?(?:pre|code|details)>",
            r"\[(?:rank|default) ?(?P<rank>\d{1,7})\](?:: ?| |$)",
            r"\[\d{1,7},(?P<rank2>\d{1,7})\] ?<std(?:out|err)>: ?",
            r" {0,6}(?P<rank3>\d{1,5}):(?: |$)(?!\[Horovod)",
            r"\[(?P<rank4>\d{1,3})\](?:<std(?:out|err)>:| |$)",
            r"\[(?P<pid>\d{4,7})\](?: |$)",
            r"\((?P<actor>[\w.:<> =-]{0,80}?) ?pid=(?P<pid2>\d{1,7})(?:, ip=(?P<host>[\w.:-]{1,60}))?\) ?",
            r"\[pod/(?P<host2>[\w.-]{1,120})/[\w.-]{1,120}\] ?",
            r"std(?:out|err) [FP](?: |$)",
            r"(?P<host3>[a-z][\w.-]{0,80}[-_]\d{1,4}) {1,30}\|(?: |$)",
            r"(?P<host4>[a-z][a-z-]{0,30}\d[\w.-]{0,60}|\d{1,3}(?:\.\d{1,3}){3}):(?: |$)",
            rf"{_TIME} [\w.-]{{1,80}} (?:kernel|[\w.-]{{1,40}}\[\d{{1,7}}\]): ?",
            rf"[\[【]{_TIME}(?: [\w ]{{1,24}})?[\]】]:? ?",
            rf"(?:{_LEVEL} )?{_TIME}(?: \[[\w./]{{1,60}}:\d{{1,6}}\]| [\w.]{{1,60}}:\d{{1,6}}\])?(?: [|-](?= )"
            rf"(?!.{{0,4000}}\|$))?(?: |$)",
            r"[EWIF]\d{4} [\d:.]{8,18} {1,8}\d{1,20} [\w./]{1,200}:\d{1,6}\] ?",
            r"\[ {0,8}\+?\d{1,9}\.\d{3,9}\](?:\[ {0,8}[TC]\d{1,7}\])? ?",
            r"[^|]{0,80}\d%\|[^|]{0,200}\| {0,8}\d{1,12}/\d{1,12} \[[^\]]{0,200}\]",
        )
    )
)
_ACTOR_RANK = re.compile(r"(?:rank=|Worker_TP)(\d{1,7})$")
# What is left of a colour code whose escape byte was lost, or shown as a picture or as text.
_BROKEN_COLOUR = re.compile(r"(?:\ufffd|\u241b|\^\[|\\x1b|\\033|\\u001b)?\[\d{1,2}(?:;\d{1,3}){0,4}m(?![\]\d])")
_TYPOGRAPHY = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\xa0": " ", "\u200b": ""})
_STARTS = re.compile(
    r"(?<= )(?=Thread (?:\w{1,18} )?\((?:active|idle|most recent|Thread)|(?<!Parent )Process \d{1,8}: |Traceback \(most"
    r"|(?:Current thread) 0x|(?<!\) )File \"|#\d{1,3} {1,2}(?:0x|\w{1,60} \()|KeyboardInterrupt$)"
)
_SPY_FRAME_ENDS = re.compile(r"(\.(?:py|so)[\w.]{0,20}(?::\d{1,7})?\)|\"MainThread\"|>:\d{1,7}\)) (?=\S)")
_MOST_PREFIXES = 8
_NARROWEST, _WIDEST, _MOST_PIECES = 60, 320, 6


class Origin(NamedTuple):
    """Who wrote a line. Lines of several writers are interleaved."""

    host: str | None = None
    rank: int | None = None
    pid: int | None = None


@functools.lru_cache(maxsize=8192)
def _unprefixed(line: str) -> tuple[Origin, str]:
    origin, line = Origin(), line.rstrip()
    for _ in range(_MOST_PREFIXES):
        if len(line) > 2 and line[0] == "`" == line[-1] and line[1] != "`":
            line = line[1:-1]
        if not (found := _PREFIX.match(line)) or not found.end():
            break
        line = line[found.end() :]
        parts = {name.rstrip("234"): value for name, value in found.groupdict().items() if value}
        actor = _ACTOR_RANK.search(parts.get("actor", ""))
        rank = parts.get("rank") or (actor[1] if actor else None)
        pid = parts.get("pid")
        origin = Origin(
            parts.get("host", origin.host), int(rank) if rank else origin.rank, int(pid) if pid else origin.pid
        )
    return origin, line.removesuffix("</pre>").removesuffix("</code>").removesuffix("```").rstrip()


def _is_collapsed(line: str) -> bool:
    return line.count(".py:") + line.count('File "') + line.count(" #") + ("Thread " in line) > 1 and (
        line.count(".py:") + ('"MainThread" ' in line) > 1
        or line.count('File "') > 1
        or ("#0 " in line and " #1 " in line)
    )


def _is_frame(line: str) -> bool:
    return isinstance(classify(_unprefixed(line)[1].strip()), FrameLine)


def _unwrapped(lines: list[str]) -> Iterator[str]:
    """A terminal breaks long lines in mid-word, all at its own width. Only frames are put together again."""
    width = max(map(len, lines))
    full = {line for line in lines if len(line) == width} if _NARROWEST <= width <= _WIDEST else set()
    # Whole lines may happen to be the longest, but not several different ones, or one that makes no sense.
    if len(full) < 3 and all(map(_is_frame, full)):
        yield from lines
        return
    start = 0
    while start < len(lines):
        end = start + 1
        while end < min(len(lines), start + _MOST_PIECES) and lines[end - 1] in full and not _is_frame(lines[end]):
            end += 1
        end = end if end > start + 1 and _is_frame("".join(lines[start:end])) else start + 1
        yield "".join(lines[start:end])
        start = end


def pasted_lines(text: str) -> Iterator[tuple[Origin, str]]:
    text = without_escapes(text)
    if "&lt;" in text or "&gt;" in text or "&quot;" in text:
        text = html.unescape(text)
    if "m" in text and "[" in text:
        text = _BROKEN_COLOUR.sub("", text)
    if not text.isascii():
        text = text.translate(_TYPOGRAPHY)
    for raw in _unwrapped(re.split(r"\r*\n|\r", text) if "\r" in text else text.split("\n")):
        origin, line = _unprefixed(raw) if len(raw) <= MOST_LINE_CHARACTERS else _unprefixed.__wrapped__(raw)
        if len(line) > 60 and _is_collapsed(line):
            yield from (
                (origin, part.rstrip()) for part in _SPY_FRAME_ENDS.sub("\\1\n", _STARTS.sub("\n", line)).split("\n")
            )
        elif line:
            yield origin, line
