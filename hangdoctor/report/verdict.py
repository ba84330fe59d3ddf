"""The verdict: the analysis's conclusion, with its words."""

from hangdoctor.analysis.impact.unsaved_work import last_checkpoint
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.model import OtherHang, Verdict
from hangdoctor.report.advice.next_steps import next_steps
from hangdoctor.report.advice.remedies import remedy_for
from hangdoctor.report.parts import chain, evidence, variables
from hangdoctor.report.parts.collectives import pending_collectives
from hangdoctor.report.parts.environment import suspect_settings
from hangdoctor.report.parts.lateness import with_lateness
from hangdoctor.report.parts.seen import of_checkpoint, of_doubtful_checkpoint
from hangdoctor.report.parts.slowdown import with_slowdown
from hangdoctor.report.parts.still_threads import still_elsewhere
from hangdoctor.report.parts.summary import summary


def _other_hang(analysis: Analysis) -> OtherHang:
    keys = analysis.conclusion._asdict()
    del keys["state"]
    return OtherHang(**keys, summary=summary(analysis), chain=chain.links(analysis))


def verdict_of(analysis: Analysis) -> Verdict:
    conclusion = analysis.conclusion
    is_healthy = conclusion.state in ("progressing", "idle")
    links = () if is_healthy else chain.links(analysis)
    may_be_killed = conclusion.state in ("hung", "unknown")
    checkpoint = last_checkpoint(analysis.job, analysis.chain) if may_be_killed else None
    verdict = Verdict(
        **conclusion._asdict(),
        checkpoint=checkpoint,
        summary=summary(analysis),
        chain=links,
        ranks=tuple(chain.rank_groups(analysis)),
        collectives=() if is_healthy else pending_collectives(analysis),
        differences=variables.differences(analysis),
        locals=variables.culprit_locals(analysis),
        gaps=analysis.job.gaps,
        evidence=(
            *evidence.evidence(analysis),
            *variables.of_batches(analysis),
            *still_elsewhere(analysis, links),
            *suspect_settings(analysis),
            *of_checkpoint(checkpoint),
            *(of_doubtful_checkpoint(analysis.job) if may_be_killed else ()),
        ),
        advice=(*remedy_for(analysis), *next_steps(analysis)),
        other_hangs=tuple(map(_other_hang, analysis.others)),
        ended=analysis.has_ended,
        from_text=conclusion.certificate == "open" and not analysis.job.watched,
    )
    return with_slowdown(with_lateness(verdict, analysis), analysis)
