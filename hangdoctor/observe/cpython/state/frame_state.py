"""All that a frame's loop can reach, as keyed digests: its variables, and whatever they lead to that its code names."""

import hashlib
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from hangdoctor.knowledge import library_state
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import FrameState, Part, iterator_name
from hangdoctor.observe.cpython.interpreter import (
    PythonFrame,
    frame_of,
    names_used,
    variable_slots,
)
from hangdoctor.observe.cpython.line_numbers import line_of
from hangdoctor.observe.cpython.state.classes import is_library_module
from hangdoctor.observe.cpython.state.contents import CHANGING, SCALARS, Contents, Target, fingerprint
from hangdoctor.observe.files.syntax import UsedNames
from hangdoctor.observe.memory.reader import Unreadable

_MOST_PARTS = 150
_MOST_FUNCTIONS = 200
_GENERATORS = ("generator", "coroutine", "async_generator")
_NEVER_IN_A_ROUND = frozenset({"__init__", "__post_init__", "__new__", "__del__", "__annotate_func__"})


class Source(NamedTuple):
    """Look-ups by file and line. A code object lists its names per function, and mixes `time` with `.time`."""

    of_line: Callable[[str, int], UsedNames | None]
    of_function: Callable[[str, int], UsedNames | None]


class Walk:
    """Attributes and methods of the job's own objects are followed only once some code that was reached names them."""

    def __init__(self, target: Target, source: Source, salt: bytes) -> None:
        self._source = source
        self._target, self._objects, self._salt = target, target.objects, salt
        self._contents = Contents(target, self._add_reached_code)
        self._parts: dict[str, Part] = {}
        self._names: set[str] = set()
        self._seen: set[object] = set()
        self._reached: set[int] = set()
        self._functions: list[str] = []
        # Each has the name of a part, the address of what holds it (0 for a local) and that of its value.
        self._pending: deque[tuple[str, int, int]] = deque()
        self._unnamed: dict[str, list[tuple[str, int, int]]] = {}
        self._code: deque[int] = deque()

    def read(self, depth: int, frame: PythonFrame) -> FrameState:
        objects, contents = self._objects, self._contents
        slots, compiled = variable_slots(objects, frame), names_used(objects, frame.code)
        used = self._source.of_line(frame.file, line_of(objects, frame) or 0)
        if used is None:
            contents.cannot_read("its source")
            used = UsedNames(frozenset({*slots, *compiled}), frozenset(compiled))
        for name, slot in slots.items():
            if address := objects.memory.word(slot) & ~3:
                # A comprehension gets its iterator as ".0".
                self._add_variable(name, address, name in used.variables or name == ".0")
        iterators = contents.iterators(frame, len(used.iterators))
        for line, (iterator, index) in zip(used.iterators, iterators, strict=False):
            content, opaque = contents.read(iterator)
            counts = index or library_state.counts_its_items(objects.type_name(iterator))
            self._record(iterator_name(line), fingerprint((content, index)), None, opaque or not counts)
        if len(iterators) < len(used.iterators):
            contents.cannot_read("the iterator of a `for`")
        # Python compiles `self.__x` with the name of the class in front.
        private = (name for name in compiled if "__" in name.strip("_"))
        scope = objects.field(frame.address, "frame_globals")
        self._use(used.variables - slots.keys(), used.attributes.union(private), scope)
        while self._pending or self._code:
            try:
                self._visit(*self._pending.popleft()) if self._pending else self._visit_code(self._code.popleft())
            except Unreadable:
                contents.cannot_read(CHANGING)
        if "pathlib" in contents.modules and self._names & library_state.UNSEEN_EFFECTS:
            contents.cannot_read("the files that it creates or moves")
        parts, parties = tuple(self._parts.values()), tuple(contents.parties)
        named = used.variables | used.attributes
        called = tuple(sorted({name for name in self._functions if name in named or name.startswith("__")}))
        return FrameState(depth, frame.function, parts, parties, contents.unread, called)

    def _add_variable(self, name: str, address: int, used: bool) -> None:
        value = self._objects.unboxed(address)
        if value and (used or self._objects.type_name(value) in SCALARS):
            self._pending.append((name, address if value != address else 0, value))
        elif value:
            self._record(name, value, value, opaque=True)

    def _record(self, name: str, content: int, place: int | None, opaque: bool, mutable: bool = True) -> None:
        digest = hashlib.blake2s(content.to_bytes(8, "little"), key=self._salt, digest_size=4).digest()
        self._parts.setdefault(name, Part(name, (int.from_bytes(digest, "little"),), place, opaque, mutable))

    def _use(self, variables: Collection[str], attributes: Collection[str], scope: int) -> None:
        shared = self._objects.named(scope)
        if library_state.LOOKUPS.intersection((*variables, *attributes)):
            self._contents.cannot_read("what it looks up by name")
        self._pending += ((name, scope, shared[name]) for name in sorted(variables) if name in shared)
        for name in sorted(attributes):
            self._names.add(name)
            self._pending += self._unnamed.pop(name, ())

    def _add_members(self, prefix: str, holder: int, members: dict[str, int]) -> None:
        """Queues the members that reached code has named, and keeps the others in case it does later."""
        for name, value in members.items():
            entry = f"{prefix}.{name}", holder, value
            (self._pending if name in self._names else self._unnamed.setdefault(name, [])).append(entry)

    def _visit(self, name: str, holder: int, value: int) -> None:
        objects, last = self._objects, name.rpartition(".")[2]
        if holder and (holder, last) in self._seen:
            return None
        self._seen.add((holder, last))
        if len(self._parts) >= _MOST_PARTS:
            return self._contents.cannot_read("the rest of its many variables")
        scalar = objects.type_name(value) in SCALARS
        kind = None if scalar else self._target.classes.of(value)
        if kind and kind.own and value not in self._seen:
            self._seen.add(value)
            self._contents.note_party(value, kind)
            self._add_reached_code(objects.field(value, "ob_type"))
            self._add_members(name, value, self._target.classes.attributes(value))
        if kind and kind.own and library_state.adds_no_state(kind.base, kind.inherited):
            return None
        if kind and kind.base == "property":
            self._functions.append("__get__")
        content, opaque = self._contents.read(value)
        if value not in self._reached or (kind and kind.base in _GENERATORS):
            place = (fingerprint((holder, last)) % 2**48 if holder else None) if scalar else value
            self._record(name, content, place, opaque, mutable=not scalar)
        return None

    def _add_reached_code(self, address: int) -> None:
        if address not in self._reached:
            self._reached.add(address)
            self._code.append(address)

    def _visit_code(self, address: int) -> None:
        objects = self._objects
        match objects.type_name(address):
            case "function":
                self._visit_function(address)
            case "module":
                self._visit_module(address)
            case "builtin_function_or_method" | "builtin_method":
                definition, module = objects.memory.words(address + objects.header, 2)
                scope = objects.memory.word(module + objects.header) if module else 0
                self._uses_library(self._module_name(scope), objects.memory.text(objects.memory.word(definition), 64))
            case name if name in _GENERATORS:
                if (frame := frame_of(objects, address)) and not is_library(frame.file):
                    self._add_code(frame.code, objects.field(frame.address, "frame_globals"))
            case _:
                self._visit_class(address)

    def _module_name(self, scope: int) -> str:
        """`__name__` is the first entry of a module's dict."""
        return next((self._objects.text(value) for _, value in self._objects.entries(scope)), "") if scope else ""

    def _uses_library(self, module: str, name: str) -> None:
        self._contents.modules.add(module.partition(".")[0])
        if not library_state.is_stateless(module, name):
            self._contents.cannot_read("the state of " + f"{module}.{name}".strip("."))

    def _visit_module(self, address: int) -> None:
        scope = self._objects.memory.word(address + self._objects.header)
        name = self._module_name(scope)
        if not is_library_module(name) or name in library_state.PARTLY_STATELESS_MODULES:
            self._add_members(name, scope, self._objects.named(scope))
        else:
            self._uses_library(name, "")

    def _visit_function(self, address: int) -> None:
        objects = self._objects
        code, scope = (objects.field(address, each) for each in ("function_code", "function_globals"))
        name = objects.text(objects.field(code, "code_name"))
        if is_library(objects.text(objects.field(code, "code_file"))):
            return self._uses_library(self._module_name(scope), name)
        self._add_code(code, scope)
        for field in ("closure", "defaults", "dict"):
            if held := objects.field(address, f"function_{field}"):
                self._pending.append((f"{name}.__{field}__", address, held))
        return None

    def _add_code(self, code: int, scope: int) -> None:
        objects, codes = self._objects, [code]
        file, line = objects.text(objects.field(code, "code_file")), code + objects.at["code_first_line"]
        used = self._source.of_function(file, objects.memory.integer(line))
        only_variables = used.variables - used.attributes if used else frozenset()
        for each in codes:
            self._functions.append(objects.text(objects.field(each, "code_name")))
            if len(self._functions) > _MOST_FUNCTIONS:
                return self._contents.cannot_read("the rest of the code that it calls")
            names = names_used(objects, each)
            self._use(names, names - only_variables, scope)
            constants = objects.items(objects.field(each, "code_constants"))
            codes += [inner for inner in constants if objects.type_name(inner) == "code"]
        return None

    def _visit_class(self, address: int) -> None:
        objects, classes = self._objects, self._target.classes
        kind = classes.at(address)
        if not kind.own and not library_state.has_no_state(kind.base, kind.inherited):
            self._uses_library(kind.module, objects.type_at(address).name.rpartition(".")[2])
        for each in kind.own:
            members = classes.members(each)
            self._add_members(objects.type_at(each).name, each, members)
            for name, member in members.items():
                # Python calls these without their being named.
                if name.startswith("__") and name not in _NEVER_IN_A_ROUND and self._is_own_function(member):
                    self._add_reached_code(member)

    def _is_own_function(self, address: int) -> bool:
        objects = self._objects
        return objects.type_name(address) == "function" and not is_library(
            objects.text(objects.field(objects.field(address, "function_code"), "code_file"))
        )
