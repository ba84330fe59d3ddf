"""Keeps the runs of a job apart, since one run's failure explains nothing of another's."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hangdoctor.formats.logs import tracebacks
from hangdoctor.formats.logs.deaths import Death, parse_deaths
from hangdoctor.formats.paste.pasted_lines import Origin
from hangdoctor.importers.restarts import Cut, Lines, find_cuts, first_exit, late_from
from hangdoctor.knowledge import libraries
from hangdoctor.knowledge.line_search import LineSearch, is_found
from hangdoctor.knowledge.log_signs import ENDED, LAUNCHER_EXITS, STARTED
from hangdoctor.knowledge.rows import Rules, pattern

Launchers = dict[int, set[int]]
"""The PIDs that each launcher reports dead. A launcher is known by its first rank, which differs on each host."""


class LastRun(NamedTuple):
    """A file's lines without its earlier runs."""

    lines: list[tuple[Origin, str]]
    earlier_runs: int = 0
    late_from: int | None = None


class _Part(NamedTuple):
    """The lines between two cuts."""

    places: range
    cut: Cut
    has_trouble: bool
    ranks: set[int]
    """The ranks that fail or stall in it."""
    launchers: Launchers


def _deaths(lines: Sequence[str]) -> list[Death]:
    text = "\n".join(lines)
    rows = (row for row in libraries.rows(lambda library: library.death) if is_found(row.pattern, text))
    return [death for _, death in parse_deaths(lines, [pattern(row.pattern) for row in rows])]


def _launchers(deaths: Iterable[Death]) -> Launchers:
    launchers: Launchers = defaultdict(set)
    for death in deaths:
        if death.rank is not None and death.local_rank is not None:
            launchers[death.rank - death.local_rank].add(death.pid or 0)
    return launchers


def launchers_in(lines: Sequence[str]) -> Launchers:
    has_a_summary = is_found(LAUNCHER_EXITS.alternatives, "\n".join(lines))
    return _launchers(_deaths(lines)) if has_a_summary else {}


def are_of_two_launches(first: Launchers, second: Launchers) -> bool:
    """Return whether the launcher of one host reports other processes dead in each."""
    return any(first[rank].isdisjoint(second[rank]) for rank in first.keys() & second.keys())


def trouble_in(search: LineSearch, rules: Rules) -> set[str]:
    """Return the lines that tell of a stall, an exception or the job's end."""
    rows = (row.pattern for row in rules.log if row.stalled or row.fatal)
    patterns = (ENDED.alternatives, re.escape(tracebacks.OPENING), *rows)
    return {line for wanted in patterns for line in search.matching(wanted)}


def _part(lines: Lines, cut: Cut, stop: int, trouble: set[str]) -> _Part:
    own = lines[cut.place : stop]
    writers = {origin.rank for origin, line in own if line in trouble}
    deaths = _deaths([line.strip() for _, line in own])
    ranks = {rank for rank in (*writers, *(death.rank for death in deaths)) if rank is not None}
    for death in deaths:
        if death.rank is not None and (death.local_rank or 0) < 1024:
            # The launcher of a rank also had the ranks below that one on its host.
            ranks.update(range(death.rank - (death.local_rank or 0), death.rank))
    return _Part(range(cut.place, stop), cut, bool(writers), ranks, _launchers(deaths))


def _is_replaced(part: _Part, later: _Part, is_started_between: bool) -> bool:
    """Return whether a later part is of another run, and not of another host of the same run."""
    if part.launchers and later.launchers:
        is_same_host = not part.launchers.keys().isdisjoint(later.launchers)
        return are_of_two_launches(part.launchers, later.launchers) or (is_same_host and is_started_between)
    has_no_ranks = not part.ranks and not later.ranks
    return is_started_between and (has_no_ranks or not part.ranks.isdisjoint(later.ranks))


def _replaced(parts: list[_Part]) -> list[_Part]:
    """Return the parts that failed and that a later run replaces. A run with no trouble leaves nothing to diagnose."""
    starts = list(itertools.accumulate(part.cut.shows_a_start for part in parts))
    kept: list[tuple[_Part, int]] = []
    replaced = []
    for part, start in zip(reversed(parts), reversed(starts), strict=True):
        if not part.has_trouble:
            continue
        if any(_is_replaced(part, later, start != later_start) for later, later_start in kept):
            replaced.append(part)
        else:
            kept.append((part, start))
    return replaced[::-1]


def _own_places(lines: Lines, part: _Part) -> range:
    """Return a run's places, from its launcher's first line. Above that, a bug report has its author's own text."""
    starts = (place for place in part.places if STARTED.search(lines[place][1]))
    return range(next(starts, part.places.start), part.places.stop)


def _first_of_joined_hosts(parts: list[_Part]) -> _Part | None:
    """Return the first of the last parts that are each another launcher's, as when the hosts' logs are joined."""
    hosts: list[_Part] = []
    for part in reversed(parts):
        if part.launchers and all(part.launchers.keys().isdisjoint(host.launchers) for host in hosts):
            hosts.append(part)
        elif part.has_trouble or (part.cut.shows_a_start and not hosts):
            break
    return hosts[-1] if len(hosts) > 1 else None


def last_run(lines: list[tuple[Origin, str]], rules: Rules) -> LastRun:
    """Return a file's lines without each run that failed before another did."""
    search = LineSearch(line for _, line in lines)
    if not search.may_hold(ENDED.alternatives):
        return LastRun(lines)
    cuts = [Cut(0, shows_a_start=False), *find_cuts(lines, search)]
    if len(cuts) == 1:
        return LastRun(lines, 0, late_from(lines, 0))
    trouble, stops = trouble_in(search, rules), [*(cut.place for cut in cuts[1:]), len(lines)]
    parts = [_part(lines, cut, stop, trouble) for cut, stop in zip(cuts, stops, strict=True)]
    replaced = _replaced(parts)
    dropped = {place for part in replaced for place in _own_places(lines, part)}
    kept = [pair for place, pair in enumerate(lines) if place not in dropped]
    if first_host := _first_of_joined_hosts(parts):
        start = first_host.places.start
        return LastRun(kept, len(replaced), first_exit(kept, start - sum(place < start for place in dropped)))
    starts = [cut.place for cut in cuts if cut.shows_a_start] + [part.places.stop for part in replaced]
    return LastRun(kept, len(replaced), late_from(kept, max(starts, default=0) - len(dropped)))
