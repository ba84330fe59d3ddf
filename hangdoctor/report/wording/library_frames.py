"""Where a thread is inside a library that runs the loop, below a line such as `trainer.train()`."""

from itertools import takewhile

from hangdoctor.analysis.job.results import Wait
from hangdoctor.knowledge.frames import is_landmark
from hangdoctor.knowledge.paths import owner, package_of
from hangdoctor.knowledge.rows import type_of
from hangdoctor.model import Frame
from hangdoctor.report.wording.places import short_place


def below_own_code(wait: Wait) -> list[Frame]:
    """Return the frames that the user's innermost line has called, innermost first."""
    return list(takewhile(lambda frame: owner(frame.file or "") != "user", wait.stack))


def _method(frame: Frame) -> str:
    return frame.function.rpartition("<locals>.")[2]


def within(wait: Wait) -> str | None:
    """Return a text such as "transformers: Trainer._run_epoch > training_step (trainer.py:4012)"."""
    landmarks = [frame for frame in below_own_code(wait) if is_landmark(frame.file or "", frame.function)]
    if not landmarks:
        return None
    package = package_of(landmarks[-1].file or "")
    inner, *callers = (frame for frame in landmarks if package_of(frame.file or "") == package)
    calls = _method(inner)
    if outer := next((frame for frame in callers if frame.name != inner.name), None):
        calls = f"{_method(outer)} > {inner.name if type_of(outer) == type_of(inner) else calls}"
    return f"{package}: {calls} ({short_place(inner).rpartition('/')[2]})"
