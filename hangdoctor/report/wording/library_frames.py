"""Where a thread stands inside a library that runs the loop, below a line such as `trainer.train()`."""

from itertools import takewhile

from hangdoctor.analysis.job.results import Wait
from hangdoctor.knowledge.frames import is_landmark
from hangdoctor.knowledge.paths import owner, package_of
from hangdoctor.knowledge.rows import type_of
from hangdoctor.model import Frame
from hangdoctor.report.wording.places import short_place


def below_own_code(wait: Wait) -> list[Frame]:
    """The frames that the user's innermost line has called, innermost first."""
    return list(takewhile(lambda frame: owner(frame.file or "") != "user", wait.stack))


def _method(frame: Frame) -> str:
    return frame.function.rpartition("<locals>.")[2]


def within(wait: Wait) -> str | None:
    """transformers: Trainer._run_epoch > training_step (trainer.py:4012)"""
    frames = [each for each in below_own_code(wait) if is_landmark(each.file or "", each.function)]
    if not frames:
        return None
    package = package_of(frames[-1].file or "")
    frames = [each for each in frames if package_of(each.file or "") == package]
    inner = frames[0]
    outer = next((each for each in frames if each.name != inner.name), None)
    name = inner.name if outer and type_of(outer) == type_of(inner) else _method(inner)
    place = short_place(inner).rpartition("/")[2]
    return f"{package}: {f'{_method(outer)} > ' if outer else ''}{name} ({place})"
