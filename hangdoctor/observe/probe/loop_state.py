"""Reads the frame states of one process's threads, starting with those most likely to be working."""

import functools
import time
from collections.abc import Callable

from msgspec.structs import replace

from hangdoctor.model import FrameState
from hangdoctor.observe.cpython.interpreter import PythonFrame
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.state.classes import Classes
from hangdoctor.observe.cpython.state.contents import Target
from hangdoctor.observe.cpython.state.frame_state import Source
from hangdoctor.observe.cpython.state.thread_state import own_frames, read_frame_states, read_once
from hangdoctor.observe.files import syntax
from hangdoctor.observe.files.definitions import SourceFile
from hangdoctor.observe.linux.descriptors import Descriptors
from hangdoctor.observe.linux.threads import ThreadReading
from hangdoctor.observe.memory.reader import maps_of
from hangdoctor.observe.probe import origins
from hangdoctor.system import procfs

# Our own CPU time for one sample of one process. A thread that is left out counts as unread.
_BUDGET_S = 0.25


class LoopStateReader:
    """Reads the frame states of one process, and each of its source files only once."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._target: Target | None = None
        self._file = functools.cache(lambda file: SourceFile(origins.current_source(pid, file)))
        self._source = Source(functools.cache(self._find_line), functools.cache(self._find_function))

    def _find_line(self, file: str, line: int) -> syntax.UsedNames | None:
        return syntax.names_at_line(tree, line) if (tree := self._file(file).around(line)) else None

    def _find_function(self, file: str, line: int) -> syntax.UsedNames | None:
        return syntax.names_of_function(tree, line) if (tree := self._file(file).starting_at(line)) else None

    def _target_for(self, task: int, objects: Objects) -> Target:
        if self._target is None or self._target.objects is not objects:
            offset = functools.partial(procfs.file_position, task)
            self._target = Target(objects, Classes(objects), maps_of(task), Descriptors(task).describe, offset)
        return self._target

    def read_suspended(
        self, task: int, objects: Objects, frames: list[PythonFrame], salt: bytes
    ) -> tuple[FrameState, ...]:
        """Return a coroutine's frame states. A torn reading means that it has resumed, so one reading is enough."""
        return tuple(read_once(self._target_for(task, objects), own_frames(frames), self._source, salt))

    def read(
        self,
        task: int,
        objects: Objects,
        threads: list[ThreadReading],
        frames_of: Callable[[Objects, int], list[PythonFrame]],
        salt: bytes,
    ) -> None:
        def idleness(thread: ThreadReading) -> tuple[bool, bool, float]:
            is_side_thread = thread.tid != self._pid
            waits_forever = thread.sample.call is not None and thread.sample.call.timed is False
            return is_side_thread, waits_forever, thread.sample.asleep_s or 0

        if not threads:
            return
        target = self._target_for(task, objects)
        until = time.thread_time() + _BUDGET_S
        for thread in sorted(threads, key=idleness):
            if time.thread_time() > until:
                break
            frames = functools.partial(frames_of, objects, thread.ident or 0)
            states = read_frame_states(target, frames, thread.sample.state == "R", self._source, salt)
            thread.sample = replace(thread.sample, frame_states=states)
