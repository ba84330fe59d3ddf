"""A notebook's cells, which have no file: IPython keeps their text in `linecache` (IPython 9, ipykernel 7.4)."""

import contextlib
import re
from collections.abc import Container
from typing import NamedTuple

from hangdoctor.observe.cpython import modules
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.memory.reader import Unreadable
from hangdoctor.system import procfs

_CELL = re.compile(r".*/ipykernel_\d+/\d+\.py|<ipython-input-\d+-\w+>")
_MOST_CELLS = 500
_MOST_KEYS = 20_000


class Cell(NamedTuple):
    text: str
    number: int | None
    """As in `In[3]`."""


def is_cell(file: str) -> bool:
    return bool(_CELL.fullmatch(file))


def _entries(objects: Objects, dictionary: int, wanted: Container[str] | None) -> dict[str, int]:
    keys, values = modules.columns(objects, dictionary)
    named = ((objects.text(key), value) for key, value in zip(keys[-_MOST_KEYS:], values[-_MOST_KEYS:], strict=True))
    found = [(name, value) for name, value in named if is_cell(name) and (wanted is None or name in wanted)]
    return dict(found[-_MOST_CELLS:])


def _global(objects: Objects, loaded: int, module: str, name: str) -> int:
    (found,) = modules.look_up(objects, loaded, module)
    return modules.look_up(objects, modules.globals_of(objects, found), name)[0]


def _numbers(objects: Objects, loaded: int, wanted: Container[str]) -> dict[str, int]:
    """Empty for a shell that keeps no such table."""
    with contextlib.suppress(Unreadable, KeyError):
        shell = objects.memory.word(_global(objects, loaded, "__main__", "get_ipython") + objects.header + 8)
        if table := objects.follow(shell, "compile._filename_map"):
            return {name: modules.integers(objects, [at])[0] for name, at in _entries(objects, table, wanted).items()}
    return {}


def _text(objects: Objects, entry: int) -> str:
    """An entry is (size, mtime, lines, name). A line that was too long to be read whole has lost its end."""
    lines = objects.items(objects.items(entry)[2])
    return "".join(objects.text(line).rstrip("\n") + "\n" for line in lines)


def _read_cells(pid: int, wanted: Container[str] | None) -> dict[str, Cell]:
    """Empty for a process that is no kernel, or cannot be read."""
    if not (found := modules.of_process(pid)):
        return {}
    objects, loaded = found
    with contextlib.suppress(Unreadable, OSError, KeyError, IndexError):
        entries = _entries(objects, _global(objects, loaded, "linecache", "cache"), wanted)
        numbers = _numbers(objects, loaded, entries) if entries else {}
        return {name: Cell(_text(objects, entry), numbers.get(name)) for name, entry in entries.items()}
    return {}


def read_cells(pid: int, wanted: Container[str] | None = None) -> dict[str, Cell]:
    """Its own, or those of the kernel that started it. Only processes of the same user are asked."""
    user = procfs.fields(f"/proc/{pid}/status").get("Uid")
    while pid > 1 and procfs.fields(f"/proc/{pid}/status").get("Uid") == user and (stat := procfs.stat(pid)):
        if found := _read_cells(pid, wanted):
            return found
        pid = stat.parent
    return {}
