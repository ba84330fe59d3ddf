"""Reads a job's step straight from its memory or sockets, in about a millisecond. A whole check takes hundreds."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

from hangdoctor.knowledge.names import WAITING
from hangdoctor.knowledge.paths import worth_reading
from hangdoctor.model import Frame, ProcessSample, StepSource
from hangdoctor.observe.cpython import interpreter, values
from hangdoctor.observe.cpython.interpreter import PythonFrame
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.tasks.coroutines import Coroutines
from hangdoctor.observe.cpython.tasks.futures import Futures
from hangdoctor.observe.cpython.tasks.registry import Registry
from hangdoctor.observe.linux.descriptors import Descriptors
from hangdoctor.observe.memory.reader import Memory, Unreadable, maps_of
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

WHAT = "the job's step"
# A cached name is stale once its object has been freed.
_READS_PER_CACHE = 60
_MOST_THREADS, _MOST_FRAMES = 8, 4
_LEAST_UNANSWERED_S = 1.0

_never_the_same = itertools.count(-1, -1)


class _Interpreter:
    def __init__(self, pid: int) -> None:
        self._memory, self._maps = Memory(pid), maps_of(pid)
        runtime = interpreter.find_runtime(self._memory, self._maps, procfs.link(f"/proc/{pid}/exe"))
        if runtime is None:
            raise interpreter.Unsupported("it is not Python")
        self._runtime, self._layout = runtime, interpreter.layout_for(runtime, self._maps)
        self._objects, self._reads = Objects(self._memory, self._layout), 0
        self._task_size = 0

    def fresh_objects(self) -> Objects:
        self._memory.forget()
        self._reads += 1
        if self._reads % _READS_PER_CACHE == 0:
            self._objects = Objects(self._memory, self._layout)
        return self._objects

    def threads(self) -> dict[int, int]:
        return interpreter.thread_states(self._objects, self._runtime)

    def frames(self, source: StepSource) -> list[PythonFrame]:
        if source.task is None:
            return interpreter.frames_of_thread(self._objects, self.threads().get(source.ident or 0, 0))
        self._task_size = self._task_size or Registry(self._objects, self._runtime, self._maps).task_size
        coroutine = Futures(self._objects, self._task_size).task(source.task).coroutine
        return Coroutines(self._objects).chain(coroutine).frames


@functools.lru_cache(maxsize=64)
def _interpreter(pid: int, started: int, program: str) -> _Interpreter | None:
    with contextlib.suppress(interpreter.Unsupported, Unreadable, OSError):
        return _Interpreter(pid)
    return None


def _interpreter_of(stat: procfs.Stat) -> _Interpreter | None:
    # After an exec the PID and the name may be the same, but the stack starts elsewhere, so that keys the cache.
    stack_start = procfs.read(f"/proc/{stat.pid}/stat").rpartition(")")[2].split()[25:26]
    # gVisor gives 0 for the start. The auxiliary vector has addresses on that stack.
    program = procfs.read(f"/proc/{stat.pid}/auxv") if stack_start == ["0"] else "".join(stack_start)
    return _interpreter(stat.pid, stat.started, program)


def _integers(objects: Objects, frame: PythonFrame) -> dict[str, int]:
    known = values.all_values(objects, [frame], (Frame(frame.function),))
    return {value.name: value.number for value in known if isinstance(value.number, int)}


def _counter(stat: procfs.Stat, source: StepSource) -> int | None:
    if (python := _interpreter_of(stat)) is None:
        return None
    objects = python.fresh_objects()
    for frame in python.frames(source)[source.depth : source.depth + 1]:
        if frame.function == source.function:
            local = objects.number(objects.unboxed(interpreter.variable(objects, frame, source.name)))
            return local if isinstance(local, int) else _integers(objects, frame).get(source.name)
    return None


@functools.lru_cache(maxsize=16)
def _collectives_reader(pid: int, started: int) -> Callable[[], int | None]:
    # Few jobs need these modules, and they would double this process's memory.
    from hangdoctor.observe.job.discovery import Member
    from hangdoctor.observe.probe.collectives import CollectivesProbe
    from hangdoctor.observe.probe.messages import Request
    from hangdoctor.observe.probe.process import ProcessProbe

    member, stat = Member(pid, started), procfs.stat(pid)
    probe = ProcessProbe(member)
    if stat:
        sample = probe.read_proc(stat, Request(member, 0, 0, True, frozenset(), None, b"", False, {}))
        probe.read_memory(Memory(pid), sample)
    rank = CollectivesProbe(probe)
    return lambda: rank.read(ProcessSample(), {})[0].completed_collectives if probe.runtime else None


def _oldest_request(pid: int) -> int:
    """Return a number that stays the same while one client waits for its answer, even if health probes get theirs."""
    sockets = [(file.inode or 0, file.socket) for file in Descriptors(pid).all() if file.socket]
    ports = {socket.local_port for _, socket in sockets if socket.state == "listening"} - {None}
    unanswered = [
        (socket.silent_s or 0, inode, socket.received)
        for inode, socket in sockets
        if socket.unanswered and socket.local_port in ports
    ]
    silent_s, *request = max(unanswered, default=(0, 0, 0))
    return hash(tuple(request)) if silent_s >= _LEAST_UNANSWERED_S else next(_never_the_same)


def _read(source: StepSource) -> int | None:
    if (stat := procfs.stat(source.pid)) is None or stat.ended:
        return None
    with contextlib.suppress(Unreadable, KeyError, OSError):
        if source.kind == "counter":
            return _counter(stat, source)
        return _oldest_request(stat.pid) if source.kind == "requests" else _collectives_reader(stat.pid, stat.started)()
    return None


def read_steps(sources: list[StepSource]) -> Iterator[int | Operation | None]:
    yield Operation(WHAT)
    yield from map(_read, sources)


def read_integers(pids: list[int]) -> Iterator[dict[tuple[int, str, str], int] | Operation]:
    """Yield each process's integers that might be its step, by process, function and name."""
    yield Operation(WHAT)
    for stat in filter(None, map(procfs.stat, pids)):
        if (python := _interpreter_of(stat)) is None:
            continue
        objects, integers = python.fresh_objects(), dict[tuple[int, str, str], int]()
        # The oldest threads are listed last.
        for state in list(python.threads().values())[-_MOST_THREADS:]:
            frames = interpreter.frames_of_thread(objects, state)
            own = [frames[depth] for depth in worth_reading([frame.file for frame in frames], _MOST_FRAMES)]
            for frame in (frame for frame in frames if frame in own or values.has_library_counter(frame)):
                with contextlib.suppress(Unreadable):
                    for name, number in _integers(objects, frame).items():
                        if not WAITING.search(name):
                            integers[stat.pid, frame.function, name] = number
        yield integers
