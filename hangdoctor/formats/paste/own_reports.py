"""hangdoctor's own output, pasted back: report.md, report.html, the screen, --json and stacks.txt.

Its stacks are grouped and its samples are gone, so reasoning from them again would give a worse verdict.
"""

import html
import itertools
import json
import re

import msgspec

from hangdoctor.formats.paste.pasted_lines import unprefixed_lines
from hangdoctor.formats.text import MOST_LINE_CHARACTERS, decode
from hangdoctor.model.quoted import QuotedVerdict
from hangdoctor.model.verdict import Verdict

# Its first keys as they are written, and once they have been sorted.
_JSON = re.compile(r'\{\s{0,40}(?:"format": ?1,\s{0,40}"state": ?"|"advice": ?\[)')
_SIGN = re.compile(r"hangdoctor: [a-z]|Read \S|Cause\s|  \[[^\]\n]{1,200}\]|\"state\"")
_TITLE = re.compile(r"(?:#{1,6} )?hangdoctor: (?:hung|slow|progressing|idle|unknown)(?: \(`?(\w{1,40})`?\))?$")
_TIME = r"(?:[\d.]{1,9} ?[dhms] ?){1,3}"
_HEADLINE = re.compile(
    rf"(?:(?P<proven>DEADLOCKED|HUNG for good)|(?:HUNG, no progress for at least|No progress for) (?P<time>{_TIME})"
    r"|STALLED|(?P<unknown>UNKNOWN(?:, but if it is hung)?|ENDED|NOT A FAULT)|(?P<state>PROGRESSING|IDLE|SLOW))"
    r": (?P<summary>.*)"
)
_CAUSE = re.compile(r"Cause\s{1,9}(\w{1,40}), (?:proven|with (high|medium|low) confidence)")
_COVERAGE = re.compile(r"Read (?:\d{1,9} of \d{1,9} process|.{1,400} as \w)")
_NOTE = re.compile(r"(?:Cause|Seen|Inferred|Note|Now|Fix|Next|Not read|Also hung) {2}|\s|`{3}|</?details|Bundle: ")
_PAGE = re.compile(
    r'<title>hangdoctor: .{0,20000}?<h1><mark class="\w+">([^<]+)</mark> ([^<]*)</h1><p><span>([^<.]*)', re.S
)
_GROUP = re.compile(
    r"(?:\d{1,9} (?:threads|tasks)|ranks? \d|pid \d|the |thread |task |a ).{0,2000}  \[[^\]]{1,200}\]$"
    r"|\S.{0,400}  \[[^\]]{1,200}, (?:still|advancing|repeating|blocked|unread)\]$"
)
_GROUPED_FRAME = re.compile(
    r"\S{1,400} \(.{1,500}:\d{1,7}\)$|.{1,200} \[(?:kernel|native|lib\S{1,99}|\S{1,99}\.so\S{0,20})\]$"
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
# A report that a job's log holds somewhere is one event among others.
_MOST_LINES_BEFORE = 40
_HEAD_BYTES = 1 << 17


def _from_json(text: str) -> QuotedVerdict | None:
    """The last, since `watch --json` prints one after another."""
    starts = [each.start() for each in _JSON.finditer(text)]
    if not starts or (text.count("\n", 0, starts[0]) > _MOST_LINES_BEFORE and "hangdoctor: " not in text):
        return None
    try:
        found = msgspec.convert(json.JSONDecoder().raw_decode(text, starts[-1])[0], Verdict)
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None
    keys = {name: getattr(found, name) for name in QuotedVerdict.__struct_fields__ if hasattr(found, name)}
    quoted = QuotedVerdict(**keys, **msgspec.structs.asdict(found.culprit))
    # JSON can spell half of a surrogate pair, which cannot be written again.
    return None if any(map(_SURROGATE.search, map(str, msgspec.structs.astuple(quoted)))) else quoted


def _blamed_rank(summary: str, cause: str | None, chain: list[str]) -> int | None:
    """Where ranks differ, the summary begins with the odd one. Any other chain ends on its culprit."""
    if cause in ("rank_mismatch", "rendezvous"):
        found = re.match(r"rank (\d{1,7}) ", summary)
    else:
        rows = (re.match(r"  (\S.*?)  +\S", line) for line in reversed(chain))
        found = re.search(r"\brank (\d{1,7})\b", next((row[1] for row in rows if row), ""))
    return int(found[1]) if found else None


def _from_screen(lines: list[str], is_titled: bool, cause: str | None = None) -> QuotedVerdict | None:
    heads = ((at, _HEADLINE.match(line.strip())) for at, line in enumerate(lines[:_MOST_LINES_BEFORE]))
    at, headline = next(((at, found) for at, found in heads if found), (0, None))
    below = lines[at + 1 :]
    judged = next(filter(None, (_CAUSE.match(line.strip()) for line in below)), None)
    if not headline or not (is_titled or judged or any(_COVERAGE.match(line.strip()) for line in below)):
        return None
    ends = (at for at, line in enumerate(below) if _NOTE.match(line) or _CAUSE.match(line) or _COVERAGE.match(line))
    summary = " ".join([headline["summary"], *below[: min(next(ends, len(below)), 10)]])[:600]
    chain = []
    for line in below:
        if line.startswith(("Cause", "Read ", "  collective ", "  a send")):
            break
        chain.append(line)
    cause = judged[1] if judged else cause
    parts = re.findall(r"(\d+(?:\.\d+)?) ?([dhms])", headline["time"] or "")
    return QuotedVerdict(
        state="unknown" if headline["unknown"] else (headline["state"] or "hung").lower(),
        summary=summary,
        cause=cause,
        proven=bool(headline["proven"]),
        stalled_s=sum(float(count) * _SECONDS[unit] for count, unit in parts) or None,
        confidence=(judged[2] or "high") if judged else "low",
        rank=_blamed_rank(summary, cause, chain) if cause else None,
    )


def _are_grouped_stacks(lines: list[str]) -> bool:
    pairs = itertools.pairwise(lines[:_MOST_LINES_BEFORE])
    return any(_GROUP.match(line.strip()) and _GROUPED_FRAME.match(below.strip()) for line, below in pairs)


def parse_own_report(data: bytes) -> QuotedVerdict | None:
    head = decode(data[:_HEAD_BYTES]) or ""
    if not _SIGN.search(head):
        return None
    if page := _PAGE.search(head) if head.startswith("<!doctype html>") else None:
        return _from_screen([html.unescape(f"{page[1]}: {page[2]}"), f"Cause     {page[3]}"], True)
    if _JSON.match(head.lstrip()):
        head = decode(data) or ""
    if found := _from_json(head):
        return found
    lines = [line[:MOST_LINE_CHARACTERS] for line in unprefixed_lines(head)[1]]
    if found := _from_json("\n".join(lines)):
        return found
    for at, line in enumerate(lines):
        if title := _TITLE.match(line.strip()):
            return _from_screen(lines[at + 1 :], True, title[1]) or QuotedVerdict()
    return _from_screen(lines, False) or (QuotedVerdict() if _are_grouped_stacks(lines) else None)
