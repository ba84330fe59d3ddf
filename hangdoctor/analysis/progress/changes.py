"""What differs between a thread's samples, in all that its frames can reach."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hangdoctor.analysis.job import ThreadNode
from hangdoctor.analysis.job.results import Wait
from hangdoctor.analysis.progress.loops import EnclosingLoop, is_in_user_code
from hangdoctor.knowledge.names import LIBRARY_COUNTER, STEP
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Frame, Part, Value

# In each iteration of a spin a variable passes through a few values, and a sample may catch a stray: a unique reading.
_MOST_STRAYS = 2
_LEAST_PHASES = 3

Trend = Literal["same", "onward", "cyclic"]


class Change(NamedTuple):
    name: str
    depth: int
    cyclic: bool = False
    """The value came back to what it had been."""
    opaque: bool = False
    places: frozenset[int] = frozenset()
    """Where the value is in memory. Empty for a number or a text in a local."""
    is_a_container: bool = False
    """It is anything but a number or a text."""


def _phases(samples: list[set[object]]) -> int:
    """Return into how many consecutive groups the samples can be cut, so that no two groups share a reading."""
    last_seen = {reading: index for index, readings in enumerate(samples) for reading in readings}
    count = reach = 0
    for index, readings in enumerate(samples):
        reach = max(reach, *map(last_seen.__getitem__, readings))
        count += reach == index
    return count


def trend(samples: list[set[object]], racing: bool) -> Trend:
    """Return how a variable's readings develop. `racing`: its loop ran during the reads, so some are passing values."""
    if all(readings == samples[0] for readings in samples):
        return "same"
    samples_with = Counter(reading for readings in samples for reading in readings)
    strays = sum(any(samples_with[reading] == 1 for reading in readings) for readings in samples)
    phases = _phases(samples)
    if phases >= _LEAST_PHASES or (strays >= len(samples) - 1 and strays > _MOST_STRAYS):
        return "onward"
    if racing:
        may_be_onward = phases > 1 and len(samples) <= _LEAST_PHASES
        return "cyclic" if strays > _MOST_STRAYS or may_be_onward else "same"
    if phases > 1:
        return "onward"
    steady_values = {reading for readings in samples if len(readings) == 1 for reading in readings}
    return "cyclic" if len(steady_values) > 1 or strays > _MOST_STRAYS else "same"


def _part_histories(thread: ThreadNode, deepest: float) -> dict[tuple[int, str, str], list[Part]]:
    """Return the samples of each part, by its depth, function and name."""
    histories: dict[tuple[int, str, str], list[Part]] = {}
    # Only its stack shows whether the frame that has changed is at work, or polls.
    for wait in (wait for wait in thread.waits if wait.stack):
        for state in wait.sample.frame_states or ():
            if wait.inherited <= state.depth <= deepest:
                for part in state.parts:
                    histories.setdefault((state.depth, state.function, part.name), []).append(part)
    return histories


def _of_parts(thread: ThreadNode, loop: EnclosingLoop | None) -> Iterator[Change]:
    racing_from = deepest = math.inf
    if loop and loop.iterates_while_read:
        # A frame outside the loop does not run while it is read.
        racing_from = loop.depth
        if loop.fails or not loop.unread:
            # What lasts from one quick iteration to the next is within reach of the loop's own frame.
            deepest = loop.depth
    for (depth, _, name), parts in _part_histories(thread, deepest).items():
        course = trend([set(part.digests) for part in parts], racing=depth >= racing_from)
        if course != "same":
            is_opaque = 2 * sum(part.opaque for part in parts) > len(parts)
            places = frozenset(part.place for part in parts if part.place)
            yield Change(name, depth, course == "cyclic", is_opaque, places, all(part.mutable for part in parts))


def counters(wait: Wait) -> Iterator[tuple[Frame, Value]]:
    """Yield each value that can be compared, with its frame. Of a library's values, only steps and tqdm's count."""
    for value in wait.sample.values:
        frame = wait.frame_at(value.depth)
        if frame is None or (value.number is None and value.digest is None):
            continue
        if not is_library(frame.file or "") or LIBRARY_COUNTER.match(value.name) or STEP.search(value.name):
            yield frame, value


def value_histories(thread: ThreadNode) -> dict[tuple[int, str, str], list[Value]]:
    """Return the samples of each value, by its depth, file and name. Of two functions there, the longer seen wins."""
    histories: dict[tuple[int, str, str, str], list[Value]] = {}
    for wait in thread.waits:
        for frame, value in counters(wait):
            histories.setdefault((value.depth, frame.file or "", value.name, frame.function), []).append(value)
    return {key[:3]: histories[key] for key in sorted(histories, key=lambda key: len(histories[key]))}


def _of_values(thread: ThreadNode, loop: EnclosingLoop | None, only_libraries: bool) -> Iterator[Change]:
    racing = loop is not None and loop.source.kind != "for" and thread.mechanism == "running"
    for (depth, file, name), values in value_histories(thread).items():
        if is_library(file) or not only_libraries:
            course = trend([{(value.number, value.digest)} for value in values], racing and not STEP.search(name))
            if course != "same":
                yield Change(name, depth, course == "cyclic" and not STEP.search(name))


def changes_of(thread: ThreadNode, loop: EnclosingLoop | None) -> list[Change]:
    """Return what changed in a thread. py-spy's values stand in where the frames' states were not read."""
    has_states = sum(bool(sample.frame_states) for sample in thread.record.samples) > 1
    return [*_of_parts(thread, loop), *_of_values(thread, loop, only_libraries=has_states)]


def users_code_changes(thread: ThreadNode, changes: list[Change]) -> bool:
    """Return whether the user's own frames move, or a value that they hold changes."""
    stacks = (wait.stack for wait in thread.waits if wait.stack)
    places = {tuple((frame.file, frame.line) for frame in filter(is_in_user_code, stack)) for stack in stacks}
    changed_frames = (thread.wait.frame_at(change.depth) for change in changes if not change.opaque)
    return len(places) > 1 or any(map(is_in_user_code, changed_frames))
