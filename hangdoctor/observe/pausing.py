"""--pause: py-spy's own native unwinder, which stops the process while it works."""

from collections.abc import Iterator

from hangdoctor.model import Stack
from hangdoctor.observe.cpython import pyspy
from hangdoctor.system.child_main import Step


def paused_native_stacks(py_spy: str, pid: int) -> Iterator[dict[int, Stack] | Step]:
    """By thread ident, the native frames inside the innermost Python one."""
    yield Step("py-spy --native", 2)
    yield {thread.thread_id: thread.native_stack() for thread in pyspy.dump_pausing(py_spy, pid)}
