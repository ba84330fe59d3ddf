"""The line of code that a culprit is given."""

from msgspec.structs import replace

from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Collective, Culprit, Frame


def on_line(culprit: Culprit, place: Frame | None) -> Culprit:
    """Return the culprit at that place, if there is one."""
    return replace(culprit, file=place.file, line=place.line, function=place.function) if place else culprit


def call_site(call: Collective) -> Frame | None:
    """Return the innermost frame of a recorded call that is in the user's own code."""
    frames = (Frame(function, file, line) for function, file, line in call.stack if not is_library(file))
    return next(frames, None)
