"""Drops most of a long log's routine lines before any line is parsed. Only each writer's last ones are ever used.

`knowledge/line_search.py` spares lines that are parsed already from the rules' patterns. This spares them the parsing,
which would take six times as long on a log of steps. A line's "wording" is the line without its hexadecimal digits.
"""

import re
from collections import Counter
from collections.abc import Iterable

from hangdoctor.knowledge.line_search import needed_words

_LONG_CHARACTERS = 1 << 20
_ROUTINE_TIMES = 500
_LAST_LINES = 250
_HEX_DIGITS = b"0123456789abcdef"
# Of stacks, the kernel's log, GPU tables and NCCL's RAS, which are read whole however often they come.
_STRUCTURE = re.compile(
    rb"File |\.py:\d+\)|\.so|#\d|[Tt]hread|Process |\+0x|Xid|NVRM|^\W{0,40}(?:$|[|+])|  +: |managed by"
)
_WRITER = re.compile(rb"(?:rank|default|pid|TP)\W{0,2}\d+|^ *\d+: |^\[[\w,]+\]|^\S+ +\|")
_PREFIX_BYTES = 100


def is_long(text: str) -> bool:
    return len(text) >= _LONG_CHARACTERS


def _last_of_each_writer(lines: list[bytes], wordings: list[bytes], routine: dict[bytes, bytes]) -> list[bytes]:
    """Return the lines without the earlier ones of routine wordings. `routine` has an example of each of those."""
    with_a_writer = {wording for wording, example in routine.items() if _WRITER.search(example, 0, _PREFIX_BYTES)}
    kept = []
    counts: Counter[bytes | None] = Counter()
    seen: set[bytes] = set()
    for line, wording in zip(reversed(lines), reversed(wordings), strict=True):
        if wording in routine:
            named = _WRITER.search(line, 0, _PREFIX_BYTES) if wording in with_a_writer else None
            writer = named[0] if named else None
            # The last of each wording stays, since it may be all that shows work after a stall.
            if counts[writer] >= _LAST_LINES and wording in seen:
                continue
            seen.add(wording)
            counts[writer] += 1
        kept.append(line)
    return kept[::-1]


def thinned(text: str, patterns: Iterable[str]) -> str:
    """Return the text without most of its routine lines. No line is dropped that one of the patterns could match."""
    needed = [needed_words(pattern) for pattern in patterns]
    if None in needed:
        return text
    words = {word.encode().translate(None, _HEX_DIGITS) for alternatives in needed for word in alternatives or ()}
    lines = text.encode(errors="replace").splitlines()
    wordings = [line.translate(None, _HEX_DIGITS) for line in lines]
    examples = dict(zip(wordings, lines, strict=True))
    routine = {}
    for wording, times in Counter(wordings).items():
        if (
            times >= _ROUTINE_TIMES
            and not _STRUCTURE.search(examples[wording])
            and not any(word in wording for word in words)
        ):
            routine[wording] = examples[wording]
    return b"\n".join(_last_of_each_writer(lines, wordings, routine)).decode() if routine else text
