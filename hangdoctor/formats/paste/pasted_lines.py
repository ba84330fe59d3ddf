"""Undoes what launchers, log collectors, terminals and forums do to lines, and keeps what their prefixes said."""

import functools
import html
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hangdoctor.formats.paste import rich_lines
from hangdoctor.formats.paste.learned_prefixes import learned_prefixes
from hangdoctor.formats.paste.retyped_frames import as_printed
from hangdoctor.formats.stacks.stack_lines import FrameLine, classify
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
            rf"{_TIME} (?:[\w.-]{{1,80}} kernel|(?P<writer>[\w.-]{{1,80}} [\w.-]{{1,40}}\[\d{{1,7}}\])): ?",
            rf"[\[【]{_TIME}(?: {_LEVEL}| (?P<writer2>[\w ]{{1,24}}))?[\]】]:? ?",
            rf"(?:{_LEVEL} )?{_TIME}(?: \[[\w./]{{1,60}}:\d{{1,6}}\]| [\w.]{{1,60}}:\d{{1,6}}\])?(?: [|-](?= )"
            rf"(?!.{{0,4000}}\|$))?(?: |$)",
            r"[EWIF]\d{4} [\d:.]{8,18} {1,8}\d{1,20} [\w./]{1,200}:\d{1,6}\] ?",
            r"\[ {0,8}\+?\d{1,9}\.\d{3,9}\](?:\[ {0,8}[TC]\d{1,7}\])? ?",
            r"[^|]{0,80}\d%\|[^|]{0,200}\| {0,8}\d{1,12}/\d{1,12} \[[^\]]{0,200}\](?=.)",
        )
    )
)
_ACTOR_RANK = re.compile(r"(?:rank=|Worker_TP)(\d{1,7})$")
# What is left of a colour code whose escape byte was lost, or shown as a picture or as text.
_BROKEN_COLOUR = re.compile(r"(?:\ufffd|\u241b|\^\[|\\x1b|\\033|\\u001b)?\[\d{1,2}(?:;\d{1,3}){0,4}m(?![\]\d])")
_COLOUR_SIGN = re.compile(r"\[[\d;]{1,18}m")
# Editors take train.py and libc.so for web addresses, and escape what would be Markdown.
_AUTOLINK = re.compile(r"\[([\w.-]{1,120})\]\(https?://\1/?\)")
_TYPOGRAPHY = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\xa0": " ", "\u200b": ""})
_STARTS = re.compile(
    r"(?<= )(?=Thread (?:\w{1,18} )?\((?:active|idle|most recent|Thread)|(?<!Parent )Process \d{1,8}: |Traceback \(most"
    r"|(?:Current thread) 0x|(?<!\) )File \"|#\d{1,3} {1,2}(?:0x|\w{1,60} \()|KeyboardInterrupt$)"
)
_SPY_FRAME_ENDS = re.compile(r"(\.(?:py|so)[\w.]{0,20}(?::\d{1,7})?\)|\"MainThread\"|>:\d{1,7}\)) (?=\S)")
_LINE_NUMBER = re.compile(r"(\d{1,9})[:-]")
_FRAME_SIGN = re.compile(r'\.py[":]|#\d')
_Rewrite = Callable[[list[str]], list[str]]
# In order, each with the signs of a text that needs it. They begin with a literal, for speed.
_REWRITES: tuple[tuple[list[re.Pattern[str]], _Rewrite], ...] = tuple(
    ([re.compile(sign, re.M) for sign in signs], rewrite)
    for signs, rewrite in (
        ([r"\.py:\d{1,6}$"], rich_lines.without_columns),
        ([r"- Traceback \(most", r"\u2500 Traceback \(most", "\u2771"], rich_lines.unboxed),
        ([r"File\b", r"\.py:\d{1,7}\)"], rich_lines.rejoined_frames),
        ([r"\.py(?!:\d{1,7}\])", r"\.so[\d.]{0,24}\)"], as_printed),
    )
)
_MOST_PREFIXES = 8
_NARROWEST, _WIDEST, _MOST_PIECES = 60, 320, 6


class Origin(NamedTuple):
    """Who wrote a line. Lines of several writers are interleaved."""

    host: str | None = None
    rank: int | None = None
    pid: int | None = None
    writer: str | None = None
    """What else in its prefix tells it from the others."""


@functools.lru_cache(maxsize=8192)
def _unprefixed(line: str) -> tuple[Origin, str]:
    origin, line = Origin(), line.rstrip()
    for _ in range(_MOST_PREFIXES):
        if len(line) > 2 and line[0] == "`" == line[-1] and line[1] != "`" and "` " not in line:
            line = line[1:-1]
        if not (found := _PREFIX.match(line)) or not found.end():
            break
        line = line[found.end() :]
        if not found.lastgroup:
            continue
        parts = {name.rstrip("234"): value for name, value in found.groupdict().items() if value}
        actor = _ACTOR_RANK.search(parts.get("actor", ""))
        rank = parts.get("rank") or (actor[1] if actor else None)
        pid = parts.get("pid")
        origin = Origin(
            parts.get("host", origin.host),
            int(rank) if rank else origin.rank,
            int(pid) if pid else origin.pid,
            parts.get("writer", origin.writer),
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


def _is_open(line: str) -> bool:
    return line.count("(") > line.count(")")


def _unwrapped(lines: list[str]) -> Iterator[str]:
    """A terminal breaks long lines in mid-word, all at its own width.

    Only frames are put together again, and lines that it broke within parentheses.
    """
    longest = max(map(len, lines))
    # A quote mark before the first line makes that one longer.
    width = longest - 1 if sum(len(line) == longest - 1 for line in lines) > 2 and lines[0][:1] == "`" else longest
    full = {line for line in lines if len(line) >= width} if _NARROWEST <= width <= _WIDEST else set()
    # rich fills its lines to one width, and breaks them in its own way.
    if any(line.endswith((" " * 8, "\u2502")) or "- Traceback (most" in line for line in full):
        full = set()
    # Whole lines may happen to be the longest, but not several different ones, or one that makes no sense.
    if len(full) < 3 and all(map(_is_frame, full)):
        yield from lines
        return
    start = 0
    while start < len(lines):
        end = start + 1
        while end < min(len(lines), start + _MOST_PIECES) and lines[end - 1] in full and not _is_frame(lines[end]):
            end += 1
        whole = "".join(lines[start:end])
        is_mended = len(full) > 2 and _is_open(lines[start]) and not _is_open(whole)
        end = end if end > start + 1 and (is_mended or _is_frame(whole)) else start + 1
        yield "".join(lines[start:end])
        start = end


def _without_known_prefixes(line: str) -> tuple[Origin, str]:
    return _unprefixed(line) if len(line) <= MOST_LINE_CHARACTERS else _unprefixed.__wrapped__(line)


def _without_line_numbers(lines: list[str]) -> list[str]:
    """`grep -n` numbers lines as Slurm numbers ranks, but from 1, and no number comes twice."""
    last, said = 0, set()
    for line in filter(None, lines):
        if line != "--":
            if not (found := _LINE_NUMBER.match(line)) or int(found[1]) <= last:
                return lines
            last = int(found[1])
            said.add(line[found.end() :])
    rests = [_LINE_NUMBER.sub("", line, 1) for line in lines if line != "--"]
    return rests if sum(map(_is_frame, itertools.islice(said, 1000))) > 1 else lines


def _drop_lone_writers(origins: list[Origin], lines: list[str]) -> None:
    """A logger puts its prefix on a message's first line alone, which must stay with the frames below it."""
    named = [at for at, origin in enumerate(origins) if origin.writer]
    if not any(_is_frame(lines[at][:MOST_LINE_CHARACTERS]) for at in named if _FRAME_SIGN.search(lines[at])):
        plain = {origin: origin._replace(writer=None) for origin in {origins[at] for at in named}}
        for at in named:
            origins[at] = plain[origins[at]]


def _rewrite(origins: list[Origin], lines: list[str], rewrites: list[_Rewrite]) -> None:
    """Each writer's lines by themselves, and each in its place."""
    places: dict[Origin, list[int]] = defaultdict(list)
    for at, origin in enumerate(origins if rewrites else ()):
        places[origin].append(at)
    for own in places.values():
        for rewrite in rewrites:
            own = [at for at in own if lines[at]]
            for at, line in zip(own, rewrite([lines[at] for at in own]), strict=True):
                lines[at] = line


def unprefixed_lines(text: str) -> tuple[list[Origin], list[str]]:
    """Each line's origin, and the lines."""
    text = without_escapes(text)
    if "&lt;" in text or "&gt;" in text or "&quot;" in text:
        text = html.unescape(text)
    if _COLOUR_SIGN.search(text):
        text = _BROKEN_COLOUR.sub("", text)
    text = _AUTOLINK.sub(r"\1", text) if "](http" in text else text
    if "\\_" in text and ":\\" not in text:
        text = re.sub(r"\\(_)(?=[\w\\.])", r"\1", text)
    if not text.isascii():
        text = text.translate(_TYPOGRAPHY)
    raw = _unwrapped(re.split(r"\r*\n|\r", text) if "\r" in text else text.split("\n"))
    found = [each for each in map(_without_known_prefixes, _without_line_numbers(list(raw))) if each[1]]
    origins, lines = [origin for origin, _ in found], [line for _, line in found]
    _drop_lone_writers(origins, lines)
    for at, writer, rest in learned_prefixes(lines):
        outer, (inner, lines[at]) = origins[at], _without_known_prefixes(rest)
        rank = next((each for each in (inner.rank, writer.rank, outer.rank) if each is not None), None)
        name = " ".join(filter(None, (outer.writer, writer.name))) or None
        origins[at] = Origin(inner.host or outer.host, rank, inner.pid or writer.pid or outer.pid, name)
    return origins, lines


def pasted_lines(text: str) -> Iterator[tuple[Origin, str]]:
    origins, lines = unprefixed_lines(text)
    text = "\n".join(lines)
    _rewrite(origins, lines, [rewrite for signs, rewrite in _REWRITES if any(sign.search(text) for sign in signs)])
    for origin, line in zip(origins, lines, strict=True):
        if "\n" in line:
            yield from ((origin, part) for part in line.split("\n"))
        elif len(line) > 60 and _is_collapsed(line):
            yield from (
                (origin, part.rstrip()) for part in _SPY_FRAME_ENDS.sub("\\1\n", _STARTS.sub("\n", line)).split("\n")
            )
        elif line:
            yield origin, line
