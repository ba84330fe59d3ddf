"""CPython's runtime in another process: its threads, their frames, and the `with` blocks that they are inside."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.knowledge import toml
from hangdoctor.observe.cpython.objects import Layout, Objects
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


class Unsupported(Exception):
    """There is no table of offsets for this process, and none is guessed."""


class Runtime(NamedTuple):
    start: int
    size: int
    version: str
    module: Module
    free_threaded: bool
    number: int
    """As sys.hexversion. 0 before 3.11."""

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
    return toml.beside(__file__, "layouts.toml")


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
    """The key of its layout. A plain debug build has the offsets of its release; the builds named here do not."""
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
        if not any(_MUSL.search(each.path) for each in maps.containing("musl")):
            raise Unsupported("only glibc and musl on x86-64 and aarch64 are supported")
        if runtime.number < _KEEPS_TIDS:
            raise Unsupported("with musl, a CPython before 3.11.2 is not supported")
    if runtime.version not in _layouts():
        raise Unsupported(f"CPython {runtime.version} is not supported")
    return _layouts()[runtime.version]


def thread_states(objects: Objects, runtime: Runtime) -> dict[int, int]:
    """The address of each thread's PyThreadState, by its ident."""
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


def frames_of_thread(objects: Objects, state: int) -> list[PythonFrame]:
    """Outermost first."""
    try:
        return _frames(objects, state)[::-1]
    except Unreadable:
        return []


def _frames(objects: Objects, state: int) -> list[PythonFrame]:
    address = objects.field(state, "thread_frame")
    if "cframe_frame" in objects.at:
        address = objects.field(address, "cframe_frame")
    frames = []
    for _ in range(_MOST_FRAMES):
        if not address:
            break
        frame = frame_at(objects, address)
        if frame and frame.file != "<shim>":
            frames.append(frame)
        address = objects.field(address, "frame_back")
    return frames


def frame_at(objects: Objects, address: int) -> PythonFrame | None:
    code = objects.field(address, "frame_code") & ~3
    if objects.type_name(code) != "code":
        return None
    file, function = (objects.text(objects.field(code, name)) for name in ("code_file", "code_name"))
    return PythonFrame(address, code, file, function)


def stack_start(objects: Objects, frame: PythonFrame) -> int:
    if objects.minor < 11:
        return objects.field(frame.address, "frame_stack")
    return (
        frame.address + objects.at["frame_locals"] + 8 * objects.memory.integer(frame.code + objects.at["code_slots"])
    )


def variables(objects: Objects, frame: PythonFrame) -> list[int]:
    start = frame.address + objects.at["frame_locals"]
    count = min((stack_start(objects, frame) - start) // 8, _MOST_SLOTS)
    return [objects.unboxed(slot & ~3) for slot in objects.memory.words(start, count) if slot > 3]


def variable_slots(objects: Objects, frame: PythonFrame) -> dict[str, int]:
    """Where each variable is stored, those of a closure included."""
    tables = (
        objects.field(frame.code, name) for name in ("code_variables", "code_cells", "code_free") if name in objects.at
    )
    names = [objects.text(name) for table in tables for name in objects.items(table)][:_MOST_SLOTS]
    return {name: frame.address + objects.at["frame_locals"] + 8 * at for at, name in enumerate(names)}


def names_used(objects: Objects, code: int) -> set[str]:
    """The globals and attributes that the code names."""
    return {objects.text(name) for name in objects.items(objects.field(code, "code_names"))}


def instruction_of(objects: Objects, frame: PythonFrame) -> int:
    memory, at = objects.memory, objects.at
    if objects.minor < 11:
        # Before 3.10 it is counted in bytes.
        return memory.integer(frame.address + at["frame_instruction"]) // (2 if objects.minor < 10 else 1)
    start = frame.code + at["code_bytes"]
    if "code_copies" in at:
        copy = memory.integer(frame.address + at["frame_copy_index"])
        start = memory.word(objects.field(frame.code, "code_copies") + 8 + 8 * copy)
    return (objects.field(frame.address, "frame_instruction") - start) // 2


def table_of(objects: Objects, code: int, name: str) -> bytes:
    table = objects.field(code, name)
    return objects.memory.read(table + objects.at["bytes_data"], min(objects.length(table), _MOST_TABLE_BYTES))


def handler_depth(objects: Objects, frame: PythonFrame) -> int:
    """How many slots of the value stack are certainly live. Above them may lie the lock that is being waited for."""
    memory, at = objects.memory, objects.at
    if objects.minor < 11:
        blocks = memory.integer(frame.address + at["frame_block_count"])
        return memory.integer(frame.address + at["frame_blocks"] + 12 * blocks - 4) if 0 < blocks <= 20 else 0
    instruction, entries = instruction_of(objects, frame), handlers(objects, frame.code)
    return next((depth for first, length, _, depth in entries if first <= instruction < first + length), 0)


def handlers(objects: Objects, code: int) -> list[tuple[int, int, int, int]]:
    """From 3.11: each range's first instruction and length, its handler, and the height of the value stack there."""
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


def entered(objects: Objects, frame: PythonFrame, nesting: int = 3, exit_name: str = "__exit__") -> Iterator[int]:
    """The objects whose `with` or `async with` blocks the frame is inside, looking into @contextmanager generators."""
    memory, header = objects.memory, objects.header
    depth = min(handler_depth(objects, frame), _MOST_SLOTS)
    slots = [slot & ~3 for slot in memory.words(stack_start(objects, frame), depth)]
    for slot, following in zip(slots, [*slots[1:], 0], strict=False):
        kind = objects.type_name(slot)
        # From 3.14 the stack holds the unbound __exit__, and then the object.
        if kind in ("builtin_function_or_method", "builtin_method"):
            name, target = memory.text(memory.word(memory.word(slot + header)), 16), memory.word(slot + header + 8)
        elif kind == "method_descriptor":
            name, target = memory.text(memory.word(memory.word(slot + header + 24)), 16), following
        elif kind == "method":
            name, target = function_name(objects, memory.word(slot + header)), memory.word(slot + header + 8)
        elif kind == "function":
            name, target = function_name(objects, slot), following
        else:
            continue
        if name != exit_name:
            continue
        yield target
        generator = objects.follow(target, "gen") if nesting else None
        if generator and objects.type_name(generator).endswith("generator") and (inner := frame_of(objects, generator)):
            yield from entered(objects, inner, nesting - 1, exit_name)


def frame_of(objects: Objects, generator: int) -> PythonFrame | None:
    embedded = generator + objects.at["generator_frame"]
    address = embedded if objects.minor >= 11 else objects.memory.word(embedded)
    return frame_at(objects, address) if address else None


def stack_slots(objects: Objects, frame: PythonFrame, count: int) -> tuple[int, ...]:
    """The bottom of the value stack, where `for` keeps its iterators. Slots above the live ones hold stale pointers."""
    return objects.memory.words(stack_start(objects, frame), count)


def function_name(objects: Objects, function: int) -> str:
    if objects.type_name(function) != "function":
        return ""
    return objects.text(objects.field(objects.field(function, "function_code"), "code_name"))
