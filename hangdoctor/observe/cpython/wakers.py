"""Which threads could wake a waiter: those whose code can reach the awaited object and names a call that feeds it.

A queue or event has no holder, so this is the best evidence of which thread its waiter depends on.
"""

import contextlib
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from hangdoctor.knowledge.frames import waking_calls
from hangdoctor.knowledge.paths import is_library
from hangdoctor.observe.cpython import interpreter
from hangdoctor.observe.cpython.interpreter import PythonFrame, c_method, is_own_function, names_used, variables
from hangdoctor.observe.cpython.objects import C_METHODS, HEAP_TYPE, Objects
from hangdoctor.observe.cpython.state.classes import Classes
from hangdoctor.observe.memory.reader import Unreadable

_MOST_OBJECTS = 1500
_MOST_ITEMS = 64
_MOST_LIBRARY_HOPS = 3
_LEAVES = {"", "str", "int", "float", "bool", "bytes", "NoneType", "module", "code", "Logger", "Tensor", "Parameter"}
# An event loop leads to every timer and task.
_LOOP = ("EventLoop", "Loop")


class Awaited(NamedTuple):
    address: int
    woken_by: frozenset[str]
    """The methods that wake a waiter. A lock has none, since `with` releases it without naming a call."""


def awaited_object(objects: Objects, frames: list[PythonFrame]) -> Awaited | None:
    """Return the queue, event or future on which the job's own code has called a wait."""
    if not (below := interpreter.library_calls(frames)):
        return None
    called = below[0]
    with contextlib.suppress(Unreadable, IndexError):
        if calls := waking_calls(called.file, called.function):
            target = variables(objects, called)[0]
            # Only at a barrier does waiting wake the others.
            return Awaited(target, calls if objects.type_name(target) == "Barrier" else calls - {"wait"})
    return None


class _Walk:
    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.classes = Classes(objects)
        self.names: set[str] = set()
        self.seen: set[int] = set()
        self.pending: deque[tuple[int, int]] = deque()
        # Attributes and methods of the job's own objects, followed only once some code names them.
        self.unnamed: dict[str, list[int]] = {}

    def add(self, addresses: Iterable[int], hops: int = 0) -> None:
        self.pending.extend((address, hops) for address in addresses)

    def add_code(self, code: int, scope: int) -> None:
        names = names_used(self.objects, code)
        self.names |= names
        self.add([value for name, value in self.objects.named(scope).items() if name in names])
        for name in names:
            self.add(self.unnamed.pop(name, []))

    def _own_methods(self, kind: int) -> dict[str, int]:
        objects, methods = self.objects, dict[str, int]()
        for base in objects.items(objects.field(kind, "tp_mro"))[-2::-1]:
            with contextlib.suppress(Unreadable):
                members = objects.named(objects.field(base, "tp_dict"))
                functions = {name: value for name, value in members.items() if objects.type_name(value) == "function"}
                if functions and is_own_function(objects, next(iter(functions.values()))):
                    methods |= functions
        return methods

    def visit(self, address: int, hops: int) -> None:
        objects = self.objects
        kind = objects.type_name(address)
        if kind in _LEAVES or kind.endswith(_LOOP):
            return
        if kind in ("list", "tuple"):
            self.add(objects.items(address)[:_MOST_ITEMS], hops)
        elif kind == "set":
            self.add(objects.members(address)[:_MOST_ITEMS], hops)
        elif kind == "collections.deque":
            self.add(objects.queued(address)[:_MOST_ITEMS], hops)
        elif kind == "dict":
            self.add([value for _, value in objects.entries(address)[:_MOST_ITEMS]], hops)
        elif kind == "cell":
            self.add([objects.unboxed(address)], hops)
        elif kind in ("method", "functools.partial"):
            function, bound = objects.memory.words(address + objects.header, 2)
            self.add([function, bound])
            self.names.add(objects.text_field(objects.field(function, "function_code"), "code_name"))
        elif kind in C_METHODS:
            name, owner = c_method(objects, address)
            self.add([owner])
            self.names.add(name)
        elif kind == "function":
            if is_own_function(objects, address):
                self.add_code(objects.field(address, "function_code"), objects.field(address, "function_globals"))
                self.add([objects.field(address, "function_closure")])
        elif kind == "generator":
            self._visit_generator(address)
        elif kind in ("type", "ABCMeta"):
            self.add(self._own_methods(address).values())
        else:
            self._visit_instance(address, hops)

    def _visit_generator(self, address: int) -> None:
        """Follow the job's own generator, whose code runs in whichever thread asks for its next item."""
        frame = interpreter.frame_of(self.objects, address)
        if frame and not is_library(frame.file):
            self.add(variables(self.objects, frame))
            self.add_code(frame.code, self.objects.field(frame.address, "frame_globals"))

    def _slots(self, address: int) -> dict[str, int]:
        is_a_python_class = self.objects.type_of(address).flags & HEAP_TYPE
        return self.classes.attributes(address) if is_a_python_class else {}

    def _visit_instance(self, address: int, hops: int) -> None:
        attributes = self.objects.attributes(address) or self._slots(address)
        if not attributes:
            return
        if methods := self._own_methods(self.objects.field(address, "ob_type")):
            for name, value in (methods | attributes).items():
                if name in self.names or name in ("__call__", "__iter__", "__next__", "__enter__", "__exit__"):
                    self.add([value])
                else:
                    self.unnamed.setdefault(name, []).append(value)
        # Another thread's target and arguments are not this thread's.
        elif hops < _MOST_LIBRARY_HOPS and "_daemonic" not in attributes:
            self.add(attributes.values(), hops + 1)


def can_wake(objects: Objects, frames: list[PythonFrame], awaited: set[Awaited]) -> tuple[int, ...] | None:
    """Return the awaited objects that these frames could wake, or None if the search ended early and found none."""
    walk = _Walk(objects)
    for frame in frames:
        with contextlib.suppress(Unreadable, IndexError):
            if frame.file.endswith("threading.py"):
                # A Timer has not called its function yet.
                own = objects.attributes(variables(objects, frame)[0]) if frame.function == "run" else {}
                walk.add([own[name] for name in ("function", "args") if name in own])
            else:
                walk.add(variables(objects, frame))
                if not is_library(frame.file):
                    walk.add_code(frame.code, objects.field(frame.address, "frame_globals"))
    while walk.pending and len(walk.seen) < _MOST_OBJECTS:
        address, hops = walk.pending.popleft()
        if address not in walk.seen:
            walk.seen.add(address)
            with contextlib.suppress(Unreadable):
                walk.visit(address, hops)
    reached = [target for target in awaited if target.address in walk.seen]
    woken = {target.address for target in reached if not target.woken_by or target.woken_by & walk.names}
    return None if walk.pending and not woken else tuple(sorted(woken))
