"""The words for a crash that came before the hang."""

from hangdoctor.analysis.job import ProcessNode, ThreadNode
from hangdoctor.analysis.parties import crashes
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.report.wording.sentences import say


def involved_processes(analysis: Analysis) -> list[ProcessNode]:
    """Return the blamed process and then those of the chain, from its end. A healthy job has none."""
    if analysis.conclusion.state not in ("hung", "unknown"):
        return []
    blame = analysis.chain.end.blame
    blamed = blame.proc if isinstance(blame, ThreadNode) else blame
    procs = [blamed, *(thread.proc for thread in reversed(analysis.chain.threads))]
    return list(dict.fromkeys(proc for proc in procs if isinstance(proc, ProcessNode)))


def crashed_process(analysis: Analysis) -> ProcessNode | None:
    """Return the process of the chain whose main code has failed."""
    return crashes.first_crashed(involved_processes(analysis))


def with_crash(analysis: Analysis, summary: str) -> str:
    """Return the summary, led by the crash if there was one."""
    if (crashed := crashed_process(analysis)) is None:
        return summary
    reason = analysis.chain.end.reason
    said = say(reason)
    if summary.startswith(said):
        summary = say(crashes.after_crash(reason, crashed)) + summary.removeprefix(said)
    return f"{say(crashes.crash_of(crashed))}: {summary}"
