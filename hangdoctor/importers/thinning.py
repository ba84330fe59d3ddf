"""Drops most of a long log's routine lines before any line is parsed. Only each writer's last ones are ever used."""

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


def thinned(text: str, patterns: Iterable[str]) -> str:
    """No line is dropped that one of the patterns could match."""
    if len(text) < _LONG_CHARACTERS or None in (needed := [needed_words(each) for each in patterns]):
        return text
    words = {word.encode().translate(None, _HEX_DIGITS) for each in needed for word in each or ()}
    lines = text.encode(errors="replace").splitlines()
    wordings = [line.translate(None, _HEX_DIGITS) for line in lines]
    examples = dict(zip(wordings, lines, strict=True))
    routine = {
        wording
        for wording, times in Counter(wordings).items()
        if times >= _ROUTINE_TIMES
        and not _STRUCTURE.search(examples[wording])
        and not any(word in wording for word in words)
    }
    if not routine:
        return text
    named = {wording for wording in routine if _WRITER.search(examples[wording], 0, _PREFIX_BYTES)}
    kept = []
    counts: Counter[bytes | None] = Counter()
    seen: set[bytes] = set()
    for line, wording in zip(reversed(lines), reversed(wordings), strict=True):
        if wording in routine:
            writer = found[0] if wording in named and (found := _WRITER.search(line, 0, _PREFIX_BYTES)) else None
            # The last of each wording stays, since it may be all that shows work after a stall.
            if counts[writer] >= _LAST_LINES and wording in seen:
                continue
            seen.add(wording)
            counts[writer] += 1
        kept.append(line)
    return b"\n".join(reversed(kept)).decode()
