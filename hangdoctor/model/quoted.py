"""A verdict that was read from one of hangdoctor's own reports, whose capture is not at hand."""

from hangdoctor.model.culprit import Culprit


class QuotedVerdict(Culprit, frozen=True, kw_only=True, omit_defaults=True):
    """The verdict's keys beside the culprit's, as far as the report gives them. With no summary, it gave none."""

    state: str = "unknown"
    summary: str | None = None
    cause: str | None = None
    proven: bool = False
    certificate: str | None = None
    stalled_s: float | None = None
    waits_in: str | None = None
    confidence: str = "low"
    from_text: bool = False
