"""The lock, event, queue or stream that a task waits on, in asyncio (3.8 to 3.15) and in anyio (3.7 and 4.17)."""

from hangdoctor.observe.cpython.interpreter import PythonFrame

_QUEUES = "asyncio/queues.py"
OF_ASYNCIO = ("asyncio/locks.py", _QUEUES)
STREAMS = "anyio/streams/memory.py"
# anyio's own wait lies at most this deep: its adapter, its event and asyncio's event may come after it.
_MOST_INSIDE = 4


def _is_anyios(frame: PythonFrame) -> bool:
    """Return whether a frame waits on one of anyio's locks or streams. Its events are asyncio's, wrapped."""
    if frame.file.endswith(STREAMS):
        return True
    return "/anyio/" in frame.file and frame.function.startswith("acquire")


def waiting_frame(frames: list[PythonFrame]) -> PythonFrame | None:
    """Return the frame whose `self` the task waits on. The frames are the task's, outermost first."""
    if of_anyio := next(filter(_is_anyios, frames[: -_MOST_INSIDE - 1 : -1]), None):
        return of_anyio
    if not frames[-1].file.endswith(OF_ASYNCIO):
        return None
    # Queue.join() waits on an Event of the queue's.
    is_in_join = len(frames) > 1 and frames[-2].file.endswith(_QUEUES)
    return frames[-2] if is_in_join else frames[-1]
