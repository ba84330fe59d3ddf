"""What differs between a thread's samples, in all that its frames can reach."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.progress.counters import counters
from hangdoctor.analysis.progress.loops import EnclosingLoop
from hangdoctor.knowledge.names import STEP
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Part, Value

# Within each round of a spin a variable passes through a few values, and one sample may be alone in catching one.
_MOST_STRAYS = 2
_LEAST_STAGES = 3

Trend = Literal["same", "onward", "cyclic"]


class Change(NamedTuple):
    name: str
    depth: int
    cyclic: bool = False
    """It came back to what it had been."""
    opaque: bool = False
    places: frozenset[int] = frozenset()
    """Empty for a number or a text in a local."""


def _stages(readings: list[set[object]]) -> int:
    """Into how many runs the samples fall that have no reading in common."""
    last_seen = {each: at for at, found in enumerate(readings) for each in found}
    count = reach = 0
    for at, found in enumerate(readings):
        reach = max(reach, *map(last_seen.__getitem__, found))
        count += reach == at
    return count


def trend(readings: list[set[object]], racing: bool) -> Trend:
    """`racing`: the loop went round while it was read, so each sample has some values from the middle of a round."""
    if len(readings) < 2 or all(each == readings[0] for each in readings):
        return "same"
    stages = _stages(readings)
    samples_with = Counter(each for found in readings for each in found)
    strays = sum(any(samples_with[each] == 1 for each in found) for found in readings)
    if stages >= _LEAST_STAGES or (strays >= len(readings) - 1 and strays > _MOST_STRAYS):
        return "onward"
    if racing:
        return "cyclic" if strays > _MOST_STRAYS or (stages > 1 and len(readings) <= _LEAST_STAGES) else "same"
    if stages > 1:
        return "onward"
    steady = [each for each, _ in groupby(found for found in readings if len(found) == 1)]
    return "cyclic" if len(steady) > 1 or strays > _MOST_STRAYS else "same"


def _of_parts(thread: ThreadNode, loop: EnclosingLoop | None) -> Iterator[Change]:
    histories: dict[tuple[int, str, str], list[Part]] = {}
    racing = loop is not None and loop.spins_round
    # What lasts from one quick round to the next is within reach of the loop's own frame.
    deepest = loop.depth if loop and racing and (loop.fails or not loop.unread) else float("inf")
    for wait in thread.waits:
        for state in wait.sample.frame_states or ():
            for part in state.parts if wait.inherited <= state.depth <= deepest else ():
                histories.setdefault((state.depth, state.function, part.name), []).append(part)
    for (depth, _, name), parts in histories.items():
        # A frame outside the loop stands still while it is read.
        found = trend([set(part.digests) for part in parts], racing and loop is not None and depth >= loop.depth)
        if found != "same":
            places = frozenset(part.place for part in parts if part.place)
            yield Change(name, depth, found == "cyclic", 2 * sum(part.opaque for part in parts) > len(parts), places)


def value_histories(thread: ThreadNode) -> dict[tuple[int, str, str], list[Value]]:
    """Each by its depth, file and name."""
    histories: dict[tuple[int, str, str, str], list[Value]] = {}
    for wait in thread.waits:
        for frame, value in counters(wait):
            histories.setdefault((value.depth, frame.file or "", value.name, frame.function), []).append(value)
    return {key[:3]: each for key, each in sorted(histories.items(), key=lambda found: len(found[1]))}


def _of_values(thread: ThreadNode, loop: EnclosingLoop | None, only_libraries: bool) -> Iterator[Change]:
    racing = loop is not None and loop.source.kind != "for" and thread.mechanism == "running"
    for (depth, file, name), values in value_histories(thread).items():
        if is_library(file) or not only_libraries:
            found = trend([{(each.number, each.digest)} for each in values], racing and not STEP.search(name))
            if found != "same":
                yield Change(name, depth, found == "cyclic" and not STEP.search(name))


def changes_of(thread: ThreadNode, loop: EnclosingLoop | None) -> list[Change]:
    """py-spy's values stand in where the frames' states were not read."""
    read = sum(bool(sample.frame_states) for sample in thread.record.samples) > 1
    return [*_of_parts(thread, loop), *_of_values(thread, loop, only_libraries=read)]
