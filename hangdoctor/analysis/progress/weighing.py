"""Whether a change is the thread's work, may be, or belongs to its waiting."""

from collections.abc import Collection
from typing import Literal

from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.progress.changes import Change
from hangdoctor.analysis.progress.loops import EnclosingLoop
from hangdoctor.knowledge.names import STEP
from hangdoctor.model import iterator_name

Weight = Literal["work", "doubt", "nothing"]


def is_tally(change: Change, loop: EnclosingLoop) -> bool:
    """The loop's own count of its rounds."""
    if change.depth != loop.depth:
        return False
    return change.name in loop.source.tallies or change.name == iterator_name(loop.source.first)


def _tally_weight(change: Change, loop: EnclosingLoop) -> Weight:
    if loop.parties:
        return "nothing" if loop.only_waits else "doubt"
    if loop.fails:
        # A count that starts again shows that the loop was left.
        return "nothing" if loop.only_waits and not change.cyclic else "doubt"
    if loop.only_waits and "outside" in loop.tested and not loop.source.until_stopped:
        reported = change.name in loop.source.reported and not STEP.search(change.name)
        return "nothing" if reported and loop.source.kind != "for" and not change.cyclic else "doubt"
    return "doubt" if change.cyclic or change.opaque or change.name in loop.source.clocks else "work"


def _is_a_clock(thread: ThreadNode, change: Change) -> bool:
    lines = (thread.proc.host.source(frame) for frame in thread.wait.stack)
    return any(line and line.loop and change.name in line.loop.clocks for line in lines)


def weigh(
    thread: ThreadNode, change: Change, loop: EnclosingLoop | None, shared: Collection[int], held_up: bool
) -> Weight:
    """`shared` has what other threads saw change too. `held_up`: it waits for another party, and is not pausing."""
    is_shared = any(place in shared for place in change.places)
    if held_up and change.places and (is_shared or change.opaque):
        is_rebound = len(change.places) > 1 and "." not in change.name
        return "doubt" if is_rebound and not is_shared else "nothing"
    if held_up and change.opaque and thread.mechanism == "cluster":
        # An iterator over a cluster's results reaches its client, which heartbeats change.
        return "nothing"
    if loop is None or change.depth < loop.depth:
        # The frames around a loop stand still until it is left, but others may write to what they hold.
        if change.places and (is_shared or (change.opaque and len(change.places) == 1)) and loop and loop.only_waits:
            return "nothing"
        return "doubt" if _is_a_clock(thread, change) else "work"
    if (
        loop.only_waits
        and "outside" in loop.tested
        and change.depth == loop.depth
        and change.name in loop.source.clocks
    ):
        # A poll reads the clock in each round.
        return "nothing"
    if is_tally(change, loop) and (loop.only_waits or loop.parties or loop.fails):
        return _tally_weight(change, loop)
    # A client counts its requests, and a pause draws its jitter.
    is_polling = (loop.fails and not loop.spins_round) or "outside" in loop.tested
    if loop.only_waits and (loop.parties or (change.opaque and is_polling)):
        return "nothing"
    if loop.parties or (loop.only_waits and is_shared) or (loop.fails and (change.places or change.depth > loop.depth)):
        return "doubt"
    if loop.source.kind == "for":
        return "work"
    # A poll gets a new reply each round.
    may_poll = change.opaque and thread.mechanism != "running" and (loop.only_waits or not loop.is_endless)
    return "doubt" if may_poll or change.cyclic or _is_a_clock(thread, change) else "work"
