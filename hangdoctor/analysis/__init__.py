"""From a capture to a verdict. Nothing here reads a clock, a file of the job's or a process."""

from hangdoctor.analysis import verdict
from hangdoctor.analysis.case import investigate, survey
from hangdoctor.analysis.holders import scan
from hangdoctor.analysis.steps import explain, stack_groups
from hangdoctor.model import Capture, StackGroup, Verdict

__all__ = ["diagnose", "diagnose_with_stacks", "explain", "is_proven", "main_pids", "scan"]


def diagnose(capture: Capture) -> Verdict:
    """The same capture gives the same verdict on any machine."""
    return verdict.conclude(investigate(capture))


def diagnose_with_stacks(capture: Capture) -> tuple[Verdict, list[StackGroup]]:
    case = investigate(capture)
    return verdict.conclude(case), stack_groups(case.scene)


def is_proven(capture: Capture) -> bool:
    """Asked while sampling, where a fault of the analysis must not cost the capture."""
    try:
        return verdict.is_proven(investigate(capture))
    except Exception:
        return False


def main_pids(capture: Capture) -> list[int]:
    """The ranks, or the program itself."""
    return [task.proc.record.pid for task in survey(capture).entries if task.proc.record.pid]
