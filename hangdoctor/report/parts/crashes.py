"""The words for a crash that came before the hang."""

from collections.abc import Iterator

from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.parties import crashes
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.model import Evidence
from hangdoctor.report.wording.sentences import say

_MOST_OTHERS = 2


def _involved(analysis: Analysis) -> list[ProcessNode]:
    """Return the blamed process and then those of the chain, from its end. A healthy job has none."""
    if analysis.conclusion.state not in ("hung", "unknown"):
        return []
    blame = analysis.chain.end.blame
    blamed = blame.proc if isinstance(blame, ThreadNode) else blame
    procs = [blamed, *(thread.proc for thread in reversed(analysis.chain.threads))]
    return list(dict.fromkeys(proc for proc in procs if isinstance(proc, ProcessNode)))


def crashed_process(analysis: Analysis) -> ProcessNode | None:
    """Return the process of the chain whose main code has failed."""
    return crashes.first_crashed(_involved(analysis))


def with_crash(analysis: Analysis, summary: str) -> str:
    """Return the summary, led by the crash if there was one."""
    if (crashed := crashed_process(analysis)) is None:
        return summary
    reason = analysis.chain.end.reason
    said = say(reason)
    if summary.startswith(said):
        summary = say(crashes.after_crash(reason, crashed)) + summary.removeprefix(said)
    return f"{say(crashes.crash_of(crashed))}: {summary}"


def crash_evidence(analysis: Analysis) -> Iterator[Evidence]:
    """Yield the details of the chain's exception, and the crashes that the summary does not name."""
    if not (involved := _involved(analysis)):
        return
    crashed, shown = crashed_process(analysis), analysis.chain.end.seen
    details = [detail for proc in ([crashed] if crashed else involved) for detail in crashes.details(proc)]
    others = filter(None, (crashes.crash_of(proc) for proc in analysis.job.members if proc is not crashed))
    for detail in (*details[:1], *list(others)[:_MOST_OTHERS]):
        if detail != shown:
            yield Evidence("seen", say(detail))
