"""The frames of a suspended coroutine, and of those that it awaits."""

from typing import NamedTuple

from hangdoctor.model import Frame
from hangdoctor.observe.cpython.interpreter import PythonFrame, instruction_of, stack_start
from hangdoctor.observe.cpython.line_numbers import line_at
from hangdoctor.observe.cpython.objects import POINTER_BITS, Objects

COROUTINES = ("coroutine", "generator", "async_generator")
# A wrapper has the coroutine or generator that it drives as its first field.
_WRAPPERS = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper", "anext_awaitable")
_MOST_FRAMES = 200


class Chain(NamedTuple):
    frames: list[PythonFrame]
    """Outermost first. A running coroutine has only the first, since the others are on its thread's stack."""
    places: tuple[Frame, ...]
    running: bool


def is_coroutine(kind: str) -> bool:
    """Return whether a type's name is a coroutine's. Cython's have names such as _cython_3_2_8.coroutine."""
    return kind.rpartition(".")[2] in COROUTINES


def _is_a_wrapper(kind: str) -> bool:
    return kind.rpartition(".")[2] in _WRAPPERS


class Coroutines:
    """Reads chains of coroutines. Thousands of tasks share a few places, so each place is worked out once."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._places: dict[tuple[int, int], Frame] = {}

    def _state(self, coroutine: int, frame: int) -> int:
        """Return a number below 0 if the coroutine is suspended or new, 0 if it runs, and above 0 if it has ended."""
        objects = self._objects
        holder = frame if objects.minor == 10 else coroutine
        return objects.int_field(holder, "generator_state", 1) - objects.layout["state_running"]

    def _awaited_by(self, frame: PythonFrame) -> int:
        """Return what a suspended frame awaits, which is on top of its value stack."""
        objects, start = self._objects, stack_start(self._objects, frame)
        if 10 <= objects.minor < 14:
            base = start if objects.minor == 10 else frame.address + objects.layout["frame_locals"]
            top = base + 8 * objects.int_field(frame.address, "frame_top")
        else:
            top = objects.field(frame.address, "frame_top")
        # From 3.15 the slot of an iterator's index lies above the awaited object.
        top -= 16 if objects.minor >= 15 else 8
        return objects.reference(top) if top >= start else 0

    def _inside_cython(self, coroutine: int) -> int:
        """Return what a Cython coroutine awaits. It has no frame, but has that in a field (Cython 3.2, Coroutine.c)."""
        kinds = ((field, self._objects.type_name(field)) for field in self._objects.fields(coroutine))
        return next((field for field, kind in kinds if is_coroutine(kind) or _is_a_wrapper(kind)), 0)

    def _frame(self, address: int) -> tuple[PythonFrame, Frame]:
        objects = self._objects
        code = objects.field(address, "frame_code") & POINTER_BITS
        key = code, instruction_of(objects, PythonFrame(address, code, "", ""))
        if key not in self._places:
            file, function = objects.text_field(code, "code_file"), objects.text_field(code, "code_name")
            self._places[key] = Frame(function, file, line_at(objects, code, max(key[1], 0)))
        place = self._places[key]
        return PythonFrame(address, code, place.file or "", place.function), place

    def chain(self, coroutine: int) -> Chain:
        objects, frames, places, state = self._objects, list[PythonFrame](), list[Frame](), -1
        for _ in range(_MOST_FRAMES):
            kind = objects.type_name(coroutine)
            if kind in COROUTINES:
                address = coroutine + objects.layout["generator_frame"]
                address = address if objects.minor >= 11 else objects.memory.word(address)
                if not address or (state := self._state(coroutine, address)) > 0:
                    break
                frame, place = self._frame(address)
                frames.append(frame)
                places.append(place)
                coroutine = self._awaited_by(frame) if state else 0
            elif _is_a_wrapper(kind):
                coroutine = objects.memory.word(coroutine + objects.header)
            elif is_coroutine(kind):
                coroutine = self._inside_cython(coroutine)
            else:
                break
        return Chain(frames, tuple(places), state == 0)
