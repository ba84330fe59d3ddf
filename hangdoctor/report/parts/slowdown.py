"""What a verdict says of a pace that a watchdog has seen fall."""

from msgspec.structs import replace

from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.model import Advice, Evidence, Verdict
from hangdoctor.phrases import duration

_WHERE_TO_LOOK = (
    "look for what changed at that time: the data, the storage, other work on these hosts, or a GPU's clocks, "
    "since a slow GPU does not show here"
)


def _pace(steps_per_s: float) -> str:
    if steps_per_s < 1:
        return f"a step every {1 / steps_per_s:,.1f} s"
    return f"{steps_per_s:,.{0 if steps_per_s >= 10 else 1}f} steps a second"


def with_slowdown(verdict: Verdict, analysis: Analysis) -> Verdict:
    """Return the verdict with the fall in pace before whatever the capture shows of its cause."""
    slowdown = analysis.job.capture.slowdown
    if slowdown is None or verdict.state != "slow" or min(slowdown.steps_per_s, slowdown.usual_steps_per_s) <= 0:
        return verdict
    fall = f"the step rate has fallen to {slowdown.steps_per_s / slowdown.usual_steps_per_s:.0%} of the usual"
    now, usual = _pace(slowdown.steps_per_s), _pace(slowdown.usual_steps_per_s)
    seen = Evidence("seen", f"{now} for the last {duration(slowdown.seconds)}, down from {usual}")
    verdict = replace(verdict, slowdown=slowdown, evidence=(seen, *verdict.evidence))
    if verdict.culprit.pid:
        return replace(verdict, summary=f"{fall}; {verdict.summary}")
    advice = *verdict.advice, Advice("next", _WHERE_TO_LOOK)
    return replace(verdict, summary=f"{fall}, and {verdict.summary}", advice=advice)
