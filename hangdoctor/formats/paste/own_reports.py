"""Recognises hangdoctor's own output when it is pasted back, so that it is not read as a job's log.

Only the verdict's JSON, which report.md has too, is read. The wording of the other forms is no format.
"""

import itertools
import json
import re

import msgspec

from hangdoctor.formats.paste.pasted_lines import unprefixed_lines
from hangdoctor.formats.text import MOST_LINE_CHARACTERS, decode
from hangdoctor.model.quoted import QuotedVerdict
from hangdoctor.model.verdict import Verdict

# The verdict's first keys as they are written, and once they have been sorted.
_JSON = re.compile(r'\{\s{0,40}(?:"format": ?1,\s{0,40}"state": ?"|"advice": ?\[)')
_SIGN = re.compile(r"hangdoctor: [a-z]|Read \S|Cause\s|  \[[^\]\n]{1,200}\]|\"state\"")
# Plain text is much quicker to look for, and most files have none of it.
_WORDS_OF_SIGNS = ("hangdoctor: ", "Read ", "Cause", "  [", '"state"')
_TITLE = re.compile(r"(?:#{1,6} |.*<title>)?hangdoctor: (?:hung|slow|progressing|idle|unknown)(?: \(`?\w+`?\))?(?:$|<)")
_HEADLINE = re.compile(r"(?:DEADLOCKED|HUNG|No progress|STALLED|UNKNOWN|ENDED|NOT A FAULT|PROGRESSING|IDLE|SLOW)\b.*: ")
_FOOTER = re.compile(r"Cause\s+\w+, (?:proven|with \w+ confidence)|Read (?:\d+ of \d+ process|.{1,400} as \w)")
_GROUP = re.compile(
    r"(?:\d{1,9} (?:threads|tasks)|ranks? \d|pid \d|the |thread |task |a ).{0,2000}  \[[^\]]{1,200}\]$"
    r"|\S.{0,400}  \[[^\]]{1,200}, (?:still|advancing|repeating|unread)\]$"
)
_GROUPED_FRAME = re.compile(
    r"\S{1,400} \(.{1,500}:\d{1,7}\)$|.{1,200} \[(?:kernel|native|lib\S{1,99}|\S{1,99}\.so\S{0,20})\]$"
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# A report that stands further down in a job's log is one event among others.
_MOST_LINES_BEFORE = 40
_HEAD_BYTES = 1 << 17


def _from_json(text: str) -> QuotedVerdict | None:
    """Return the last verdict in the text, since `watch --json` prints one after another."""
    starts = [match.start() for match in _JSON.finditer(text)]
    if not starts or (text.count("\n", 0, starts[0]) > _MOST_LINES_BEFORE and "hangdoctor: " not in text):
        return None
    try:
        verdict = msgspec.convert(json.JSONDecoder().raw_decode(text, starts[-1])[0], Verdict)
    except (ValueError, RecursionError, msgspec.ValidationError):
        return None
    keys = {name: getattr(verdict, name) for name in QuotedVerdict.__struct_fields__ if hasattr(verdict, name)}
    quoted = QuotedVerdict(**keys, **msgspec.structs.asdict(verdict.culprit))
    # JSON can spell half of a surrogate pair, which cannot be written again.
    return None if any(map(_SURROGATE.search, map(str, msgspec.structs.astuple(quoted)))) else quoted


def _is_for_people(lines: list[str]) -> bool:
    """Return whether the lines are the screen, the page, stacks.txt, or a report.md without its JSON."""
    top = lines[:_MOST_LINES_BEFORE]
    if any(map(_TITLE.match, lines)):
        return True
    if any(map(_HEADLINE.match, top)) and any(map(_FOOTER.match, lines)):
        return True
    return any(_GROUP.match(line) and _GROUPED_FRAME.match(below) for line, below in itertools.pairwise(top))


def parse_own_report(data: bytes) -> QuotedVerdict | None:
    """Return the verdict of one of hangdoctor's reports, which is empty if it has no JSON; or None for other text."""
    head = decode(data[:_HEAD_BYTES]) or ""
    if not any(word in head for word in _WORDS_OF_SIGNS) or not _SIGN.search(head):
        return None
    if _JSON.match(head.lstrip()):
        head = decode(data) or ""
    if quoted := _from_json(head):
        return quoted
    lines = [line[:MOST_LINE_CHARACTERS].strip() for line in unprefixed_lines(head)[1]]
    return _from_json("\n".join(lines)) or (QuotedVerdict() if _is_for_people(lines) else None)
