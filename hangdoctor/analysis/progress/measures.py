"""Picks the number that people would call the step, and the change that shows progress best, with its rate."""

from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.analysis.facts import Fact, fact
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.results import Wait
from hangdoctor.analysis.progress.changes import Change, counters, value_histories
from hangdoctor.analysis.progress.timeouts import sample_times
from hangdoctor.knowledge.names import GLOBAL_STEP, STEP, is_step_counter
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Value


class _StepOrder(NamedTuple):
    """Sorts the likeliest step counter first."""

    is_not_global: bool
    """A trainer's count over all epochs comes first, since its logs and checkpoints use that count."""
    is_a_librarys: bool
    is_not_called_step: bool
    is_an_epoch: bool
    is_an_attribute: bool


def _step_order(name: str, file: str) -> _StepOrder:
    is_global = GLOBAL_STEP.search(name)
    return _StepOrder(not is_global, is_library(file), not name.endswith("step"), "epoch" in name, "." in name)


def step_of(wait: Wait) -> Value | None:
    steps: dict[_StepOrder, Value] = {}
    for frame, value in counters(wait):
        if isinstance(value.number, int) and value.type != "bool" and is_step_counter(value.name):
            steps.setdefault(_step_order(value.name, frame.file or ""), value)
    return steps[min(steps)] if steps else None


class _Move(NamedTuple):
    depth: int
    file: str
    name: str
    first: float
    last: float
    counts: bool
    """The value is an integer that never fell."""

    def order(self) -> tuple[bool, bool, _StepOrder]:
        """Return a key that sorts steps first, and then other counts."""
        return not STEP.search(self.name), not self.counts, _step_order(self.name, self.file)


def _span_s(thread: ThreadNode, move: _Move) -> float | None:
    """Return the time from the first to the last sample that has the value."""
    time_of, times = sample_times(thread), []
    for sample in thread.record.samples:
        at_s = time_of.get(sample.index)
        if at_s is not None and any((value.depth, value.name) == (move.depth, move.name) for value in sample.values):
            times.append(at_s)
    return times[-1] - times[0] if times and thread.proc.watched_s else None


def _moves(thread: ThreadNode, changes: list[Change]) -> Iterator[_Move]:
    """Yield the numbers that belong to these changes, and that ended on another value than they began."""
    changed = {(change.depth, name) for change in changes for name in (change.name, f"len({change.name})")}
    # Of a quick `for`, the frame's state may show only the iterator: its variable is freed as it is read.
    iterating = {change.depth for change in changes} if all(" " in change.name for change in changes) else ()
    for (depth, file, name), values in value_histories(thread).items():
        numbers = [value.number for value in values if value.number is not None]
        if not numbers or numbers[0] == numbers[-1]:
            continue
        if (depth, name) in changed or (depth in iterating and numbers == sorted(set(numbers))):
            counts = isinstance(numbers[0], int) and numbers == sorted(numbers)
            yield _Move(depth, file, name, numbers[0], numbers[-1], counts)


def clearest_change(thread: ThreadNode, changes: list[Change]) -> Fact:
    move = min(_moves(thread, changes), key=_Move.order, default=None)
    if move is None:
        plainest = min(changes, key=lambda change: (change.opaque, " " in change.name))
        return fact("motion.changed", name=plainest.name)
    span_s = _span_s(thread, move)
    rate = int(move.last - move.first) / span_s if span_s and move.counts else None
    if move.name == "_" and move.counts:
        return fact("motion.rounds", count=int(move.last - move.first), rate=rate or None)
    name = move.name.removeprefix("self.") if is_library(move.file) else move.name
    return fact("motion.went", name=name, first=move.first, last=move.last, rate=rate or None)
