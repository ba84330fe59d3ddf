"""Finds the Flight Recorder dumps that another run left behind.

All of a user's jobs write to one path, and a rank that is stuck elsewhere or dead writes no dump. So its file may be
last week's, among the other ranks' new ones.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from hangdoctor.formats.collectives.flight_recorder import DatedDump, GroupTimes

_RANK_IN_NAME = re.compile(r"\d+(?:\.\w{1,8})?$")
# Two hosts' clocks may differ by so much.
_CLOCK_SLACK_S = 300


def _newest_s(dump: DatedDump) -> float:
    return max((times.newest_s for times in dump.times.values()), default=0)


def _replaced_sets(dumps: Sequence[DatedDump]) -> set[str]:
    """Return the dumps of each folder or prefix that has a rank with other calls than a newer set has."""
    sets: dict[str, list[DatedDump]] = defaultdict(list)
    for dump in dumps:
        sets[_RANK_IN_NAME.sub("", dump.record.source)].append(dump)
    kept: dict[int | None, DatedDump] = {}
    replaced: set[str] = set()
    for alike in sorted(sets.values(), key=lambda alike: -max(map(_newest_s, alike))):
        twins = ((dump, kept[dump.record.rank]) for dump in alike if dump.record.rank in kept)
        if any(dump.times != twin.times for dump, twin in twins):
            replaced.update(dump.record.source for dump in alike)
        else:
            kept |= {dump.record.rank: dump for dump in alike if dump.record.rank is not None}
    return replaced


def _is_before(own: GroupTimes, last_finished_s: float, last_waiting: GroupTimes) -> bool:
    """Return whether a rank's calls in a group all come too long before another member's.

    A collective ends only once each member has made it, and no member waits longer than the timeout for that.
    """
    too_late_s = own.newest_s + own.timeout_s + _CLOCK_SLACK_S
    has_finished_that = own.finished_sequence >= last_waiting.newest_sequence
    return last_finished_s > too_late_s or (has_finished_that and last_waiting.newest_s > too_late_s)


def _outdated(dumps: Sequence[DatedDump]) -> set[str]:
    groups: dict[object, dict[str, GroupTimes]] = defaultdict(dict)
    for dump in dumps:
        for group, times in dump.times.items():
            groups[group][dump.record.source] = times
    outdated: set[str] = set()
    for members in groups.values():
        last_finished_s = max(times.finished_s for times in members.values())
        newest = max(members.values(), key=lambda times: times.newest_s)
        outdated.update(name for name, times in members.items() if _is_before(times, last_finished_s, newest))
    return outdated


def stale_dumps(dumps: Sequence[DatedDump]) -> set[str]:
    """Return the names of the dumps that cannot be of the same run as the newest."""
    replaced = _replaced_sets(dumps)
    return replaced | _outdated([dump for dump in dumps if dump.record.source not in replaced])
