"""From a capture to a verdict. Nothing here reads a clock, a file of the job's or a process."""

from hangdoctor.analysis import verdict
from hangdoctor.analysis.explain import explain, stack_groups
from hangdoctor.analysis.holders import scan
from hangdoctor.analysis.pipeline import analyse, survey
from hangdoctor.model import Capture, StackGroup, Verdict

__all__ = ["diagnose", "diagnose_with_stacks", "explain", "is_proven", "main_pids", "scan"]


def diagnose(capture: Capture) -> Verdict:
    """The same capture gives the same verdict on any machine."""
    return verdict.conclude(analyse(capture))


def diagnose_with_stacks(capture: Capture) -> tuple[Verdict, list[StackGroup]]:
    analysis = analyse(capture)
    return verdict.conclude(analysis), stack_groups(analysis.job)


def is_proven(capture: Capture) -> bool:
    """Asked while sampling, where a fault of the analysis must not cost the capture."""
    try:
        return verdict.is_proven(analyse(capture))
    except Exception:
        return False


def main_pids(capture: Capture) -> list[int]:
    """The ranks, or the program itself."""
    return [thread.proc.record.pid for thread in survey(capture).entries if thread.proc.record.pid]
