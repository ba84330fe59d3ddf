"""Ranks, groups, entries and requests."""

from hangdoctor.analysis.topology.claims import meeting_point, number
from hangdoctor.analysis.topology.requests import delegates, is_handler

__all__ = ["delegates", "is_handler", "meeting_point", "number"]
