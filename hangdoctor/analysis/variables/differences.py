"""Chooses the few variables whose difference between the ranks most likely has to do with their parting.

Each variable is judged by itself, so that a bundle with only the chosen ones gives the same choice.
"""

import enum
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple, get_args

from hangdoctor.analysis.job import Job
from hangdoctor.analysis.variables.partings import Parting, Partings
from hangdoctor.knowledge.names import is_step_counter
from hangdoctor.knowledge.variables import IDENTIFIER, SEED, last_name, library_objects
from hangdoctor.model.variables import Change, Measure, RankValue, Variable

_MOST_SHOWN = 3
# A larger number that no condition names is more likely someone's telephone number or a hash than a setting.
_MOST_DIGITS_OF_A_SETTING = 9
_MOST_DIGITS_OF_AN_ID = 3
# A loss that is this many times another rank's is a spike, and not the usual spread between batches.
_SPIKE = 10
_INDEXES = re.compile(r"(?:\[\d+\])+$")
_CHANGES: tuple[Change, ...] = get_args(Change)


class Tie(enum.IntEnum):
    """How a variable is tied to the parting. The lowest is the closest."""

    NAMED = 0
    """A condition or loop at which the ranks parted names it."""
    FEEDS = 1
    DECIDES = 2
    """It differs just as the ranks' places do, and some other decision depends on it, or a library's."""
    COINCIDES = 3


class Differing(NamedTuple):
    variable: Variable
    values: tuple[RankValue, ...]
    """Those of the fewest ranks first."""
    tie: Tie
    partings: tuple[Parting, ...]
    """Those that depend on it."""
    distance: int


def _by_rank(job: Job, partings: Partings) -> Iterator[tuple[Variable, tuple[RankValue, ...]]]:
    """Yield each variable that differs, with its values on all hosts."""
    described: dict[object, Variable] = {}
    holders: dict[object, dict[tuple[Measure, str], list[int]]] = {}
    for host in job.hosts:
        rank_of = {proc.record.pid: partings.ranks[proc] for proc in host.procs if proc in partings.ranks}
        for variable in host.snapshot.inspection.variables if host.snapshot.inspection else ():
            described[variable.key] = max(
                described.get(variable.key, variable), variable, key=lambda one: len(one.uses)
            )
            for holding in variable.holdings:
                if ranks := [rank_of[pid] for pid in holding.pids if pid in rank_of]:
                    holders.setdefault(variable.key, {}).setdefault((holding.measure, holding.value), []).extend(ranks)
    for key, held in holders.items():
        values = [RankValue(tuple(sorted(ranks)), *value) for value, ranks in held.items()]
        if _are_unlike(values):
            yield described[key], tuple(sorted(values, key=lambda value: (len(value.ranks), value.ranks)))


def _are_unlike(values: list[RankValue]) -> bool:
    """Return whether the values differ. An object that was not measured is only known to differ from None."""
    if any(value.measure == "object" for value in values):
        return any(value.value == "None" for value in values)
    return len(values) > 1


def _whole_numbers(values: tuple[RankValue, ...]) -> list[int] | None:
    numbers = [int(value.value) for value in values if value.value.removeprefix("-").isdecimal()]
    return numbers if len(numbers) == len(values) else None


def _follows_the_rank(values: tuple[RankValue, ...]) -> bool:
    """Return whether each rank has a number of its own, at even steps, as its index or its shard's offset is."""
    numbers = _whole_numbers(values)
    if numbers is None or any(len(value.ranks) > 1 or value.measure != "value" for value in values):
        return False
    if numbers == [value.ranks[0] for value in values]:
        return True
    return len(numbers) > 2 and len({after - before for before, after in pairwise(numbers)}) == 1


def _sides_of(values: tuple[RankValue, ...], partings: Partings) -> list[set[int | None]]:
    """Return the sides on which each value is found."""
    return [{partings.side_of.get(rank) for rank in value.ranks} for value in values]


def _sets_a_side_apart(values: tuple[RankValue, ...], partings: Partings) -> bool:
    """Return whether some side has only values that no other side has."""
    found = _sides_of(values, partings)
    every = {side for sides in found for side in sides}
    sharing = {side for sides in found if len(sides) > 1 for side in sides}
    return len(every) > 1 and bool(every - sharing - {None})


def _differs_as_the_sides_do(values: tuple[RankValue, ...], partings: Partings) -> bool:
    counts = Counter(side for sides in _sides_of(values, partings) for side in sides if side is not None)
    return max(counts.values(), default=0) == 1 and _sets_a_side_apart(values, partings)


def _is_ahead_inside(values: tuple[RankValue, ...], branch: Parting) -> bool:
    """Return whether a rank in a branch has counted further than one that has gone on past it."""
    counts = list(zip(_whole_numbers(values) or (), values, strict=False))
    inside = [count for count, value in counts if not branch.inside.isdisjoint(value.ranks)]
    outside = [count for count, value in counts if not branch.outside.isdisjoint(value.ranks)]
    return bool(inside and outside) and max(inside) > min(outside)


def _is_a_consequence(differing: Differing, partings: Partings) -> bool:
    """Return whether the variable only counts steps. Ranks that part stop a step apart, but a resume can part them."""
    variable, values = differing.variable, differing.values
    if variable.change != "counter":
        return False
    branches = [parting for parting in differing.partings if parting.decision.kind == "branch"]
    # An object's own count of its calls may decide a branch from afar.
    may_decide = bool(branches) and "." in variable.name and not is_step_counter(last_name(variable.name))
    if partings.is_by_rank or (differing.distance and not may_decide):
        return True
    numbers = _whole_numbers(values) or [0]
    return max(numbers) - min(numbers) <= 1 and not any(_is_ahead_inside(values, branch) for branch in branches)


def _is_by_design(differing: Differing) -> bool:
    name, values = last_name(differing.variable.name), differing.values
    digits = max(len(value.value) if value.value.isdecimal() else 0 for value in values)
    if SEED.search(name):
        return differing.tie > Tie.FEEDS
    if IDENTIFIER.search(name):
        return differing.tie > Tie.NAMED or digits > _MOST_DIGITS_OF_AN_ID
    if differing.tie == Tie.NAMED or differing.variable.change == "event":
        return False
    return digits > _MOST_DIGITS_OF_A_SETTING or (differing.tie != Tie.DECIDES and _follows_the_rank(values))


def _tie_to_no_parting(variable: Variable, values: tuple[RankValue, ...], partings: Partings) -> Tie | None:
    if partings.is_by_rank or variable.change in ("counter", "sum"):
        return None
    known, name = library_objects(), last_name(variable.name)
    if name in known.batch_counts or values[0].measure == "batches":
        return Tie.DECIDES if _sets_a_side_apart(values, partings) else None
    if not _differs_as_the_sides_do(values, partings):
        return None
    decides = bool(variable.uses) or name in known.settings
    if variable.change != "rebound":
        return Tie.DECIDES if decides else Tie.COINCIDES
    return Tie.COINCIDES if decides else None


def _tied(variable: Variable, values: tuple[RankValue, ...], partings: Partings) -> Differing | None:
    """Return how the variable is tied to the parting, or None if it is not."""
    distances = {(use.file, use.line): use.distance for use in sorted(variable.uses, key=lambda use: -use.distance)}
    relevant = partings.of_kind("branch", "exit") if partings.is_by_rank else partings.parted
    tied = tuple(parting for parting in relevant if (parting.decision.file, parting.decision.line) in distances)
    if not tied:
        tie = _tie_to_no_parting(variable, values, partings)
        return None if tie is None else Differing(variable, values, tie, (), min(distances.values(), default=0))
    distance = min(distances[parting.decision.file, parting.decision.line] for parting in tied)
    if distance == 0:
        return Differing(variable, values, Tie.NAMED, tied, 0)
    return Differing(variable, values, Tie.FEEDS, tied, distance) if _sets_a_side_apart(values, partings) else None


def _are_ordinary_floats(values: tuple[RankValue, ...]) -> bool:
    """Return whether all are finite floats, and none of them is a spike."""
    if not all(value.measure == "value" and "." in value.value for value in values):
        return False
    sizes = [abs(float(value.value)) for value in values]
    return max(sizes) < _SPIKE * min(sizes)


def _varies_with_the_data(differing: Differing, partings: Partings) -> bool:
    """Return whether ranks that went the same way disagree on it too, and it cannot be what they parted over."""
    if not differing.partings or _differs_as_the_sides_do(differing.values, partings):
        return False
    decisions = [parting.decision for parting in differing.partings]
    if _INDEXES.search(differing.variable.name) and differing.values[0].measure == "shape":
        # The sizes of a list's tensors have no part in how long a loop over the list runs.
        return all(decision.kind == "loop" for decision in decisions)
    # A rank that has skipped a batch now has the loss of a later one.
    is_overwritten = differing.variable.change == "rebound" and all(decision.continues for decision in decisions)
    return is_overwritten and _are_ordinary_floats(differing.values)


def _is_telling(differing: Differing, partings: Partings) -> bool:
    sides = {side for found in _sides_of(differing.values, partings) for side in found}
    is_on_one_side = len(sides) == 1 and any(partings.side_of.values())
    if is_on_one_side or _varies_with_the_data(differing, partings):
        return False
    return not (_is_a_consequence(differing, partings) or _is_by_design(differing))


class _Order(NamedTuple):
    tie: Tie
    is_a_counter: bool
    is_uneven: bool
    distance: int
    change: int
    depth: int
    is_of_self: bool
    """`trainer.max_steps` says more than `self.max_steps`."""
    key: tuple[str, str, str, int]


def _order(differing: Differing, partings: Partings) -> _Order:
    variable = differing.variable
    change = 0 if variable.change == "event" else _CHANGES.index(variable.change)
    is_uneven = not _differs_as_the_sides_do(differing.values, partings)
    depth = variable.name.count(".") + variable.name.count("[")
    is_a_counter = variable.change == "counter"
    is_of_self = variable.name.startswith("self.")
    return _Order(differing.tie, is_a_counter, is_uneven, differing.distance, change, depth, is_of_self, variable.key)


def _repeats_a_loader(differing: Differing, chosen: Iterable[Differing]) -> bool:
    """Return whether this is the size of a part of a loader whose number of batches is shown already."""
    loaders = tuple(f"{one.variable.name}." for one in chosen if one.values[0].measure == "batches")
    return differing.values[0].measure != "value" and differing.variable.name.startswith(loaders)


def _repeats_a_list(differing: Differing, chosen: Iterable[Differing]) -> bool:
    """Return whether this is an item of a list whose length, or another item of which, is shown already."""
    name = differing.variable.name
    return bool(_INDEXES.search(name)) and any(last_name(one.variable.name) == last_name(name) for one in chosen)


def most_telling(job: Job, partings: Partings) -> tuple[Differing, ...]:
    tied = filter(None, (_tied(variable, values, partings) for variable, values in _by_rank(job, partings)))
    telling = (differing for differing in tied if _is_telling(differing, partings))
    ordered = sorted(telling, key=lambda differing: _order(differing, partings))
    if ordered and ordered[0].tie < Tie.COINCIDES:
        ordered = [differing for differing in ordered if differing.tie < Tie.COINCIDES]
    # One attribute is often reached from several variables.
    distinct: dict[object, Differing] = {}
    for differing in ordered:
        chosen = distinct.values()
        if not _repeats_a_loader(differing, chosen) and not _repeats_a_list(differing, chosen):
            distinct.setdefault((last_name(differing.variable.name), differing.values), differing)
    return tuple(distinct.values())[:_MOST_SHOWN]
