"""Whether the ranks parted because some ran out of batches before the others."""

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.variables.differences import Differing, Tie
from hangdoctor.analysis.variables.partings import Parting, Partings
from hangdoctor.knowledge.variables import last_name, library_objects
from hangdoctor.model import Frame


def _place(parting: Parting) -> Frame:
    return Frame("", parting.decision.file, parting.decision.line)


def _is_larger_inside(differing: Differing, loop: Parting) -> bool:
    """Return whether each rank that is still in the loop has more than each rank that has left it."""
    counts = [(int(value.value), value.ranks) for value in differing.values if value.value.isdecimal()]
    inside = [count for count, ranks in counts if not loop.inside.isdisjoint(ranks)]
    outside = [count for count, ranks in counts if not loop.outside.isdisjoint(ranks)]
    return bool(inside and outside) and min(inside) > max(outside)


def _counts_batches(differing: Differing, partings: Partings) -> bool:
    loops = [parting for parting in differing.partings if parting.decision.over_data]
    if loops:
        is_a_size = differing.values[0].measure != "value" or differing.tie == Tie.NAMED
        return is_a_size and any(_is_larger_inside(differing, loop) for loop in loops)
    # The loop is then a library's.
    is_a_count = last_name(differing.variable.name) in library_objects().batch_counts
    return (is_a_count or differing.values[0].measure == "batches") and not partings.of_kind("branch", "loop")


def unequal_batches(partings: Partings, shown: tuple[Differing, ...]) -> tuple[Fact | None, Fact | None]:
    """Return what is inferred of the ranks' batches, and its cure."""
    if partings.is_by_rank or partings.has_failed:
        return None, None
    if any(_counts_batches(differing, partings) for differing in shown):
        return fact("inferred.unequal_batches"), fact("fix.unequal_batches")
    loops = [parting for parting in partings.of_kind("loop") if parting.decision.over_data]
    if not loops or partings.of_kind("branch"):
        return None, None
    loop = max(loops, key=lambda parting: parting.decision.line)
    values = {"inside": sorted(loop.inside), "outside": sorted(loop.outside), "loop": _place(loop)}
    if exits := partings.of_kind("exit"):
        is_in_loop = all(one.decision.ends_an_iteration for one in exits)
        skip = fact("inferred.cut_short", **values, exits=list(map(_place, exits)))
        return (skip, fact("fix.cut_short")) if is_in_loop else (None, None)
    if any(differing.tie <= Tie.FEEDS for differing in shown):
        return None, None
    return fact("inferred.ran_out", **values), fact("fix.unequal_batches")
