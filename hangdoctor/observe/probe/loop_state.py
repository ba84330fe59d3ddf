"""Reads the frame states of one process's threads, starting with those most likely to be working."""

import functools
import time
from collections.abc import Callable

from msgspec.structs import replace

from hangdoctor.model import FrameState
from hangdoctor.observe.cpython.interpreter import PythonFrame
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.state.allowance import Allowance
from hangdoctor.observe.cpython.state.classes import Classes
from hangdoctor.observe.cpython.state.contents import Target
from hangdoctor.observe.cpython.state.frame_state import Source
from hangdoctor.observe.cpython.state.thread_state import Terms, own_frames, read_frame_states, read_once
from hangdoctor.observe.files import syntax
from hangdoctor.observe.files.definitions import SourceFile
from hangdoctor.observe.linux.descriptors import Descriptors
from hangdoctor.observe.linux.threads import ThreadReading
from hangdoctor.observe.memory.reader import maps_of
from hangdoctor.observe.probe import origins
from hangdoctor.observe.probe.messages import Request
from hangdoctor.system import procfs

# Our own CPU time for one sample of one process. A thread that is left out counts as unread.
_BUDGET_S = 0.25
_MOST_SLEEPERS = 1024


class _Names:
    """The names that the lines and functions of one source text use."""

    def __init__(self, text: str) -> None:
        self._file = SourceFile(text)
        self.of_line, self.of_function = functools.cache(self._of_line), functools.cache(self._of_function)

    def _of_line(self, line: int) -> syntax.UsedNames | None:
        return syntax.names_at_line(tree, line) if (tree := self._file.around(line)) else None

    def _of_function(self, line: int) -> syntax.UsedNames | None:
        return syntax.names_of_function(tree, line) if (tree := self._file.starting_at(line)) else None


# Ranks run the same files, so each text is parsed once for all of them.
_names_in = functools.lru_cache(maxsize=128)(_Names)


@functools.lru_cache(maxsize=1)
def _allowance(seconds: float, _began: float, _number: int) -> Allowance:
    """Return what all of a worker's processes share in one sample. The first ones get it all, in every sample."""
    return Allowance(seconds)


def _was_hurried(thread: ThreadReading) -> bool:
    return any(state.hurried for state in thread.sample.frame_states or ())


class _Sleepers:
    """The states of sleeping threads. They outlast a capture, so that a kept worker need not read them again."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, tuple[FrameState, ...]]] = {}

    def keep(self, thread: ThreadReading, salt: bytes) -> None:
        sample = thread.sample
        if len(self._known) >= _MOST_SLEEPERS:
            self._known.clear()
        is_asleep = sample.state == "S" and sample.runs is not None
        if is_asleep and sample.frame_states and not _was_hurried(thread):
            self._known[thread.tid] = (sample.runs, sample.cpu_s, salt), sample.frame_states

    def states_of(self, thread: ThreadReading, salt: bytes) -> tuple[FrameState, ...] | None:
        """Return the thread's kept states, unless it has run since."""
        sample, (counts, states) = thread.sample, self._known.get(thread.tid, (None, ()))
        is_still_asleep = sample.state == "S" and not sample.woke
        return states if is_still_asleep and counts == (sample.runs, sample.cpu_s, salt) else None


_sleepers = _Sleepers()


class LoopStateReader:
    """Reads the frame states of one process, and each of its source files only once."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._target: Target | None = None
        names_in = functools.cache(lambda file: _names_in(origins.current_source(pid, file)))
        self._source = Source(
            lambda file, line: names_in(file).of_line(line), lambda file, line: names_in(file).of_function(line)
        )

    def _target_for(self, task: int, objects: Objects) -> Target:
        if self._target is None or self._target.objects is not objects:
            offset = functools.partial(procfs.file_position, task)
            self._target = Target(objects, Classes(objects), maps_of(task), Descriptors(task).describe, offset)
        return self._target

    def _terms(self, request: Request) -> Terms:
        return Terms(self._source, request.salt, _allowance(request.loop_state_s, request.began, request.number))

    def read_suspended(
        self, task: int, objects: Objects, frames: list[PythonFrame], request: Request
    ) -> tuple[FrameState, ...]:
        """Return a coroutine's frame states. A torn reading means that it has resumed, so one reading is enough."""
        return tuple(read_once(self._target_for(task, objects), own_frames(frames), self._terms(request)))

    def read(
        self,
        task: int,
        objects: Objects,
        threads: list[ThreadReading],
        frames_of: Callable[[Objects, int], list[PythonFrame]],
        request: Request,
    ) -> None:
        """Read each thread that has run, and each that an earlier sample had too little time for, if this one has."""

        def idleness(thread: ThreadReading) -> tuple[bool, bool, float]:
            is_side_thread = thread.tid != self._pid
            waits_forever = thread.sample.call is not None and thread.sample.call.timed is False
            return is_side_thread, waits_forever, thread.sample.asleep_s or 0

        terms = self._terms(request)
        has_time = not terms.allowance.is_spent
        threads = [thread for thread in threads if thread.ran or (has_time and _was_hurried(thread))]
        if not threads:
            return
        target = self._target_for(task, objects)
        until = time.thread_time() + _BUDGET_S
        for thread in sorted(threads, key=idleness):
            if time.thread_time() > until:
                break
            frames = functools.partial(frames_of, objects, thread.ident or 0)
            states = _sleepers.states_of(thread, request.salt)
            states = states or read_frame_states(target, frames, thread.sample.state == "R", terms)
            thread.sample = replace(thread.sample, frame_states=states)
            _sleepers.keep(thread, request.salt)
