"""The numbers in a thread's frames, and which of them people would call the step."""

from collections.abc import Iterator

from hangdoctor.analysis.job import Wait
from hangdoctor.knowledge.names import LIBRARY_COUNTER, STEP
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Frame, Value


def counters(wait: Wait) -> Iterator[tuple[Frame, Value]]:
    """Of a library's values, only steps and tqdm's count."""
    for value in wait.sample.values:
        position = wait.depth(0) - value.depth
        if 0 <= position < len(wait.stack) and (value.number is not None or value.digest is not None):
            frame = wait.stack[position]
            if not is_library(frame.file or "") or LIBRARY_COUNTER.match(value.name) or STEP.search(value.name):
                yield frame, value


def step_of(wait: Wait) -> Value | None:
    steps = [
        (frame, value) for frame, value in counters(wait) if STEP.search(value.name) and isinstance(value.number, int)
    ]
    steps.sort(
        key=lambda found: (
            is_library(found[0].file or ""),
            not found[1].name.endswith("step"),
            "epoch" in found[1].name,
        )
    )
    return steps[0][1] if steps else None
