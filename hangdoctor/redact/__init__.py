"""Takes out of a capture what should not be posted, and counts it."""

import functools
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.model import Capture


class Privacy(NamedTuple):
    anonymize: bool = False
    logs: bool = True
    source: bool = True
    secrets: tuple[str, ...] = ()
    """Texts to take out wherever they are."""
    full: bool = False
    """What is passed on keeps the job's contents too, and not only its structure."""
    wording: frozenset[str] = frozenset()
    """The words by which log lines are known. A folder of such a name is not taken for a user's."""


def redacted(capture: Capture, privacy: Privacy) -> Capture:
    """Return the capture without its secrets, or what else `privacy` excludes. Doing it again changes nothing."""
    # Its patterns take a while to compile, and `attach` imports this package before its first read.
    from hangdoctor.redact.secrets import without_secrets, without_texts

    removed = sum((Counter(snapshot.removed) for snapshot in capture.snapshots), Counter(capture.removed))
    snapshots = tuple(replace(snapshot, removed={}) for snapshot in capture.snapshots)
    if not privacy.logs:
        removed["log lines"] += sum(len(log.lines) for snapshot in snapshots for log in snapshot.logs)
        snapshots = tuple(replace(snapshot, logs=()) for snapshot in snapshots)
    if not privacy.source:
        removed["source lines"] += sum(line.text is not None for snapshot in snapshots for line in snapshot.sources)
        blank = functools.partial(replace, text=None, guard=None, exit_test=None, excerpt=())
        snapshots = tuple(replace(snapshot, sources=tuple(map(blank, snapshot.sources))) for snapshot in snapshots)
    capture = without_secrets(without_texts(replace(capture, snapshots=snapshots), privacy.secrets, removed), removed)
    if privacy.anonymize:
        from hangdoctor.redact.aliases import anonymized  # its patterns take a while to compile

        capture = anonymized(capture, removed, privacy.wording)
    return replace(capture, removed=dict(+removed))
