"""The locks that are held by code which no thread is running: a generator between items, or a task at an `await`."""

import contextlib
from collections.abc import Iterable, Iterator

from hangdoctor.observe.cpython.interpreter import PythonFrame, entered, stack_slots, variables
from hangdoctor.observe.cpython.objects import POINTER_BITS, Objects
from hangdoctor.observe.cpython.tasks.coroutines import Coroutines
from hangdoctor.observe.cpython.wrapped_locks import Wrappers
from hangdoctor.observe.memory.reader import Unreadable

# A `for` keeps its iterator on the value stack, above one or two slots for each block around it.
_MOST_SLOTS = 6


class Suspended:
    def __init__(self, objects: Objects) -> None:
        self._objects, self._wrappers, self._coroutines = objects, Wrappers(objects), Coroutines(objects)

    def locks_of(self, frames: Iterable[PythonFrame]) -> Iterator[int]:
        """Yield the plain locks that the `with` blocks of these frames hold."""
        for frame in frames:
            with contextlib.suppress(Unreadable):
                for target in entered(self._objects, frame):
                    yield from self._wrappers.locks_in(target)

    def locks_of_generators(self, frame: PythonFrame) -> Iterator[int]:
        """Yield the plain locks of the suspended generators that a frame iterates over, or has in a variable."""
        objects = self._objects
        with contextlib.suppress(Unreadable):
            iterated = [slot & POINTER_BITS for slot in stack_slots(objects, frame, _MOST_SLOTS)]
            for address in (*iterated, *variables(objects, frame)):
                if objects.type_name(address) == "generator" and not (chain := self._coroutines.chain(address)).running:
                    yield from self.locks_of(chain.frames)
