"""All that a frame's loop can reach, as keyed digests: its variables, and whatever they lead to that its code names."""

import functools
import hashlib
import math
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from hangdoctor.knowledge import library_state
from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import FrameState, Part, iterator_name
from hangdoctor.observe.cpython import interpreter
from hangdoctor.observe.cpython.interpreter import PythonFrame, is_own_function, names_used
from hangdoctor.observe.cpython.line_numbers import line_of
from hangdoctor.observe.cpython.state.classes import is_library_module
from hangdoctor.observe.cpython.state.contents import CHANGING, GENERATORS, SCALARS, Contents, Target, fingerprint
from hangdoctor.observe.files.syntax import UsedNames
from hangdoctor.observe.memory.reader import Unreadable

_MOST_PARTS = 150
_MOST_FUNCTIONS = 200
# A longer text counts against what a frame may read of buffers, so its digest depends on what was read before it.
_SHORT_TEXT = 64
_NEVER_IN_AN_ITERATION = frozenset({"__init__", "__post_init__", "__new__", "__del__", "__annotate_func__"})


class Source(NamedTuple):
    """Look-ups by file and line. A code object lists its names per function, and mixes `time` with `.time`."""

    of_line: Callable[[str, int], UsedNames | None]
    of_function: Callable[[str, int], UsedNames | None]


class Walk:
    """Reads one frame. Members of the job's own objects are followed only once some reached code names them."""

    def __init__(self, target: Target, source: Source, salt: bytes, until: float = math.inf) -> None:
        """`until`, on this thread's CPU clock, is when `read` leaves the rest unread."""
        self._source, self._until = source, until
        self._target, self._objects, self._salt = target, target.objects, salt
        self._contents = Contents(target, self._add_reached_code)
        self._parts: dict[str, Part] = {}
        self._names: set[str] = set()
        self._seen: set[object] = set()
        self._reached: set[int] = set()
        self._functions: list[str] = []
        # An entry has a part's name, the address of its holder (0 for a local) and the address of its value.
        self._pending: deque[tuple[str, int, int]] = deque()
        self._unnamed: dict[str, list[tuple[str, int, int]]] = {}
        self._code: deque[int] = deque()
        self._globals = functools.cache(self._objects.named)
        self._is_hurried = False

    def read(self, depth: int, frame: PythonFrame) -> FrameState:
        objects, contents = self._objects, self._contents
        slots, compiled = interpreter.variable_slots(objects, frame), names_used(objects, frame.code)
        used = self._source.of_line(frame.file, line_of(objects, frame) or 0)
        if used is None:
            contents.cannot_read("its source")
            used = UsedNames(frozenset({*slots, *compiled}), frozenset(compiled))
        for name, slot in slots.items():
            if address := objects.reference(slot):
                # A comprehension gets its iterator as ".0".
                self._add_variable(name, address, name in used.variables or name == ".0")
        if not self._is_hurried:
            self._add_iterators(frame, used)
        # Python compiles `self.__x` with the name of the class in front.
        private = (name for name in compiled if "__" in name.strip("_"))
        scope = objects.field(frame.address, "frame_globals")
        self._use(used.variables - slots.keys(), used.attributes.union(private), scope)
        self._visit_all()
        if "pathlib" in contents.modules and self._names & library_state.UNSEEN_EFFECTS:
            contents.cannot_read("the files that it creates or moves")
        parts, parties = tuple(self._parts.values()), tuple(contents.parties)
        named = used.variables | used.attributes
        called = tuple(sorted({name for name in self._functions if name in named or name.startswith("__")}))
        return FrameState(depth, frame.function, parts, parties, contents.unread, called)

    def read_hurriedly(self, depth: int, frame: PythonFrame) -> FrameState:
        """Return only the numbers and short texts that the frame names, with the digests that `read` gives them.

        They may be locals, globals or attributes of the job's own objects. No container is entered, and no function.
        """
        self._is_hurried = True
        parts = self.read(depth, frame).parts
        return FrameState(depth, frame.function, parts, unread="the rest of its many variables", hurried=True)

    def skim(self, depth: int, frame: PythonFrame) -> FrameState:
        """Return only the frame's numbers and texts. They can show that it advances, but never that it does not."""
        objects = self._objects
        for name, slot in interpreter.variable_slots(objects, frame).items():
            address = objects.reference(slot)
            if address and objects.type_name(objects.unboxed(address)) in SCALARS:
                self._add_variable(name, address, used=True)
        self._visit_all()
        return FrameState(depth, frame.function, tuple(self._parts.values()), unread="the rest of its many variables")

    def _add_iterators(self, frame: PythonFrame, used: UsedNames) -> None:
        iterators = self._contents.iterators(frame, len(used.iterators))
        for line, (iterator, index) in zip(used.iterators, iterators, strict=False):
            content, opaque = self._contents.read(iterator)
            counts = index or library_state.counts_its_items(self._objects.type_name(iterator))
            self._record(iterator_name(line), fingerprint((content, index)), None, opaque or not counts)
        if len(iterators) < len(used.iterators):
            self._contents.cannot_read("the iterator of a `for`")

    def _visit_all(self) -> None:
        while self._pending or self._code:
            if time.thread_time() > self._until:
                self._contents.cannot_read("the rest of its many variables")
                return
            try:
                if self._pending:
                    self._visit(*self._pending.popleft())
                else:
                    self._visit_code(self._code.popleft())
            except Unreadable:
                self._contents.cannot_read(CHANGING)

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
        shared = self._globals(scope)
        if library_state.LOOKUPS.intersection((*variables, *attributes)):
            self._contents.cannot_read("what it looks up by name")
        self._pending += ((name, scope, shared[name]) for name in sorted(variables) if name in shared)
        for name in sorted(attributes):
            self._names.add(name)
            self._pending += self._unnamed.pop(name, ())

    def _add_members(self, prefix: str, holder: int, members: dict[str, int]) -> None:
        """Queue the members that reached code has named, and keep the others in case later code names them."""
        for name, value in members.items():
            queue = self._pending if name in self._names else self._unnamed.setdefault(name, [])
            queue.append((f"{prefix}.{name}", holder, value))

    def _visit(self, name: str, holder: int, value: int) -> None:
        member = holder, name.rpartition(".")[2]
        if holder and member in self._seen:
            return
        self._seen.add(member)
        if len(self._parts) >= _MOST_PARTS:
            self._contents.cannot_read("the rest of its many variables")
        elif self._objects.type_name(value) in SCALARS:
            # A scalar is replaced whenever it changes, so its place is the member that holds it.
            self._visit_scalar(name, fingerprint(member) % 2**48 if holder else None, value)
        else:
            self._visit_object(name, value)

    def _visit_scalar(self, name: str, place: int | None, value: int) -> None:
        is_text = self._objects.type_name(value) in ("str", "bytes")
        if self._is_hurried and is_text and self._objects.length(value) > _SHORT_TEXT:
            return
        content, opaque = self._contents.read(value)
        if value not in self._reached:
            self._record(name, content, place, opaque, mutable=False)

    def _visit_object(self, name: str, value: int) -> None:
        kind = self._target.classes.of(value)
        if kind.own and value not in self._seen:
            self._seen.add(value)
            self._contents.note_party(value, kind)
            self._add_reached_code(self._objects.field(value, "ob_type"))
            self._add_members(name, value, self._target.classes.attributes(value))
        if self._is_hurried or (kind.own and library_state.adds_no_state(kind.base, kind.inherited)):
            return
        if kind.base == "property":
            self._functions.append("__get__")
        content, opaque = self._contents.read(value)
        if value not in self._reached or kind.base in GENERATORS:
            self._record(name, content, value, opaque)

    def _add_reached_code(self, address: int) -> None:
        if address not in self._reached and not self._is_hurried:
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
                function, module = interpreter.c_method(objects, address)
                scope = objects.memory.word(module + objects.header) if module else 0
                self._uses_library(self._module_name(scope), function)
            case name if name in GENERATORS:
                if (frame := interpreter.frame_of(objects, address)) and not is_library(frame.file):
                    self._add_code(frame.code, objects.field(frame.address, "frame_globals"))
            case _:
                self._visit_class(address)

    def _module_name(self, scope: int) -> str:
        """Return `__name__`, which is the first entry of a module's dict."""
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
        code, scope = objects.field(address, "function_code"), objects.field(address, "function_globals")
        name = objects.text_field(code, "code_name")
        if is_library(objects.text_field(code, "code_file")):
            self._uses_library(self._module_name(scope), name)
            return
        self._add_code(code, scope)
        for field in ("closure", "defaults", "dict"):
            if held := objects.field(address, f"function_{field}"):
                self._pending.append((f"{name}.__{field}__", address, held))

    def _add_code(self, outermost: int, scope: int) -> None:
        objects, codes = self._objects, [outermost]
        file, line = objects.text_field(outermost, "code_file"), objects.int_field(outermost, "code_first_line")
        used = self._source.of_function(file, line)
        only_variables = used.variables - used.attributes if used else frozenset()
        for code in codes:
            self._functions.append(objects.text_field(code, "code_name"))
            if len(self._functions) > _MOST_FUNCTIONS:
                self._contents.cannot_read("the rest of the code that it calls")
                return
            names = names_used(objects, code)
            self._use(names, names - only_variables, scope)
            constants = objects.items(objects.field(code, "code_constants"))
            codes += [inner for inner in constants if objects.type_name(inner) == "code"]

    def _visit_class(self, address: int) -> None:
        objects, classes = self._objects, self._target.classes
        kind = classes.at(address)
        if not kind.own and not library_state.has_no_state(kind.base, kind.inherited):
            self._uses_library(kind.module, objects.type_at(address).name.rpartition(".")[2])
        for own_class in kind.own:
            members = classes.members(own_class)
            self._add_members(objects.type_at(own_class).name, own_class, members)
            for name, member in members.items():
                # Python calls special methods without their being named.
                if name.startswith("__") and name not in _NEVER_IN_AN_ITERATION and is_own_function(objects, member):
                    self._add_reached_code(member)
