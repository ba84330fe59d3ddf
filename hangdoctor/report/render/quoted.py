"""The verdict on one of hangdoctor's own reports: what that says, and a request for its bundle."""

from typing import Any, get_args

from hangdoctor.model import Advice, Culprit, Evidence, Verdict
from hangdoctor.model.quoted import QuotedVerdict
from hangdoctor.model.verdict import Cause, CertificateKind, Confidence, State, WaitsIn

_QUOTED = "this is the verdict of an earlier hangdoctor report, repeated here and not checked again"
_NO_VERDICT = "this is hangdoctor's own report, which leaves out the samples that a verdict needs"
_ASK = "get the bundle that it came with (hangdoctor-*.zip), and run: hangdoctor analyze BUNDLE"


def _known(word: str | None, words: object, otherwise: str | None) -> Any:
    """Return the word if it is among `words`. A later version's report may have words that this version lacks."""
    return word if word in get_args(words) else otherwise


def quoted_verdict(said: QuotedVerdict) -> Verdict:
    advice = (Advice("next", _ASK),)
    if said.summary is None:
        return Verdict(state="unknown", cause="unknown", summary=_NO_VERDICT, advice=advice)
    return Verdict(
        state=_known(said.state, State, "unknown"),
        proven=said.proven,
        certificate=_known(said.certificate, CertificateKind, None),
        stalled_s=said.stalled_s,
        waits_in=_known(said.waits_in, WaitsIn, "none"),
        cause=_known(said.cause, Cause, "unknown") if said.cause else None,
        confidence=_known(said.confidence, Confidence, "low"),
        culprit=Culprit(said.host, said.rank, said.pid, said.tid, said.file, said.line, said.function),
        summary=said.summary,
        evidence=(Evidence("note", _QUOTED),),
        advice=advice,
        from_text=said.from_text,
    )
