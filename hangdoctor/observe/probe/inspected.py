"""A Python process whose variables are read after its samples were taken."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from hangdoctor.model.variables import WantedThread
from hangdoctor.observe.cpython import interpreter
from hangdoctor.observe.cpython.interpreter import PythonFrame, Runtime
from hangdoctor.observe.cpython.objects import Layout, Objects
from hangdoctor.observe.cpython.tasks.coroutines import Coroutines, is_coroutine
from hangdoctor.observe.cpython.variables.members import Members
from hangdoctor.observe.cpython.variables.steady import read_steadily
from hangdoctor.observe.memory.reader import Memory, Unreadable, maps_of
from hangdoctor.observe.probe.origins import Origins
from hangdoctor.system import procfs

K = TypeVar("K")
V = TypeVar("V")


class Inspected:
    def __init__(self, pid: int, task: int, runtime: Runtime, layout: Layout) -> None:
        self.pid, self.runtime, self._task, self._layout = pid, runtime, task, layout
        self._origins = Origins(pid)

    def members(self) -> Members:
        return Members(Objects(Memory(self._task), self._layout))

    def read_steadily(self, read: Callable[[Members], dict[K, V]]) -> dict[K, V]:
        return read_steadily(self._task, self._layout, read)

    def _stack(self, objects: Objects, state: int) -> list[PythonFrame]:
        return [self._origins.located(objects, frame) for frame in interpreter.frames_of_thread(objects, state)]

    def stacks(self, members: Members) -> Iterator[list[PythonFrame]]:
        """Yield each thread's frames, outermost first. The interpreter lists its oldest thread last."""
        for state in reversed(interpreter.thread_states(members.objects, self.runtime).values()):
            yield self._stack(members.objects, state)

    def frames_of(self, members: Members, wanted: WantedThread) -> list[PythonFrame]:
        """Return the frames of a thread or a task, outermost first."""
        objects = members.objects
        if wanted.task:
            held = (*objects.fields(wanted.task), *objects.attributes(wanted.task).values())
            coroutine = next((field for field in held if is_coroutine(objects.type_name(field))), 0)
            if not (chain := Coroutines(objects).chain(coroutine)).running:
                return chain.frames
        state = interpreter.thread_states(objects, self.runtime).get(wanted.ident)
        return self._stack(objects, state)[-wanted.frames :] if state else []


def inspected(pid: int) -> Inspected | None:
    """Return the process, or None if it is no Python that can be read."""
    with contextlib.suppress(Unreadable, interpreter.Unsupported, OSError):
        task = procfs.live_task(pid)
        maps = maps_of(task)
        if runtime := interpreter.find_runtime(Memory(task), maps, procfs.link(f"/proc/{task}/exe")):
            return Inspected(pid, task, runtime, interpreter.layout_for(runtime, maps))
    return None
