"""A module's globals, and dicts that are too large to be read one object at a time."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from hangdoctor.knowledge import libraries
from hangdoctor.model import RankState
from hangdoctor.observe.cpython import interpreter
from hangdoctor.observe.cpython.interpreter import Runtime
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Maps, Memory, Unreadable, find_all
from hangdoctor.system import procfs

_MOST_ENTRIES = 1 << 20
_KEYS_AT_ONCE = 128
_MOST_FRAMES_TRIED = 8
_MOST_THREADS_TRIED = 16
_MOST_MODULES = 50_000
_NAME_BYTES = 48

# Where each key was last found. Processes of one program fill their dicts in the same order, so those are tried first.
_positions: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=4))


class Imports(NamedTuple):
    modules: list[str]
    search_path: list[str]


def columns(objects: Objects, dictionary: int) -> tuple[Sequence[int], Sequence[int]]:
    """Return the keys and the values of a plain dict. A deleted entry has 0 for both."""
    if objects.type_name(dictionary) != "dict":
        raise Unreadable(dictionary)
    start, count, width = objects.table(objects.field(dictionary, "dict_keys"))
    if count > _MOST_ENTRIES:
        raise Unreadable(dictionary)
    words = memoryview(objects.memory.read_joined((start, 8 * width * count))).cast("Q")
    return words[width - 2 :: width], words[width - 1 :: width]


def _position(objects: Objects, keys: Sequence[int], name: str) -> int:
    """Return where an ASCII key is among a dict's keys. Raise KeyError if it is missing."""
    with contextlib.suppress(Unreadable):
        for position in _positions[name]:
            if position < len(keys) and objects.text(keys[position]) == name:
                return position
    wanted = name.encode() + b"\0"
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        texts = objects.memory.gather(keys[first : first + _KEYS_AT_ONCE], len(wanted), objects.layout["ascii_header"])
        starts = (offset // len(wanted) for offset in find_all(texts, wanted) if offset % len(wanted) == 0)
        for position in (first + start for start in starts):
            if objects.text(keys[position]) == name:
                _positions[name].appendleft(position)
                return position
    raise KeyError(name)


def look_up(objects: Objects, dictionary: int, *names: str) -> list[int]:
    """Return the values of these ASCII keys. Raise KeyError if a key is missing."""
    keys, values = columns(objects, dictionary)
    return [values[_position(objects, keys, name)] for name in names]


def integers(objects: Objects, addresses: Sequence[int]) -> list[int]:
    """Return the values of many small ints that are not negative."""
    start, size = objects.layout["ob_type"], objects.header + 12 - objects.layout["ob_type"]
    data = objects.memory.gather(addresses, size, start)
    # Nearly all have the type and the one digit that the last has, and differ only in that digit.
    usual, digits = data[-size:-4], memoryview(data).cast("I")[size // 4 - 1 :: size // 4].tolist()
    ends_in_an_int = digits and objects.type_name(addresses[-1]) == "int"
    if not (ends_in_an_int and 0 < digits[-1] == _integer(objects, addresses[-1])):
        return [_integer(objects, address) for address in addresses]
    if data.count(usual) < len(addresses):
        for index, address in enumerate(addresses):
            if not data.startswith(usual, index * size):
                digits[index] = _integer(objects, address)
    return digits


def _integer(objects: Objects, address: int) -> int:
    value = objects.number(address)
    if value is None:
        value = objects.numpy_number(address)
    if not isinstance(value, int) or not 0 <= value < 1 << 30:
        raise Unreadable(address)
    return value


def globals_of(objects: Objects, module: int) -> int:
    return objects.memory.word(module + objects.header)


def global_of(objects: Objects, loaded: int, module: str, name: str) -> int:
    """Return a global of the module that the dict `loaded` has under that name. Raise KeyError if either is missing."""
    return look_up(objects, globals_of(objects, look_up(objects, loaded, module)[0]), name)[0]


def sys_modules(objects: Objects, runtime: Runtime) -> int | None:
    """Return sys.modules, or None if no thread is in Python. A running frame may be gone, so several are tried."""
    for state in list(interpreter.thread_states(objects, runtime).values())[::-1][:_MOST_THREADS_TRIED]:
        with contextlib.suppress(Unreadable):
            frame = interpreter.innermost_frame(objects, state)
            for _ in range(_MOST_FRAMES_TRIED):
                with contextlib.suppress(Unreadable, KeyError):
                    return _sys_modules_from(objects, objects.field(frame, "frame_globals"))
                frame = objects.field(frame, "frame_back")
    return None


def of_process(pid: int) -> tuple[Objects, int] | None:
    """Return a process's objects and its sys.modules, or None if it is no Python that can be read."""
    with contextlib.suppress(Unreadable, interpreter.Unsupported, OSError, KeyError, IndexError):
        memory, maps = Memory(pid), Maps(procfs.read(f"/proc/{pid}/maps"))
        if runtime := interpreter.find_runtime(memory, maps, procfs.link(f"/proc/{pid}/exe")):
            objects = Objects(memory, interpreter.layout_for(runtime, maps))
            if loaded := sys_modules(objects, runtime):
                return objects, loaded
    return None


def read_imports(pid: int) -> Imports | None:
    if not (process := of_process(pid)):
        return None
    objects, loaded = process
    with contextlib.suppress(Unreadable, KeyError):
        keys, _ = columns(objects, loaded)
        path = global_of(objects, loaded, "sys", "path")
        folders = objects.items(path) if objects.type_name(path) == "list" else ()
        return Imports(_ascii_texts(objects, keys[:_MOST_MODULES]), list(map(objects.text, folders)))
    return None


def _ascii_texts(objects: Objects, addresses: Sequence[int]) -> list[str]:
    """Return the start of each text, in one read. A job has thousands of modules."""
    data = objects.memory.gather(list(filter(None, addresses)), _NAME_BYTES, objects.layout["ascii_header"])
    texts = (data[offset : offset + _NAME_BYTES].partition(b"\0")[0] for offset in range(0, len(data), _NAME_BYTES))
    return [text.decode("ascii", "replace") for text in texts]


def _sys_modules_from(objects: Objects, any_globals: int) -> int:
    """Return sys.modules with no offset into the interpreter: a method of builtins.__spec__ has a global `sys`."""
    (builtins,) = look_up(objects, any_globals, "__builtins__")
    is_module = objects.type_name(builtins) == "module"
    (spec,) = look_up(objects, globals_of(objects, builtins) if is_module else builtins, "__spec__")
    (method,) = look_up(objects, objects.field(objects.field(spec, "ob_type"), "tp_dict"), "__init__")
    return global_of(objects, objects.field(method, "function_globals"), "sys", "modules")


def read_rank_state(objects: Objects, runtime: Runtime, maps: Maps) -> RankState | None:
    """Return the rank that a library keeps in a global object, or None until the library has been told its rank."""
    for row in libraries.rows(lambda library: library.rank_state):
        with contextlib.suppress(Unreadable, KeyError):
            if maps.containing(row.mapped_file) and (loaded := sys_modules(objects, runtime)):
                state = objects.attributes(global_of(objects, loaded, row.module, row.object))
                rank, size = objects.number(state[row.rank]), objects.number(state[row.size])
                if isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size:
                    return RankState(row.module, rank, size, objects.text(state.get(row.address, 0)) or None)
                break
    return None
