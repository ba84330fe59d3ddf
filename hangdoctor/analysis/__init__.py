"""From a capture to a verdict. Nothing here reads a clock, a file of the job's or a process."""

from hangdoctor.analysis.holders import scan
from hangdoctor.analysis.steps import explain, stack_groups
from hangdoctor.analysis.verdict import diagnose

__all__ = ["diagnose", "explain", "scan", "stack_groups"]
