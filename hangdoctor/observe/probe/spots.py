"""Where a few threads are, read many times a second. Only their frames are read, at about 0.3 ms a thread."""

import contextlib
import random
import time
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.knowledge.paths import is_library, owner
from hangdoctor.model import Frame, Stack
from hangdoctor.observe.cpython import interpreter
from hangdoctor.observe.cpython.line_numbers import line_of
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Memory, Unreadable, maps_of
from hangdoctor.observe.probe.origins import Origins
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

OPERATION = "the profile of the ranks"
_USUAL_PAUSE_S = 0.03
# With many ranks on a host the pauses grow, so that the reading takes at most a fifth of a CPU.
_PAUSE_PER_CPU_S = 4


class Target(NamedTuple):
    pid: int
    tid: int
    ident: int


class Sighting(NamedTuple):
    """A thread's place at one instant, which stands for the time since the sighting before."""

    target: Target
    frames: Stack
    seconds: float
    own_s: float


def _telling_depths(frames: list[interpreter.PythonFrame]) -> list[int]:
    """Return the depths of the innermost frame, the job's own innermost frame and that frame's callee, inner first."""
    users = [depth for depth, frame in enumerate(frames) if owner(frame.file) == "user"]
    own = users or [depth for depth, frame in enumerate(frames) if not is_library(frame.file)]
    depths = {len(frames) - 1, *own[-1:], *(depth + 1 for depth in own[-1:])}
    return sorted((depth for depth in depths if 0 <= depth < len(frames)), reverse=True)


class _ThreadReader:
    def __init__(self, target: Target) -> None:
        """Raise Unreadable, Unsupported or KeyError if the thread cannot be followed."""
        memory, maps = Memory(target.pid), maps_of(target.pid)
        runtime = interpreter.find_runtime(memory, maps, procfs.link(f"/proc/{target.pid}/exe"))
        if runtime is None:
            raise Unreadable(0)
        self._target, self._origins = target, Origins(target.pid)
        self._objects = Objects(memory, interpreter.layout_for(runtime, maps))
        self._state = interpreter.thread_states(self._objects, runtime)[target.ident]
        self._read_at, self._cpu_s = time.monotonic(), 0.0
        self._time_since()

    def _time_since(self) -> tuple[float, float]:
        """Return the time since the last call, and the part of it for which the thread ran or slept.

        The kernel books a wait for a CPU only once it is over, when the thread may be elsewhere, so that is not used.
        """
        pid, tid, _ = self._target
        if (stat := procfs.stat(pid, tid)) is None:
            raise Unreadable(self._state)
        counts = procfs.scheduler_counts(pid, tid)
        now, cpu_s = time.monotonic(), counts.cpu_s if counts else stat.user_s + stat.system_s
        seconds, ran_s = now - self._read_at, cpu_s - self._cpu_s
        self._read_at, self._cpu_s = now, cpu_s
        return seconds, min(ran_s, seconds) if stat.state == "R" else seconds

    def read(self) -> Sighting | None:
        """Return where the thread is now, or None if it has ended or moved on during the read."""
        objects = self._objects
        objects.memory.forget()
        frames = interpreter.frames_of_thread(objects, self._state)
        frames = [self._origins.located(objects, frame) for frame in frames]
        telling = (frames[depth] for depth in _telling_depths(frames))
        stack = tuple(Frame(frame.function, frame.file, line_of(objects, frame)) for frame in telling)
        with contextlib.suppress(Unreadable):
            return Sighting(self._target, stack, *self._time_since()) if stack else None
        return None


_readers: dict[Target, _ThreadReader | None] = {}


def watch_threads(targets: list[Target], seconds: float) -> Iterator[list[Sighting] | Operation]:
    """Yield the sightings of each round, for that long. The pauses are uneven, so as not to fall in step with a job."""
    for target in set(targets) - _readers.keys():
        yield Operation(OPERATION)
        _readers[target] = None
        with contextlib.suppress(Unreadable, interpreter.Unsupported, KeyError, OSError):
            _readers[target] = _ThreadReader(target)
    readers, until, spent_s = list(filter(None, map(_readers.get, targets))), time.monotonic() + seconds, 0.0
    while time.monotonic() < until:
        time.sleep(max(_USUAL_PAUSE_S, _PAUSE_PER_CPU_S * spent_s) * random.uniform(0.5, 1.5))
        yield Operation(OPERATION)
        began_s = time.process_time()
        sightings = list(filter(None, (reader.read() for reader in readers)))
        spent_s = time.process_time() - began_s
        yield sightings
