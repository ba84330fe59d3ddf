"""The fields of asyncio's futures and tasks. No header declares them; this follows _asynciomodule.c, 3.8 to 3.15."""

from itertools import islice
from typing import NamedTuple

from hangdoctor.model import Frame
from hangdoctor.observe.cpython.exceptions import traceback_frames
from hangdoctor.observe.cpython.interpreter import PythonFrame
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.cpython.tasks.coroutines import is_coroutine
from hangdoctor.observe.memory.reader import Unreadable

# The first words of every C future.
_LOOP, _FIRST_CALLBACK, _EXCEPTION = 0, 1, 4
_FINISHED = 2
_MOST_FRAMES = 200
_MOST_EXCEPTION_FIELDS = 6


class TaskFields(NamedTuple):
    loop: int
    awaited: int
    coroutine: int
    name: str
    exception: int
    """The exception that ended the task, if nobody has retrieved it."""


class Failed(NamedTuple):
    exception: str
    frames: list[PythonFrame]
    """The traceback's frames, outermost first."""
    places: tuple[Frame, ...]


class Futures:
    def __init__(self, objects: Objects, task_size: int) -> None:
        self._objects, self._words = objects, (task_size - objects.header) // 8
        self._coroutine_at: int | None = None

    def _is_in_c(self, future: int) -> bool:
        """Return whether the task is the one written in C, which nest_asyncio replaces with the Python one."""
        return self._objects.type_of(future).size >= self._objects.header + 8 * self._words

    def _name(self, address: int) -> str:
        """Return a task's name. From 3.12 a task keeps only its number until it is asked for its name."""
        number = self._objects.number(address)
        return self._objects.text(address) if number is None else f"Task-{number}"

    def task(self, address: int) -> TaskFields:
        objects = self._objects
        if not self._is_in_c(address):
            own = objects.attributes(address)
            exception = own.get("_exception", 0) if objects.number(own.get("_Future__log_traceback", 0)) else 0
            loop, awaited, coroutine = (own.get(name, 0) for name in ("_loop", "_fut_waiter", "_coro"))
            return TaskFields(loop, awaited, coroutine, self._name(own.get("_name", 0)), exception)
        words = objects.memory.words(address + objects.header, self._words)
        # The awaited future, the coroutine and the name lie side by side, wherever that is.
        if self._coroutine_at is None:
            for index in range(self._words - 2, _EXCEPTION, -1):
                if is_coroutine(objects.type_name(words[index])):
                    self._coroutine_at = index
                    break
        if self._coroutine_at is None:
            raise Unreadable(address)
        awaited, coroutine, name = words[self._coroutine_at - 1 : self._coroutine_at + 2]
        exception = words[_EXCEPTION] if words[_EXCEPTION] and self._is_unretrieved(words) else 0
        return TaskFields(words[_LOOP], awaited, coroutine, self._name(name), exception)

    def _is_unretrieved(self, words: tuple[int, ...]) -> bool:
        """Return the flag for logging the exception. It follows the state, the first field that is no pointer."""
        state = next((word for word in words if word & 0xFFFFFFFF == _FINISHED), 0)
        return bool(state >> (48 if self._objects.minor >= 14 else 32) & 1)

    def is_pooled(self, future: int) -> bool:
        """Return whether the object is a future of concurrent.futures."""
        return self._objects.type_name(future) == "Future" and self._objects.follow(future, "_condition") is not None

    def first_callback(self, future: int) -> int:
        """Return the first of the callbacks that run when a future is done, or 0."""
        objects = self._objects
        if objects.type_name(future) not in ("_asyncio.Future", "_asyncio.Task"):
            return 0
        return objects.memory.word(future + objects.header + 8 * _FIRST_CALLBACK)

    def in_first_callback(self, future: int) -> list[int]:
        """Return the futures in the first callback's closure, where shield() and wrap_future() leave the tied one."""
        objects, callback = self._objects, self.first_callback(future)
        cells = objects.field(callback, "function_closure") if objects.type_name(callback) == "function" else 0
        held = map(objects.unboxed, objects.items(cells)) if cells else ()
        return [address for address in held if objects.type_name(address).endswith(("Future", "Task"))]

    def failure(self, task: int, exception: int) -> Failed:
        """Return a task's exception and traceback. From 3.11 the future keeps the two apart."""
        objects, frames, places = self._objects, list[PythonFrame](), list[Frame]()
        apart = objects.follow(task, "_exception_tb") or objects.memory.word(task + objects.header + 8 * _EXCEPTION + 8)
        candidates = apart, *objects.memory.words(exception + objects.header, _MOST_EXCEPTION_FIELDS)
        link = next((field for field in candidates if objects.type_name(field) == "traceback"), 0)
        for frame, place in islice(traceback_frames(objects, link), _MOST_FRAMES):
            frames.append(frame)
            places.append(place)
        return Failed(objects.type_name(exception), frames, tuple(places))
