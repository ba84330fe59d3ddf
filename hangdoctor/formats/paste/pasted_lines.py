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
# The rewrites in their order, each with the signs of a text that needs it. A sign begins with a literal, for speed.
_REWRITES: dict[_Rewrite, tuple[str, ...]] = {
    rich_lines.without_columns: (r"(?m)\.py:\d{1,6}$",),
    rich_lines.unboxed: (r"- Traceback \(most", r"\u2500 Traceback \(most", "\u2771"),
    rich_lines.rejoined_frames: (r"File\b", r"\.py:\d{1,7}\)"),
    as_printed: (r"\.py(?!:\d{1,7}\])", r"\.so[\d.]{0,24}\)"),
}
_MOST_PREFIXES = 8
_NARROWEST, _WIDEST, _MOST_PIECES = 60, 320, 6


class Origin(NamedTuple):
    """Who wrote a line. Lines of several writers are interleaved."""

    host: str | None = None
    rank: int | None = None
    pid: int | None = None
    writer: str | None = None
    """Whatever else in the prefix tells this writer from the others."""

    def or_rank(self, rank: int | None) -> "Origin":
        """Return this origin, with the given rank if it has none of its own."""
        return self if self.rank is not None or rank is None else Origin(self.host, rank, self.pid, self.writer)


def _named_by(prefix: re.Match[str], outer: Origin) -> Origin:
    """Return the origin that a prefix names. What the prefix does not say is taken from the `outer` prefixes."""
    parts = {name.rstrip("234"): value for name, value in prefix.groupdict().items() if value}
    actor = _ACTOR_RANK.search(parts.get("actor", ""))
    rank = parts.get("rank") or (actor[1] if actor else None)
    return Origin(
        parts.get("host", outer.host),
        int(rank) if rank else outer.rank,
        int(parts["pid"]) if "pid" in parts else outer.pid,
        parts.get("writer", outer.writer),
    )


def _is_inline_code(line: str) -> bool:
    return line[-1:] == "`" and bool(re.match("`[^`]", line)) and "` " not in line


@functools.lru_cache(maxsize=8192)
def _unprefixed(line: str) -> tuple[Origin, str]:
    origin, line = Origin(), line.rstrip()
    for _ in range(_MOST_PREFIXES):
        if _is_inline_code(line):
            line = line[1:-1]
        prefix = _PREFIX.match(line)
        if not prefix or not prefix.end():
            break
        line = line[prefix.end() :]
        if prefix.lastgroup:
            origin = _named_by(prefix, origin)
    return origin, line.removesuffix("</pre>").removesuffix("</code>").removesuffix("```").rstrip()


def _without_known_prefixes(line: str) -> tuple[Origin, str]:
    """Return a line's origin and the rest of the line. An overlong line is kept out of the cache."""
    return _unprefixed(line) if len(line) <= MOST_LINE_CHARACTERS else _unprefixed.__wrapped__(line)


def _is_collapsed(line: str) -> bool:
    """Return whether a line holds several lines of a stack, which have lost their line ends."""
    places, files = line.count(".py:"), line.count('File "')
    if places + files + line.count(" #") + ("Thread " in line) < 2:
        return False
    is_py_spy = places + ('"MainThread" ' in line) > 1
    is_gdb = "#0 " in line and " #1 " in line
    return is_py_spy or is_gdb or files > 1


def _is_frame(line: str) -> bool:
    return isinstance(classify(_unprefixed(line)[1].strip()), FrameLine)


def _is_open(line: str) -> bool:
    return line.count("(") > line.count(")")


def _full_lines(lines: list[str]) -> set[str]:
    """Return the lines that fill a terminal's width, and so may go on in the next line."""
    width = max(map(len, lines))
    # A quote mark before the first line makes that line longer.
    if lines[0].startswith("`") and sum(len(line) == width - 1 for line in lines) > 2:
        width -= 1
    if not _NARROWEST <= width <= _WIDEST:
        return set()
    full = {line for line in lines if len(line) >= width}
    # rich fills its lines to one width, and breaks them in its own way.
    if any(line.endswith((" " * 8, "\u2502")) or "- Traceback (most" in line for line in full):
        return set()
    # Whole lines may happen to be the longest, but not several different ones, or one that makes no sense.
    return set() if len(full) < 3 and all(map(_is_frame, full)) else full


def _unwrapped(lines: list[str]) -> list[str]:
    """Return the lines as they were before a terminal broke them in mid-word, all at its own width.

    Only frames are put together again, and lines that were broken within parentheses.
    """
    if not (full := _full_lines(lines)):
        return lines
    result, start = [], 0
    while start < len(lines):
        end = start + 1
        while lines[end - 1] in full and end < min(len(lines), start + _MOST_PIECES) and not _is_frame(lines[end]):
            end += 1
        line = lines[start]
        if end > start + 1:
            joined = "".join(lines[start:end])
            closes_a_bracket = len(full) > 2 and _is_open(line) and not _is_open(joined)
            line, end = (joined, end) if closes_a_bracket or _is_frame(joined) else (line, start + 1)
        result.append(line)
        start = end
    return result


def _without_line_numbers(lines: list[str]) -> list[str]:
    """Return a stack without the numbers of `grep -n`. They look like Slurm's ranks, but begin at 1 and only rise."""
    last, texts = 0, set()
    for line in lines:
        if line not in ("", "--"):
            number = _LINE_NUMBER.match(line)
            if not number or int(number[1]) <= last:
                return lines
            last = int(number[1])
            texts.add(line[number.end() :])
    if sum(map(_is_frame, itertools.islice(texts, 1000))) < 2:
        return lines
    return [_LINE_NUMBER.sub("", line, 1) for line in lines if line != "--"]


def _drop_lone_writers(origins: list[Origin], lines: list[str]) -> None:
    """Forget the writers' names if no frame has one. A logger marks only a message's first line, above its frames."""
    named = [index for index, origin in enumerate(origins) if origin.writer]
    if not any(_is_frame(lines[index][:MOST_LINE_CHARACTERS]) for index in named if _FRAME_SIGN.search(lines[index])):
        nameless = {origin: origin._replace(writer=None) for origin in {origins[index] for index in named}}
        for index in named:
            origins[index] = nameless[origins[index]]


def _rewrite(origins: list[Origin], lines: list[str], rewrites: list[_Rewrite]) -> None:
    """Apply the rewrites to each writer's lines by themselves, and leave each line in its place."""
    by_writer: dict[Origin, list[int]] = defaultdict(list)
    for index, origin in enumerate(origins):
        by_writer[origin].append(index)
    for indices in by_writer.values():
        for rewrite in rewrites:
            indices = [index for index in indices if lines[index]]
            for index, line in zip(indices, rewrite([lines[index] for index in indices]), strict=True):
                lines[index] = line


def _without_markup(text: str) -> str:
    """Return the text without colours, and without the escapes, links and typography of HTML and Markdown."""
    text = without_escapes(text)
    if "&lt;" in text or "&gt;" in text or "&quot;" in text:
        text = html.unescape(text)
    if _COLOUR_SIGN.search(text):
        text = _BROKEN_COLOUR.sub("", text)
    if "](http" in text:
        text = _AUTOLINK.sub(r"\1", text)
    if "\\_" in text and ":\\" not in text:
        text = re.sub(r"\\(_)(?=[\w\\.])", r"\1", text)
    return text if text.isascii() else text.translate(_TYPOGRAPHY)


def unprefixed_lines(text: str) -> tuple[list[Origin], list[str]]:
    """Return each line's origin, and the lines without their prefixes. Empty lines are left out."""
    text = _without_markup(text)
    written = _without_line_numbers(_unwrapped(re.split(r"\r*\n|\r", text) if "\r" in text else text.split("\n")))
    pairs = [pair for pair in map(_without_known_prefixes, written) if pair[1]]
    origins, lines = [origin for origin, _ in pairs], [line for _, line in pairs]
    _drop_lone_writers(origins, lines)
    # Known prefixes may stand both outside and inside one that is learned, and the innermost counts most.
    for index, learned, rest in learned_prefixes(lines):
        outer = origins[index]
        inner, lines[index] = _without_known_prefixes(rest)
        name = " ".join(filter(None, (outer.writer, learned.name))) or None
        origin = Origin(inner.host or outer.host, inner.rank, inner.pid or learned.pid or outer.pid, name)
        origins[index] = origin.or_rank(learned.rank).or_rank(outer.rank)
    return origins, lines


def pasted_lines(text: str) -> Iterator[tuple[Origin, str]]:
    """Yield each line as its tool printed it, with its origin."""
    origins, lines = unprefixed_lines(text)
    text = "\n".join(lines)
    if rewrites := [rewrite for rewrite, signs in _REWRITES.items() if any(re.search(sign, text) for sign in signs)]:
        _rewrite(origins, lines, rewrites)
    for origin, line in zip(origins, lines, strict=True):
        if "\n" in line:
            yield from ((origin, part) for part in line.split("\n"))
        elif len(line) > 60 and _is_collapsed(line):
            parts = _SPY_FRAME_ENDS.sub("\\1\n", _STARTS.sub("\n", line)).split("\n")
            yield from ((origin, part.rstrip()) for part in parts)
        elif line:
            yield origin, line
