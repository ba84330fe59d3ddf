"""A process's command line and the allow-listed part of its environment. Both reads can block."""

import contextlib
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile

from hangdoctor.knowledge.ranks import STORED_VARIABLE
from hangdoctor.observe.memory.elf import Module
from hangdoctor.observe.memory.reader import Maps, Memory, Unreadable, maps_of
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

INLINE = "<string "
_MOST_VARIABLES = 4096
_MOST_CHARACTERS = 4096


def command_of(pid: int) -> tuple[str, ...]:
    words = procfs.read(f"/proc/{pid}/cmdline").rstrip("\0 ").split("\0")
    return tuple(word[:_MOST_CHARACTERS] for word in words[:256]) if words != [""] else ()


def inline_program(command: Sequence[str]) -> tuple[str, str] | None:
    """Return a file name for the code of `python -c`, and that code. All generated code shares Python's own name."""
    for flag, code in pairwise(command[1:]):
        if re.fullmatch(r"-[a-zA-Z]*c", flag):
            is_bootstrap = re.match(r"from (multiprocess|joblib|loky)", code)
            return None if is_bootstrap else (f"{INLINE}{zlib.crc32(code.encode()) & 0xFFFF:04x}>", code)
        if not flag.startswith("-") or flag == "-m":
            break
    return None


def full_environment(pid: int, maps: Maps | None = None) -> dict[str, str] | None:
    """Return every variable, secrets too: never store them. `maps` adds those set after the start, as RANK is."""
    entries = _live_entries(pid, maps) if maps else None
    if entries is None:
        try:
            entries = procfs.decode(procfs.read_bytes(f"/proc/{pid}/environ")).split("\0")
        except OSError:
            return None
    return {name: value for name, equals, value in (entry.partition("=") for entry in entries) if equals}


def all_variables(pid: int, live: dict[str, str] | None = None) -> set[tuple[str, str]]:
    """Return the first and the live variables, whose secrets must be kept out of a capture. A job may unset some."""
    return {*(full_environment(pid) or {}).items(), *(live or {}).items()}


def read_variables(pids: list[int]) -> Iterator[set[tuple[str, str]] | Operation]:
    for pid in pids:
        yield Operation("the job's environment")
        yield all_variables(pid, full_environment(pid, maps_of(pid)))


def allowed(variables: dict[str, str] | None) -> dict[str, str] | None:
    if variables is None:
        return None
    return {name: variables[name][:_MOST_CHARACTERS] for name in sorted(variables) if STORED_VARIABLE.fullmatch(name)}


def _live_entries(pid: int, maps: Maps) -> list[str] | None:
    memory = Memory(pid)
    # An executable that names `environ` holds the one true copy of it, so it comes before libc.
    for mapping in maps.containing(procfs.link(f"/proc/{pid}/exe") or "/python", "/libc.so", "/libc-"):
        with contextlib.suppress(Unreadable):
            if mapping.offset == 0 and (symbol := Module(memory, mapping).symbol(memory, "__environ")):
                table = memory.word(symbol[0])
                pointers = (memory.word(table + 8 * index) for index in range(_MOST_VARIABLES))
                return [memory.text(pointer, 1024) for pointer in takewhile(bool, pointers)]
    return None
