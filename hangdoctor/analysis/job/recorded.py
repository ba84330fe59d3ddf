"""The nodes that the ranks' records of their collectives add to the graph."""

from hangdoctor.analysis.job.nodes import RecordedGroup, RecordedRank, call_site

__all__ = ["RecordedGroup", "RecordedRank", "call_site"]
