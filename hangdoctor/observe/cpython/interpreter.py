"""CPython's runtime in another process: its threads, their frames, and the `with` blocks that they are inside."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.knowledge import toml
from hangdoctor.knowledge.paths import is_library
from hangdoctor.observe.cpython.objects import C_METHODS, POINTER_BITS, Layout, Objects
from hangdoctor.observe.memory.elf import Module
from hangdoctor.observe.memory.reader import Maps, Memory, Unreadable
from hangdoctor.observe.native import foreign, glibc

_MOST_THREADS = 20_000
_MOST_FRAMES = 1_000
_MOST_SLOTS = 256
_MOST_TABLE_BYTES = 1 << 18
# Alpine's name for it, and Debian's.
_MUSL = re.compile(r"/ld-musl-(x86_64|aarch64)\.so|/(x86_64|aarch64)-linux-musl/libc\.so")
# From 3.11 a thread's state has its tid, and from 3.11.2 that is renewed after a fork.
_KEEPS_TIDS = 0x030B0200
# The bytes of a PyTryBlock, whose last field is the height of the value stack, and CO_MAXBLOCKS (before 3.11).
_BLOCK_BYTES, _MOST_BLOCKS = 12, 20


class Unsupported(Exception):
    """There is no table of offsets for this process, and none is guessed."""


class Runtime(NamedTuple):
    start: int
    size: int
    version: str
    module: Module
    free_threaded: bool
    number: int
    """sys.hexversion, or 0 before 3.11."""

    @property
    def minor(self) -> int:
        return self.number >> 16 & 0xFF


class PythonFrame(NamedTuple):
    address: int
    code: int
    file: str
    function: str


@functools.cache
def _layouts() -> dict[str, Layout]:
    return toml.own_file("observe/cpython/layouts.toml")


def find_runtime(memory: Memory, maps: Maps, executable: str) -> Runtime | None:
    for mapping in maps.containing("/libpython", executable or "/python"):
        if mapping.offset or "cpython-" in os.path.basename(mapping.path):
            continue
        with contextlib.suppress(Unreadable):
            module = Module(memory, mapping)
            if runtime := module.symbol(memory, "_PyRuntime"):
                # Only a free-threaded build exports this (3.13 to 3.15).
                free_threaded = bool(module.symbol(memory, "_Py_DecRefShared"))
                number = memory.integer(symbol[0]) if (symbol := module.symbol(memory, "Py_Version")) else 0
                return Runtime(*runtime, _version(memory, module, free_threaded, number), module, free_threaded, number)
    return None


def _version(memory: Memory, module: Module, free_threaded: bool, number: int) -> str:
    """Return the key of a build's layout. A plain debug build has its release's offsets; those named here do not."""
    if number:
        # Structures change until the first release candidate.
        stage = {0xA: " alpha", 0xB: " beta"}.get(number >> 4 & 0xF, "")
        version = f"{number >> 24}.{number >> 16 & 0xFF}{'t' if free_threaded else ''}{stage}"
    else:
        introduced = (("3.10", "PyIter_Send"), ("3.9", "PyFrame_GetCode"), ("3.8", "PyConfig_Clear"))
        version = next((release for release, name in introduced if module.symbol(memory, name)), "3.7 or older")
    # Py_TRACE_REFS lengthens every object's header up to 3.12. Py_STACKREF_DEBUG puts numbers in place of pointers.
    if number < 0x030D0000 and module.symbol(memory, "_Py_ForgetReference"):
        return f"{version} with traced references"
    return f"{version} with traced stack references" if module.symbol(memory, "_Py_stackref_get_object") else version


def layout_for(runtime: Runtime, maps: Maps) -> Layout:
    if not foreign.is_native(runtime.module.machine):
        raise Unsupported("a CPython that runs under an emulator is not supported")
    if not glibc.is_known(maps):
        if not any(_MUSL.search(mapping.path) for mapping in maps.containing("musl")):
            raise Unsupported("only glibc and musl on x86-64 and aarch64 are supported")
        if runtime.number < _KEEPS_TIDS:
            raise Unsupported("with musl, a CPython before 3.11.2 is not supported")
    if runtime.version not in _layouts():
        raise Unsupported(f"CPython {runtime.version} is not supported")
    return _layouts()[runtime.version]


def thread_states(objects: Objects, runtime: Runtime) -> dict[int, int]:
    """Return the address of each thread's PyThreadState, by the thread's ident."""
    threads: dict[int, int] = {}
    seen: set[int] = set()
    with contextlib.suppress(Unreadable):
        state = objects.field(objects.field(runtime.start, "interpreters"), "threads")
        while state and state not in seen and len(seen) < _MOST_THREADS:
            seen.add(state)
            # A thread that is being started has its creator's ident, and no frame.
            if (ident := objects.field(state, "thread_ident")) not in threads or frames_of_thread(objects, state):
                threads[ident] = state
            state = objects.field(state, "thread_next")
    return threads


def innermost_frame(objects: Objects, state: int) -> int:
    address = objects.field(state, "thread_frame")
    return objects.field(address, "cframe_frame") if "cframe_frame" in objects.layout else address


def frames_of_thread(objects: Objects, state: int) -> list[PythonFrame]:
    """Return a thread's frames, outermost first, or none if any cannot be read."""
    frames = []
    try:
        address = innermost_frame(objects, state)
        for _ in range(_MOST_FRAMES):
            if not address:
                break
            frame = frame_at(objects, address)
            if frame and frame.file != "<shim>":
                frames.append(frame)
            address = objects.field(address, "frame_back")
    except Unreadable:
        return []
    return frames[::-1]


def library_calls(frames: list[PythonFrame]) -> list[PythonFrame]:
    """Return the frames below the job's innermost own frame, or none if the job has no frame."""
    own = [depth for depth, frame in enumerate(frames) if not is_library(frame.file)]
    return frames[own[-1] + 1 :] if own else []


def frame_at(objects: Objects, address: int) -> PythonFrame | None:
    code = objects.field(address, "frame_code") & POINTER_BITS
    if objects.type_name(code) != "code":
        return None
    return PythonFrame(address, code, objects.text_field(code, "code_file"), objects.text_field(code, "code_name"))


def stack_start(objects: Objects, frame: PythonFrame) -> int:
    if objects.minor < 11:
        return objects.field(frame.address, "frame_stack")
    return frame.address + objects.layout["frame_locals"] + 8 * objects.int_field(frame.code, "code_slots")


def variables(objects: Objects, frame: PythonFrame) -> list[int]:
    start = frame.address + objects.layout["frame_locals"]
    count = min((stack_start(objects, frame) - start) // 8, _MOST_SLOTS)
    return [objects.unboxed(slot & POINTER_BITS) for slot in objects.memory.words(start, count) if slot > 3]


def variable_slots(objects: Objects, frame: PythonFrame) -> dict[str, int]:
    """Return where each variable is stored, a closure's variables included."""
    tables = (table for table in ("code_variables", "code_cells", "code_free") if table in objects.layout)
    names = [objects.text(name) for table in tables for name in objects.items(objects.field(frame.code, table))]
    start = frame.address + objects.layout["frame_locals"]
    return {name: start + 8 * index for index, name in enumerate(names[:_MOST_SLOTS])}


def variable(objects: Objects, frame: PythonFrame, name: str) -> int:
    """Return the object or the cell that a variable holds, or 0."""
    slot = variable_slots(objects, frame).get(name)
    return objects.reference(slot) if slot else 0


def names_used(objects: Objects, code: int) -> set[str]:
    """Return the globals and attributes that the code names."""
    return {objects.text(name) for name in objects.items(objects.field(code, "code_names"))}


def instruction_of(objects: Objects, frame: PythonFrame) -> int:
    if objects.minor < 11:
        # Before 3.10 the position is counted in bytes.
        return objects.int_field(frame.address, "frame_instruction") // (2 if objects.minor < 10 else 1)
    start = frame.code + objects.layout["code_bytes"]
    if "code_copies" in objects.layout:
        copy = objects.int_field(frame.address, "frame_copy_index")
        start = objects.memory.word(objects.field(frame.code, "code_copies") + 8 + 8 * copy)
    return (objects.field(frame.address, "frame_instruction") - start) // 2


def table_of(objects: Objects, code: int, name: str) -> bytes:
    table = objects.field(code, name)
    return objects.memory.read(table + objects.layout["bytes_data"], min(objects.length(table), _MOST_TABLE_BYTES))


def handler_depth(objects: Objects, frame: PythonFrame) -> int:
    """Return how many slots of the value stack are certainly live. An awaited lock may lie above those."""
    if objects.minor < 11:
        blocks = objects.int_field(frame.address, "frame_block_count")
        end = frame.address + objects.layout["frame_blocks"] + _BLOCK_BYTES * blocks
        return objects.memory.integer(end - 4) if 0 < blocks <= _MOST_BLOCKS else 0
    instruction, entries = instruction_of(objects, frame), handlers(objects, frame.code)
    return next((depth for first, length, _, depth in entries if first <= instruction < first + length), 0)


def handlers(objects: Objects, code: int) -> list[tuple[int, int, int, int]]:
    """Return each range's first instruction and length, its handler, and the value stack's height there (from 3.11)."""
    return _parsed_handlers(table_of(objects, code, "code_handlers"))


@functools.lru_cache(maxsize=256)
def _parsed_handlers(table: bytes) -> list[tuple[int, int, int, int]]:
    numbers, number = [], 0
    for byte in table:
        number = (number << 6 | byte & 0x3F) & 0xFFFFFFFF
        if not byte & 0x40:
            numbers.append(number)
            number = 0
    depths = (depth >> 1 for depth in numbers[3::4])
    return list(zip(numbers[::4], numbers[1::4], numbers[2::4], depths, strict=False))


def c_method(objects: Objects, address: int) -> tuple[str, int]:
    """Return the name of a method or function, in C or in Python, and the object that it is bound to, or 0."""
    memory, kind, body = objects.memory, objects.type_name(address), address + objects.header
    if kind in C_METHODS:
        return memory.text(memory.word(memory.word(body)), 64), memory.word(body + 8)
    if kind == "method_descriptor":
        return memory.text(memory.word(memory.word(body + 24)), 64), 0
    function, owner = memory.words(body, 2) if kind == "method" else (address, 0)
    return _of_function(objects, function, "code_name"), owner


def entered(objects: Objects, frame: PythonFrame, nesting: int = 3, exit_name: str = "__exit__") -> Iterator[int]:
    """Yield the objects whose `with` or `async with` blocks the frame is inside, also within @contextmanager."""
    depth = min(handler_depth(objects, frame), _MOST_SLOTS)
    slots = [slot & POINTER_BITS for slot in stack_slots(objects, frame, depth)]
    for slot, following in zip(slots, [*slots[1:], 0], strict=False):
        name, owner = c_method(objects, slot)
        if name != exit_name:
            continue
        # From 3.14 the stack holds the unbound __exit__, and then the object.
        target = owner or following
        yield target
        generator = objects.follow(target, "gen") if nesting else None
        if generator and objects.type_name(generator).endswith("generator") and (inner := frame_of(objects, generator)):
            yield from entered(objects, inner, nesting - 1, exit_name)


def frame_of(objects: Objects, generator: int) -> PythonFrame | None:
    embedded = generator + objects.layout["generator_frame"]
    address = embedded if objects.minor >= 11 else objects.memory.word(embedded)
    return frame_at(objects, address) if address else None


def stack_slots(objects: Objects, frame: PythonFrame, count: int) -> tuple[int, ...]:
    """Return the bottom of the value stack, where `for` keeps its iterators. Slots above the live ones are stale."""
    return objects.memory.words(stack_start(objects, frame), count)


def _of_function(objects: Objects, address: int, name: str) -> str:
    """Return a text of a function's code, or "" for any other object."""
    is_function = objects.type_name(address) == "function"
    return objects.text_field(objects.field(address, "function_code"), name) if is_function else ""


def is_own_function(objects: Objects, address: int) -> bool:
    """Return whether the object is a function in the job's own code."""
    return objects.type_name(address) == "function" and not is_library(_of_function(objects, address, "code_file"))
