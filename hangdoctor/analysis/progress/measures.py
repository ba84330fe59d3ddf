"""Picks the change that shows progress best: the step and its rate where there is one."""

from typing import NamedTuple

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.progress.changes import Change, value_histories
from hangdoctor.analysis.progress.counters import obscurity
from hangdoctor.knowledge.names import STEP
from hangdoctor.knowledge.paths import is_library


class _Move(NamedTuple):
    depth: int
    file: str
    name: str
    first: float
    last: float
    counts: bool
    """It is an integer that never fell."""


def _span_s(thread: ThreadNode, move: _Move) -> float | None:
    """From the first to the last sample that has the value."""
    times, key = {sample.index: sample.at_s for sample in thread.proc.record.samples}, (move.depth, move.name)
    having = (each for each in thread.record.samples if any((v.depth, v.name) == key for v in each.values))
    known = [at for each in having if (at := times.get(each.index)) is not None]
    return known[-1] - known[0] if known and thread.proc.watched_s else None


def clearest_change(thread: ThreadNode, changes: list[Change]) -> Fact:
    wanted, moves = {(each.depth, name) for each in changes for name in (each.name, f"len({each.name})")}, []
    # Of a quick `for`, the frame's state may show only the iterator: its variable is freed as it is read.
    iterating = {each.depth for each in changes} if all(" " in each.name for each in changes) else ()
    for (depth, file, name), values in value_histories(thread).items():
        numbers = [each.number for each in values if each.number is not None]
        is_its_variable = depth in iterating and numbers == sorted(set(numbers))
        if ((depth, name) in wanted or is_its_variable) and numbers and numbers[0] != numbers[-1]:
            counts = isinstance(numbers[0], int) and numbers == sorted(numbers)
            moves.append(_Move(depth, file, name, numbers[0], numbers[-1], counts))
    if not moves:
        return fact("motion.changed", name=min(changes, key=lambda each: (each.opaque, " " in each.name)).name)
    move = min(moves, key=lambda each: (not STEP.search(each.name), not each.counts, obscurity(each.name, each.file)))
    span_s = _span_s(thread, move)
    rate = int(move.last - move.first) / span_s if span_s and move.counts else None
    if move.name == "_" and move.counts:
        return fact("motion.rounds", count=int(move.last - move.first), rate=rate or None)
    name = move.name.removeprefix("self.") if is_library(move.file) else move.name
    return fact("motion.went", name=name, first=move.first, last=move.last, rate=rate or None)
