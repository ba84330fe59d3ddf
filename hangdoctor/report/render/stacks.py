"""Every thread, with identical stacks grouped."""

from collections.abc import Iterator
from itertools import groupby

from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Stack, StackGroup
from hangdoctor.phrases import shortened
from hangdoctor.report.render.screen import Line
from hangdoctor.report.render.shared_lines import visible
from hangdoctor.report.wording.wait_labels import motion_name

_MOST_NATIVE_FRAMES = 16


def native_rows(frames: Stack) -> list[tuple[str, str | None]]:
    """Return each function and its library. A run of identical frames, such as those with no symbol, is one row."""
    runs = groupby((shortened(frame.function, 160), frame.library) for frame in frames)
    counts = ((name, library, len(list(run))) for (name, library), run in runs)
    return [(name if count == 1 else f"{name} ({count} frames)", library) for name, library, count in counts]


def stack_lines(groups: list[StackGroup]) -> Iterator[Line]:
    for group in groups:
        motion = "" if group.motion == "unknown" else f", {motion_name(group.motion)}"
        yield [(visible(group.who), "bold"), (visible(f"  [{group.doing}{motion}]"), "dim")]
        for kind, frames in (("kernel", group.kernel), ("native", group.native)):
            for name, library in native_rows(frames)[:_MOST_NATIVE_FRAMES]:
                yield [(visible(f"    {name} [{library or kind}]"), "dim")]
        for frame, source in zip(group.python, group.sources, strict=True):
            own = not is_library(frame.file or "")
            place = f"{frame.file}:{frame.line}" if frame.line else frame.file
            yield [(visible(f"    {frame.function} ({place})"), "cyan" if own else "")]
            if source and own:
                yield [(visible(f"        {source}"), "")]
        yield []
