"""Makes a capture fit to post: it keeps the job's structure, and leaves the job's contents on the machine.

`fields` says what each text field holds, `rules` what is kept of each kind, and `variables` which numbers stay.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from hangdoctor.model import Capture, Verdict
from hangdoctor.postable.rules import text_rules
from hangdoctor.postable.shown_values import with_shown_values
from hangdoctor.postable.variables import Variables
from hangdoctor.postable.walking import Rewriter
from hangdoctor.redact.strangers import without_strangers


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list | tuple):
        yield from (text for inner in value for text in _texts_in(inner))


def postable(capture: Capture, verdict: Verdict) -> Capture:
    """Return the capture without the job's contents. `verdict` is that of the whole capture, and stays the same."""
    said = "\n".join(_texts_in(msgspec.to_builtins(verdict)))
    reported_words = set(re.findall(r"\w+", " ".join((verdict.summary, *(seen.text for seen in verdict.evidence)))))
    capture = replace(capture, snapshots=tuple(map(without_strangers, capture.snapshots)))
    left_out: Counter[str] = Counter()
    rules = text_rules(capture, verdict, said, left_out)
    snapshots = tuple(Variables(snapshot, reported_words, left_out).rewritten() for snapshot in capture.snapshots)
    snapshots = tuple(with_shown_values(snapshot, verdict, left_out) for snapshot in snapshots)
    kept: Capture = Rewriter(rules).rewritten(replace(capture, snapshots=snapshots))
    return replace(kept, removed=dict(Counter(capture.removed) + left_out))
