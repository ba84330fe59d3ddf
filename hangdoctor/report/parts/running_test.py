"""The test that a test runner was in when it hung, which a CI job's log seldom shows."""

from collections.abc import Iterator

from hangdoctor.analysis.job import ProcessNode
from hangdoctor.analysis.pipeline import Analysis
from hangdoctor.knowledge.libraries import rows_for
from hangdoctor.knowledge.paths import owner
from hangdoctor.model import Evidence, Frame
from hangdoctor.report.wording.places import short_place


def _test_frame(proc: ProcessNode) -> Frame | None:
    """Return the frame of the test or fixture: the outermost that the runner has called, but for wrappers."""
    stack = proc.main.wait.stack
    callers = (index for index, frame in enumerate(stack) if rows_for(frame, lambda library: library.calls_test))
    if (caller := next(callers, None)) is None:
        return None
    # The frames of a test that is a coroutine are its task's.
    frames = [*reversed(stack[:caller]), *(frame for task in proc.tasks for frame in reversed(task.wait.stack))]
    tests = (frame for frame in frames if frame.name.startswith("test"))
    own = (frame for frame in frames if owner(frame.file or "") == "user")
    return next(tests, None) or next(own, None)


def running_test(analysis: Analysis) -> Iterator[Evidence]:
    """Yield the test that the chain's end belongs to: that of its own process, or else of the nearest ancestor."""
    proc = analysis.chain.threads[-1].proc if analysis.chain.threads else None
    while proc:
        if frame := _test_frame(proc):
            kind = "the test" if frame.name.startswith("test") else "the test suite's function"
            yield Evidence("seen", f"the test run is in {kind} `{frame.function}` ({short_place(frame)})")
            return
        proc = proc.parent
