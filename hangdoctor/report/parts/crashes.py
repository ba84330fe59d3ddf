"""The evidence of exceptions that came before the hang."""

from collections.abc import Iterator

from hangdoctor.analysis.parties import crashes
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.model import Evidence
from hangdoctor.report.wording.crashes import crashed_process, involved_processes
from hangdoctor.report.wording.sentences import say

_MOST_OTHERS = 2


def crash_evidence(analysis: Analysis) -> Iterator[Evidence]:
    """Yield the details of the chain's exception, and the crashes that the summary does not name."""
    if not (involved := involved_processes(analysis)):
        return
    crashed, shown = crashed_process(analysis), analysis.chain.end.seen
    details = [detail for proc in ([crashed] if crashed else involved) for detail in crashes.details(proc)]
    others = filter(None, (crashes.crash_of(proc) for proc in analysis.job.members if proc is not crashed))
    for detail in (*details[:1], *list(others)[:_MOST_OTHERS]):
        if detail != shown:
            yield Evidence("seen", say(detail))
