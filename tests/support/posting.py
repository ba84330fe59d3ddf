"""What a default bundle keeps of a capture."""

import hangdoctor
from hangdoctor.postable import postable

DECISIVE = (
    "state",
    "proven",
    "certificate",
    "stalled_s",
    "waits_in",
    "cause",
    "confidence",
    "culprit",
    "fingerprint",
    "ended",
)


def decisive(verdict):
    """Return the keys of a verdict, or of its JSON, that do not depend on wording."""
    return {key: verdict[key] if isinstance(verdict, dict) else getattr(verdict, key) for key in DECISIVE}


def posted(capture):
    return postable(capture, hangdoctor.diagnose(capture))


def check_verdict_survives(capture):
    verdict = hangdoctor.diagnose(capture)
    after = hangdoctor.diagnose(postable(capture, verdict))
    assert decisive(after) == decisive(verdict), "a default bundle gives another verdict"
    assert [hang.culprit for hang in after.other_hangs] == [hang.culprit for hang in verdict.other_hangs]
