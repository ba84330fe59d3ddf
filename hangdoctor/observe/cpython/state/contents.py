"""A hash of all that an object contains, which is the same for equal contents wherever they lie in memory."""

import contextlib
import hashlib
import zlib
from collections.abc import Callable, Iterable
from itertools import chain, pairwise
from typing import NamedTuple

from hangdoctor.knowledge import library_state
from hangdoctor.model import OpenFile, Party
from hangdoctor.observe.cpython.interpreter import PythonFrame, frame_of, instruction_of, stack_slots, variables
from hangdoctor.observe.cpython.objects import C_METHODS, MOST_ITEMS, POINTER_BITS, Objects
from hangdoctor.observe.cpython.state import buffers
from hangdoctor.observe.cpython.state.classes import Class, Classes
from hangdoctor.observe.cpython.state.shared_memory import SharedMemory, is_shared_memory
from hangdoctor.observe.memory.reader import PAGE, Mapping, Maps, Unreadable

SCALARS = frozenset({"NoneType", "bool", "int", "float", "complex", "str", "bytes"})
GENERATORS = ("generator", "coroutine", "async_generator")
CHANGING = "an object that was being replaced"
_TOO_MANY = "the rest of its many objects"
_MOST_OBJECTS = 4000
_MOST_OBJECTS_IN_ONE = 2500
_MOST_OBJECTS_IN_OPAQUE = 120
_MOST_BUFFER_BYTES = 8 << 20
# From here on a CRC takes over, which is several times as fast and as wide as the digests that are stored.
_LONG_BYTES = 1024
_MOST_NESTING = 24
_MOST_FIELDS = 512
_STACK_SLOTS = 12
_IS_A_TYPE = 1 << 31
# Reading any mapping but these and shared memory could wait for a file system, or enter a driver.
_PRIVATE_MEMORY = ("[heap]", "[stack]", "[anon:", "/dev/zero")


class Target(NamedTuple):
    """One process, as the readers of its state need it."""

    objects: Objects
    classes: Classes
    maps: Maps
    descriptor: Callable[[int], OpenFile | None]
    offset: Callable[[int], int | None]


def fingerprint(content: object) -> int:
    """Return a hash that, unlike hash(), is the same in every probe, so that a watchdog can compare its checks."""
    data = content if isinstance(content, bytes) else repr(content).encode()
    if len(data) > _LONG_BYTES:
        return zlib.crc32(data)
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


class Contents:
    """Hashes the objects of one frame. Functions, classes and modules are not hashed, but passed to `reached`."""

    def __init__(self, target: Target, reached: Callable[[int], None]) -> None:
        self._target, self._objects, self._memory = target, target.objects, target.objects.memory
        self._reached = reached
        self._hashes: dict[int, tuple[int, bool]] = {}
        self._visits = self._limit = self._nesting = self._bytes = 0
        self._opaque = self._in_opaque = False
        self.unread: str | None = None
        self.parties: dict[Party, None] = {}
        self.modules: set[str] = set()

    def read(self, address: int) -> tuple[int, bool]:
        """Return an object's hash, and whether an opaque object went into the hash."""
        self._opaque, self._limit = False, min(self._visits + _MOST_OBJECTS_IN_ONE, _MOST_OBJECTS)
        return self._hash(address), self._opaque

    def cannot_read(self, what: str) -> None:
        self.unread = self.unread or what

    def _hash(self, address: int) -> int:
        if address in self._hashes:
            hashed, opaque = self._hashes[address]
            self._opaque |= opaque
            return hashed
        self._visits += 1
        self._hashes[address] = 0, False  # a placeholder, in case the object contains itself
        outer, self._opaque = self._opaque, False
        self._nesting += 1
        try:
            hashed = fingerprint(self._content(address))
        except Unreadable:
            hashed = 0
            self.cannot_read(CHANGING)
        self._nesting -= 1
        self._hashes[address] = hashed, self._opaque
        self._opaque |= outer
        return hashed

    def _all(self, addresses: Iterable[int]) -> tuple[int, ...]:
        hashes = []
        for address in addresses:
            if self._visits >= self._limit or self._nesting > _MOST_NESTING:
                self.cannot_read(_TOO_MANY)
                break
            hashes.append(self._hash(address) if address else 0)
        return tuple(hashes)

    def _content(self, address: int) -> object:
        info = self._objects.type_of(address)
        if info.name in SCALARS:
            return info.name, self._buffer(address, info.name)
        if info.flags & _IS_A_TYPE or info.name in ("function", "module"):
            if not self._in_opaque:
                self._reached(address)
            return info.name
        kind = self._target.classes.of(address)
        if kind.own and not self._in_opaque:
            self._reached(self._objects.field(address, "ob_type"))
        if self.note_party(address, kind) and not kind.own:
            return info.name
        if library_state.has_no_state(kind.base, kind.inherited):
            return info.name
        self.modules.update(name.partition(".")[0] for name in kind.inherited)
        if library_state.is_transparent(kind.base, kind.inherited):
            return info.name, self._native(address, kind), self._all(self._target.classes.attributes(address).values())
        return self._opaque_content(address, kind, info.name)

    def _opaque_content(self, address: int, kind: Class, name: str) -> object:
        """Return a little of an object that is not understood, because a change there still shows activity."""
        self.cannot_read(f"a {name.rpartition('.')[2]} object")
        limit, inside = self._limit, self._in_opaque
        self._limit, self._in_opaque = min(limit, self._visits + _MOST_OBJECTS_IN_OPAQUE), True
        try:
            size = min(kind.base_size - self._objects.header, 8 * _MOST_FIELDS)
            fields = self._memory.read(address + self._objects.header, max(size, 0))
            attributes = self._target.classes.attributes(address).values()
            numbers_first = sorted(attributes, key=lambda value: self._objects.type_name(value) not in SCALARS)
            return address, fields, self._buffer(address, kind.base), self._all(numbers_first)
        finally:
            self._limit, self._in_opaque, self._opaque = limit, inside, True

    def note_party(self, address: int, kind: Class) -> bool:
        """Note the thread or process that the object stands for, and return whether its class is of that sort."""
        for name in kind.inherited:
            if row := library_state.PARTIES.get(name):
                party, path = row
                number = self._objects.number(self._objects.follow(address, path) or 0) if path else address
                if not self._in_opaque and isinstance(number, int):
                    self.parties[Party(party, number)] = None
                return True
        return False

    def _native(self, address: int, kind: Class) -> object:
        objects = self._objects
        match kind.base:
            case "object":
                return None
            case "list":
                return self._sequence(objects.field(address, "list_items"), objects.length(address))
            case "tuple":
                return self._sequence(address + objects.layout["tuple_items"], objects.length(address))
            case "dict" | "collections.defaultdict" | "collections.OrderedDict":
                return self._dictionary(address)
            case "set" | "frozenset":
                return self._set(address)
            case "collections.deque":
                return self._deque(address)
            case base if base in GENERATORS:
                return self._generator(address)
            case base if base in C_METHODS:
                return self._builtin(address)
            case "_io.FileIO" | "_socket.socket":
                return self._file(self._memory.integer(address + objects.header))
            case "_io.TextIOWrapper" | "_io.BufferedWriter" | "_io.BufferedReader" | "_io.BufferedRandom":
                # Their buffers begin uninitialised, and so can look like any object.
                return self._fields(address, kind, only="_io.") if self._holds_data(address) else None
        if (content := self._buffer(address, kind.base)) is not None:
            return content, self._fields(address, kind) if kind.base == "mmap.mmap" else None
        return self._fields(address, kind)

    def _bytes_at(self, start: int, size: int, read: Callable[[int, int], bytes] | None = None) -> bytes:
        self._bytes += min(size, buffers.MOST_BYTES) if size > 256 else 0
        if size > buffers.MOST_BYTES or self._bytes > _MOST_BUFFER_BYTES:
            self.cannot_read("the rest of a large buffer")
        if self._bytes > _MOST_BUFFER_BYTES:
            size = min(size, 256)
        if read is None:
            read = self._memory.read_fresh if size > PAGE else self._memory.read
        return buffers.read_span(read, start, size)

    def _shared_bytes_at(self, mapping: Mapping, start: int, size: int) -> bytes:
        with contextlib.closing(SharedMemory(self._memory, self._target.maps, mapping)) as shared:
            data = self._bytes_at(start, size, shared.read)
        if shared.may_hide_a_change:
            self.cannot_read("part of its shared memory")
        return data

    def _buffer(self, address: int, base: str) -> tuple[int, int] | None:
        if (span := buffers.span_of(self._objects, address, base)) is None:
            return None
        if base == "numpy.ndarray" and buffers.holds_objects(self._objects, address):
            self.cannot_read("the objects in an array")
        start, size = span
        if base in SCALARS or not size:
            return size, fingerprint(self._bytes_at(start, size))
        mapping = self._target.maps.at(start)
        if mapping and is_shared_memory(mapping):
            return size, fingerprint(self._shared_bytes_at(mapping, start, size))
        if mapping and (not mapping.path or mapping.path.startswith(_PRIVATE_MEMORY)):
            return size, fingerprint(self._bytes_at(start, size))
        self.cannot_read("a mapped file")
        return size, 0

    def _sequence(self, start: int, count: int) -> object:
        """Return the items' hashes. If there are too many, their addresses still show that an item was replaced."""
        if count <= max(self._limit - self._visits, 0):
            return self._all(self._memory.words(start, count))
        self.cannot_read(_TOO_MANY)
        ends = (self._memory.words(first, min(count, 16)) for first in (start, start + 8 * max(count - 16, 0)))
        return count, fingerprint(self._bytes_at(start, 8 * count)), tuple(map(self._all, ends))

    def _dictionary(self, address: int) -> object:
        objects = self._objects
        start, count, width = objects.table(objects.field(address, "dict_keys"))
        entries = objects.entries(address)
        if count <= MOST_ITEMS and 2 * count <= self._limit - self._visits:
            return self._all(chain.from_iterable(entries))
        self.cannot_read(_TOO_MANY)
        values = self._all(value for _, value in entries[:64])
        return objects.length(address), fingerprint(self._bytes_at(start, 8 * width * count)), values

    def _set(self, address: int) -> object:
        size = 16 * (self._objects.field(address, "set_mask") + 1)
        words = memoryview(self._bytes_at(self._objects.field(address, "set_table"), size)).cast("Q")
        # A deleted entry has the hash -1.
        keys = [key for key, code in zip(words[::2], words[1::2], strict=True) if key and code != 2**64 - 1]
        of_hashes = fingerprint(bytes(words[1::2])) if len(keys) > MOST_ITEMS else 0
        return len(keys), of_hashes, sorted(self._all(keys))

    def _deque(self, address: int) -> object:
        length, *_, changes = self._memory.words(address + self._objects.header, 6)
        if length > MOST_ITEMS:
            self.cannot_read(_TOO_MANY)
            return length, changes
        return self._all(self._objects.queued(address))

    def iterators(self, frame: PythonFrame, count: int) -> list[tuple[int, int]]:
        """Return the iterators of the frame's `for` loops, each with the index that 3.15 keeps beside it."""
        iterators: list[tuple[int, int]] = []
        for slot, following in pairwise(stack_slots(self._objects, frame, _STACK_SLOTS + 1)):
            if len(iterators) == count:
                break
            address = slot & POINTER_BITS
            index = following if self._objects.minor >= 15 and following & 3 == 3 else 0
            if self._is_object(address) and (index or self._iterates(address)):
                iterators.append((address, index))
        return iterators

    def _iterates(self, address: int) -> bool:
        kind = self._objects.field(address, "ob_type")
        if not self._objects.field(kind, "tp_iternext"):
            return False
        return bool(self._objects.field(kind, "tp_iter") or self._target.classes.at(kind).own)

    def _generator(self, address: int) -> object:
        if (frame := frame_of(self._objects, address)) is None:
            return None
        self._reached(address)
        # How many loops the generator is in is unknown, so only its outermost iterator is certain to be alive.
        self.cannot_read("a generator")
        iterators = self.iterators(frame, 1)
        held = [*variables(self._objects, frame), *(iterator for iterator, _ in iterators)]
        return instruction_of(self._objects, frame), self._all(held), tuple(index for _, index in iterators)

    def _builtin(self, address: int) -> object:
        definition, owner = self._memory.words(address + self._objects.header, 2)
        if self._objects.type_name(owner) not in ("module", ""):
            return self._all([owner])
        if not self._in_opaque:
            self._reached(address)
        return definition

    def _holds_data(self, stream: int) -> bool:
        """Return whether a buffered stream leads to an open file other than the job's log."""
        for _ in range(3):
            if self._objects.type_name(stream) == "_io.FileIO":
                return self._memory.integer(stream + self._objects.header) not in (-1, 1, 2)
            inner = filter(self._is_object, self._memory.words(stream + self._objects.header, 4))
            stream = next((field for field in inner if self._objects.type_name(field).startswith("_io.")), 0)
            if not stream:
                break
        return True

    def _file(self, fd: int) -> int | None:
        """Return the position in a file that is not a standard stream."""
        file = self._target.descriptor(fd) if fd > 2 else None
        if file is None:
            return None
        # What is sent on a socket leaves no trace in the sender.
        if file.kind == "socket" and not (file.socket and file.socket.state == "closed by its peer"):
            self.cannot_read("a socket")
        return self._target.offset(fd) if file.kind == "file" else None

    def _is_object(self, address: int) -> bool:
        try:
            for _ in range(2):
                mapping = self._target.maps.at(address)
                is_in_heap = mapping and mapping.permissions == "rw-p" and not mapping.path.startswith("/dev/")
                if address % 8 or not is_in_heap:
                    return False
                address = self._objects.field(address, "ob_type")
            return bool(self._objects.type_at(address).flags & _IS_A_TYPE)
        except Unreadable:
            return False

    def _fields(self, address: int, kind: Class, only: str = "") -> object:
        """Return the numbers in a C structure, and the hashes of the objects that it points to."""
        count = min((kind.base_size - self._objects.header) // 8, _MOST_FIELDS)
        words = self._memory.words(address + self._objects.header, count)
        pointers = [word for word in words if self._target.maps.at(word)]
        held = (word for word in pointers if self._is_object(word) and self._objects.type_name(word).startswith(only))
        return tuple(word for word in words if word not in pointers), self._all(held)
