"""The test of a loop that only polls, which says more than the sleep that such a loop is nearly always found in."""

from hangdoctor.analysis import progress
from hangdoctor.analysis.job import ThreadNode
from hangdoctor.model import SourceLine


def polling_test(thread: ThreadNode) -> SourceLine | None:
    """Return the line of the test, if the thread sleeps in a loop that does nothing but wait for that."""
    if thread.mechanism != "sleep" or thread.motion == "advancing":
        return None
    loop = progress.enclosing_loop(thread)
    if loop is None or not loop.only_waits:
        return None
    line = thread.proc.host.source(thread.wait.frame_at(loop.depth))
    if line is None or line.loop != loop.source or line.exit_test is None:
        return None
    return SourceLine(line.file, line.exit_test.line, line.exit_test.text)


def polls_for_a_path(thread: ThreadNode) -> bool:
    loop = progress.enclosing_loop(thread) if polling_test(thread) else None
    return loop is not None and loop.polls_files
