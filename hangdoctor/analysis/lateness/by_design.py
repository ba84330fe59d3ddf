"""Ranks that have different work, and so are not expected to come to a collective together."""

from collections import Counter

from hangdoctor.analysis.job import Job, ProcessNode
from hangdoctor.analysis.job.places import call_site
from hangdoctor.analysis.lateness.tables import Table, arrivals_of
from hangdoctor.knowledge.calls import TRANSFERS
from hangdoctor.phrases import grouped

_MOST_SEARCHED = 256


def _share_transfers(members: list[ProcessNode]) -> bool:
    """Return whether two members send or receive in one group. Like stages of different pipelines do not."""
    users = Counter(name for proc in members for name in {own.group for own in arrivals_of(proc) if own.has_transfers})
    return any(count > 1 for count in users.values())


def _is_seen_to_transfer(job: Job, proc: ProcessNode) -> bool:
    """Return whether a rank's stacks or loops show sends or receives, of which gloo keeps no record."""
    if any("transfers" in thread.roles for thread in proc.python_threads):
        return True
    frames = {frame for spot in proc.main.record.spots for frame in spot.frames}
    frames.update(*(wait.stack for wait in proc.main.waits))
    if any(row.matches(frame) for row in job.rules.role if row.role == "transfers" for frame in frames):
        return True
    loops = (source.loop for source in map(proc.host.source, frames) if source and source.loop)
    return any(TRANSFERS.fullmatch(call) for loop in loops for call in loop.calls)


def _call_from_different_functions(table: Table) -> bool:
    """Return whether members make the same call from different functions, as a learner and its actors do."""
    entries = (entry for proc in table.members if proc.flight_record for entry in proc.flight_record.entries)
    own = (entry for entry in entries if entry.group == table.name and not entry.point_to_point)
    sites = grouped(((entry.backend, entry.sequence), site) for entry in own if (site := call_site(entry)))
    return any(len({site.name for site in alike}) > 1 for alike in sites.values())


def differ_by_design(job: Job, table: Table) -> bool:
    if _share_transfers(table.members) or _call_from_different_functions(table):
        return True
    return table.backend == "gloo" and any(_is_seen_to_transfer(job, proc) for proc in table.members[:_MOST_SEARCHED])
