"""Whether a change is the thread's work, may be, or belongs to its waiting."""

from typing import Literal

from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.progress.changes import Change
from hangdoctor.analysis.progress.loops import EnclosingLoop
from hangdoctor.knowledge.names import STEP
from hangdoctor.model import iterator_name

Weight = Literal["work", "doubt", "nothing"]


def is_tally(change: Change, loop: EnclosingLoop) -> bool:
    """Return whether a change is the loop's own count of its iterations."""
    is_a_count = change.name in loop.source.tallies or change.name == iterator_name(loop.source.first)
    return is_a_count and change.depth == loop.depth


def _is_a_clock(thread: ThreadNode, change: Change) -> bool:
    lines = (thread.proc.host.source(frame) for frame in thread.wait.stack)
    return any(line and line.loop and change.name in line.loop.clocks for line in lines)


def _weigh_tally(change: Change, loop: EnclosingLoop) -> Weight:
    if change.cyclic:
        # A count that starts again shows that the loop was left.
        return "doubt"
    if loop.fails:
        return "nothing" if loop.only_waits else "doubt"
    if loop.polls_files and not loop.source.until_stopped:
        is_reported = change.name in loop.source.reported and not STEP.search(change.name)
        return "nothing" if is_reported and loop.source.kind != "for" else "doubt"
    return "doubt" if change.opaque or change.name in loop.source.clocks else "work"


def _weigh_by_loop(change: Change, loop: EnclosingLoop, is_shared: bool) -> Weight | None:
    """Return the weight of a change in a loop that waits, retries or tests for a party. None if that says nothing."""
    if loop.polls_files and change.depth == loop.depth and change.name in loop.source.clocks:
        # A poll reads the clock in each iteration.
        return "nothing"
    if loop.parties:
        return "nothing" if loop.only_waits else "doubt"
    if not (loop.only_waits or loop.fails):
        return None
    if is_tally(change, loop):
        return _weigh_tally(change, loop)
    # A client counts its requests, and a pause draws its jitter.
    is_polling = (loop.fails and not loop.iterates_while_read) or "outside" in loop.tested
    if loop.only_waits and change.opaque and is_polling:
        return "nothing"
    if loop.only_waits and is_shared:
        return "doubt"
    return "doubt" if loop.fails and (change.places or change.depth > loop.depth) else None


def _is_redrawn(change: Change, loop: EnclosingLoop) -> bool:
    """Return whether a change is a draw, the count of draws, or the inside of the generator or of the test."""
    is_a_local = change.name in loop.source.assigns or (change.depth > loop.depth and "." not in change.name)
    return (is_a_local or change.opaque) and not STEP.search(change.name)


def _weigh_inside_loop(thread: ThreadNode, change: Change, loop: EnclosingLoop, is_shared: bool) -> Weight:
    if weight := _weigh_by_loop(change, loop, is_shared):
        return weight
    if loop.source.kind == "for":
        return "work"
    if thread.has("runs") and loop.only_draws and _is_redrawn(change, loop):
        return "doubt"
    # A poll gets a new reply in each iteration.
    may_poll = thread.mechanism != "running" and (loop.only_waits or not loop.is_endless)
    if may_poll and change.opaque:
        return "doubt"
    return "doubt" if change.cyclic or _is_a_clock(thread, change) else "work"


def weigh(thread: ThreadNode, change: Change, loop: EnclosingLoop | None, shared: set[int], is_blocked: bool) -> Weight:
    """Return a change's weight. Other threads saw `shared` change too. `is_blocked`: the wait is no pause."""
    is_shared = not shared.isdisjoint(change.places)
    if is_blocked and is_shared:
        return "nothing"
    if is_blocked and change.opaque and change.places:
        is_rebound = len(change.places) > 1 and "." not in change.name
        return "doubt" if is_rebound else "nothing"
    if is_blocked and change.opaque and thread.mechanism == "cluster":
        # An iterator over a cluster's results reaches its client, which heartbeats change.
        return "nothing"
    if loop and change.depth >= loop.depth:
        return _weigh_inside_loop(thread, change, loop, is_shared)
    # The frames around a loop do not run until it is left, but other threads may write to what they hold.
    may_be_anothers = is_shared or (change.opaque and len(change.places) == 1)
    if loop and loop.only_waits and may_be_anothers:
        return "nothing"
    return "doubt" if _is_a_clock(thread, change) else "work"
