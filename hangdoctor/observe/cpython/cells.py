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
    """The 3 of `In[3]`."""


def is_cell(file: str) -> bool:
    return bool(_CELL.fullmatch(file))


def _entries(objects: Objects, dictionary: int, wanted: Container[str] | None) -> dict[str, int]:
    keys, values = modules.columns(objects, dictionary)
    named = ((objects.text(key), value) for key, value in zip(keys[-_MOST_KEYS:], values[-_MOST_KEYS:], strict=True))
    cells = [(name, value) for name, value in named if is_cell(name) and (wanted is None or name in wanted)]
    return dict(cells[-_MOST_CELLS:])


def _numbers(objects: Objects, loaded: int, wanted: Container[str]) -> dict[str, int]:
    """Return each cell's number, or nothing for a shell that keeps no such table."""
    with contextlib.suppress(Unreadable, KeyError):
        get_ipython = modules.global_of(objects, loaded, "__main__", "get_ipython")
        shell = objects.memory.word(get_ipython + objects.header + 8)
        if table := objects.follow(shell, "compile._filename_map"):
            entries = _entries(objects, table, wanted)
            return {name: modules.integers(objects, [address])[0] for name, address in entries.items()}
    return {}


def _text(objects: Objects, entry: int) -> str:
    """Return the text of an entry: (size, mtime, lines, name). A line that is too long to read loses its end."""
    lines = objects.items(objects.items(entry)[2])
    return "".join(objects.text(line).rstrip("\n") + "\n" for line in lines)


def _read_cells(pid: int, wanted: Container[str] | None) -> dict[str, Cell]:
    """Return one process's cells, or nothing if it is no kernel or cannot be read."""
    if not (process := modules.of_process(pid)):
        return {}
    objects, loaded = process
    with contextlib.suppress(Unreadable, OSError, KeyError, IndexError):
        entries = _entries(objects, modules.global_of(objects, loaded, "linecache", "cache"), wanted)
        numbers = _numbers(objects, loaded, entries) if entries else {}
        return {name: Cell(_text(objects, entry), numbers.get(name)) for name, entry in entries.items()}
    return {}


def read_cells(pid: int, wanted: Container[str] | None = None) -> dict[str, Cell]:
    """Return the cells of a process, or of the kernel that started it. Only the same user's processes are read."""
    user = procfs.fields(f"/proc/{pid}/status").get("Uid")
    while pid > 1 and procfs.fields(f"/proc/{pid}/status").get("Uid") == user and (stat := procfs.stat(pid)):
        if cells := _read_cells(pid, wanted):
            return cells
        pid = stat.parent
    return {}
