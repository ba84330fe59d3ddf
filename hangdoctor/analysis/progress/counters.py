"""The numbers in a thread's frames, and which of them people would call the step."""

from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.analysis.job.results import Wait
from hangdoctor.knowledge.names import GLOBAL_STEP, LIBRARY_COUNTER, STEP, is_step_counter
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Frame, Value


def counters(wait: Wait) -> Iterator[tuple[Frame, Value]]:
    """Yield each value that can be compared, with its frame. Of a library's values, only steps and tqdm's count."""
    for value in wait.sample.values:
        position = wait.depth(0) - value.depth
        if 0 <= position < len(wait.stack) and (value.number is not None or value.digest is not None):
            frame = wait.stack[position]
            if not is_library(frame.file or "") or LIBRARY_COUNTER.match(value.name) or STEP.search(value.name):
                yield frame, value


class StepOrder(NamedTuple):
    """Sorts the likeliest step counter first."""

    is_not_global: bool
    """A trainer's count over all epochs comes first, since its logs and checkpoints use that count."""
    is_a_librarys: bool
    is_not_called_step: bool
    is_an_epoch: bool
    is_an_attribute: bool


def step_order(name: str, file: str) -> StepOrder:
    is_global = GLOBAL_STEP.search(name)
    return StepOrder(not is_global, is_library(file), not name.endswith("step"), "epoch" in name, "." in name)


def step_of(wait: Wait) -> Value | None:
    steps: dict[StepOrder, Value] = {}
    for frame, value in counters(wait):
        if isinstance(value.number, int) and value.type != "bool" and is_step_counter(value.name):
            steps.setdefault(step_order(value.name, frame.file or ""), value)
    return steps[min(steps)] if steps else None
