"""The numbers, flags, lengths and shapes that a rank's own code can reach, under names that other ranks share."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.knowledge.names import SECRET
from hangdoctor.knowledge.variables import PER_RANK, library_objects
from hangdoctor.model.variables import MODULE, Use, Variable
from hangdoctor.observe.cpython import modules
from hangdoctor.observe.cpython.interpreter import PythonFrame
from hangdoctor.observe.cpython.state.classes import is_library_module
from hangdoctor.observe.cpython.variables import own_modules
from hangdoctor.observe.cpython.variables.members import DICTS, SEQUENCES, Measured, Members
from hangdoctor.observe.files.flows import ATTRIBUTE, MOST_DISTANCE, Flows, Symbol
from hangdoctor.observe.memory.reader import Unreadable

_MOST_OBJECTS = 1200
_MOST_DEPTH = 5
_MOST_LISTED = 12
_NOT_DATA = ("method", "builtin_function_or_method", "property", "staticmethod", "classmethod")


class Starts(NamedTuple):
    frames: list[PythonFrame]
    called: list[PythonFrame]
    """The framework's method that the job has called, such as fit(). Its `self` leads to the model and callbacks."""
    scopes: list[int]
    """The globals of the job's modules."""


class _Root(NamedTuple):
    function: str
    file: str
    line: int
    name: str


class _Path(NamedTuple):
    root: _Root
    name: str
    symbol: Symbol
    address: int
    depth: int = 0
    owners_uses: tuple[Use, ...] = ()
    """The decisions that depend on the objects on the way to it."""


class Walk:
    """Goes from a rank's locals and globals through the members that the source or variables.toml names."""

    def __init__(self, members: Members, flows: Flows) -> None:
        self._members, self._objects, self._flows = members, members.objects, flows
        known = library_objects()
        self._settings = known.settings | known.batch_counts
        self._names = flows.names | known.passages | self._settings
        self._inner: dict[int, list[tuple[str, Symbol | None, int]]] = {}
        self._measured: dict[int, Measured] = {}

    def _roots(self, starts: Starts) -> Iterator[_Path]:
        for frame in (*starts.frames, *starts.called):
            line = self._objects.int_field(frame.code, "code_first_line")
            held = self._members.of_frame(frame)
            for name in held.keys() & {"self"} if frame in starts.called else held:
                root = _Root(frame.function, os.path.basename(frame.file), line, name)
                yield _Path(root, name, self._flows.local(frame.function, name), held[name])
        for scope in starts.scopes:
            variables = self._objects.named(scope)
            file = own_modules.short_file(self._objects, scope)
            for name in variables.keys() & self._names:
                root = _Root(MODULE, file, 0, name)
                yield _Path(root, name, Symbol(MODULE, name), variables[name])

    def read(self, starts: Starts) -> dict[Variable, Measured]:
        """Return each variable, with no holdings yet. The nearest to a local or a global come first."""
        pending = deque(sorted(self._roots(starts)))
        found: dict[Variable, Measured] = {}
        # One rank may hold an object under two names where another holds two objects, so each root is walked anew.
        entered: set[tuple[_Root, int]] = set()
        for _ in range(_MOST_OBJECTS):
            if not pending:
                break
            path = pending.popleft()
            with contextlib.suppress(Unreadable):
                if self._is_left_out(path):
                    continue
                if path.address not in self._measured:
                    self._measured[path.address] = self._members.measured(path.address)
                measured = self._measured[path.address]
                found[self._variable(path, measured)] = measured
                has_members = measured.measure not in ("value", "shape") and path.depth < _MOST_DEPTH
                if has_members and (path.root, path.address) not in entered:
                    entered.add((path.root, path.address))
                    pending += self._below(path)
        return found

    def _is_left_out(self, path: _Path) -> bool:
        name, kind = path.symbol.name, self._objects.type_name(path.address)
        if name.startswith("__") or not kind or kind in _NOT_DATA:
            return True
        if kind == "function":
            return not self._is_an_own_closure(path.address)
        if kind == "module" or self._members.is_class(path.address):
            return path.depth > 1 or self._is_a_librarys(path.address, kind)
        return bool(SECRET.search(name) or PER_RANK.search(name))

    def _is_an_own_closure(self, function: int) -> bool:
        if not self._objects.field(function, "function_closure"):
            return False
        return own_modules.is_own(self._objects, self._objects.field(function, "function_globals"))

    def _is_a_librarys(self, address: int, kind: str) -> bool:
        if kind == "module":
            return not own_modules.is_own(self._objects, modules.globals_of(self._objects, address))
        module = self._objects.text(self._members.classes.members(address).get("__module__", 0))
        return not module or is_library_module(module)

    def _variable(self, path: _Path, measured: Measured) -> Variable:
        uses = self._flows.uses(path.symbol)
        # A loop over an object runs for as long as something inside it is.
        if measured.measure in ("length", "batches") or path.symbol.name in self._settings:
            uses += path.owners_uses
        root = path.root
        return Variable(path.name, root.function, root.file, root.line, self._flows.change(path.symbol), uses)

    def _below(self, path: _Path) -> Iterator[_Path]:
        if path.address not in self._inner:
            self._inner[path.address] = list(self._steps(path.address))
        nearer = (use for use in (*self._flows.uses(path.symbol), *path.owners_uses) if use.distance < MOST_DISTANCE)
        uses = tuple(Use(use.file, use.line, use.distance + 1) for use in nearer)[:_MOST_LISTED]
        for step, symbol, address in self._inner[path.address]:
            yield _Path(path.root, path.name + step, symbol or path.symbol, address, path.depth + 1, uses)

    def _steps(self, address: int) -> Iterator[tuple[str, Symbol | None, int]]:
        """Yield how each member is written after its owner, its symbol unless it has an index, and its address."""
        objects, members, kind = self._objects, self._members, self._objects.type_name(address)
        if kind == "function":
            function = objects.text_field(objects.field(address, "function_code"), "code_name")
            for name, value in members.closure(address).items():
                yield f".<closure>.{name}", self._flows.local(function, name), value
            return
        if kind in SEQUENCES:
            items = objects.items(address) if objects.length(address) <= _MOST_LISTED else ()
            for index, item in enumerate(items):
                if objects.type_name(item) != "str" and members.scalar(item) is None:
                    yield f"[{index}]", None, item
            return
        if members.is_dict(address):
            for key, value in objects.named(address).items():
                if key in self._names:
                    yield f"[{key!r}]", Symbol(ATTRIBUTE, key), value
        if kind in DICTS:
            return
        for name, value in members.attributes(address).items():
            # A property, such as Lightning's `hparams`, mostly gives the attribute that has an underscore before it.
            named = name if name in self._names else name.removeprefix("_")
            if named in self._names:
                yield f".{name}", Symbol(ATTRIBUTE, named), members.unwrapped(value)
            elif kind in ("Sequential", "ModuleList") and name.isdecimal() and int(name) < _MOST_LISTED:
                yield f"[{name}]", None, value
