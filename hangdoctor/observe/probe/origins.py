"""Where a function that cloudpickle has sent was written.

cloudpickle 3.1 gives all such code one file name. It keeps the function's name, its lines and its module's `__file__`.
"""

import contextlib
import functools

from msgspec.structs import replace

from hangdoctor.model import Frame, Stack
from hangdoctor.observe.cpython import cells
from hangdoctor.observe.cpython.interpreter import PythonFrame, names_used
from hangdoctor.observe.cpython.objects import Objects
from hangdoctor.observe.files import sources, syntax
from hangdoctor.observe.memory.reader import Unreadable

SENT = "<dynamic-code>"


def source_text(pid: int, file: str) -> str | None:
    """Of a file or a cell."""
    if cells.is_cell(file) and (cell := cells.read_cells(pid, {file}).get(file)):
        return cell.text
    return sources.source_text(pid, file)


def _scopes_in(text: str | None) -> list[syntax.Scope]:
    return syntax.scopes(tree) if text and (tree := sources.parsed(text)) else []


class Origins:
    """For one process. A frame keeps cloudpickle's name unless one place fits it."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._scopes: dict[str, list[syntax.Scope]] = {}
        """Those of each file that sent code was found in."""
        self._files: dict[tuple[int, str, int], str] = {}
        self._read = functools.cache(self._scopes_of_file)

    def _scopes_of_file(self, file: str) -> list[syntax.Scope]:
        with contextlib.suppress(sources.Edited):
            return _scopes_in(sources.source_text(self._pid, file))
        return []

    def _in_cells(self, name: str, first: int, used: set[str]) -> dict[str, list[syntax.Scope]]:
        """A cell that was edited and run again leaves both versions, which only the names in their code tell apart."""
        found = cells.read_cells(self._pid).items()
        word = "lambda" if name == "<lambda>" else "for" if name.startswith("<") else name
        fitting = {file: each.text for file, each in found if all(part in each.text for part in (word, *used))}
        scopes = {file: _scopes_in(text) for file, text in fitting.items()}
        return {file: each for file, each in scopes.items() if any(scope[:2] == (name, first) for scope in each)}

    def _find(self, objects: Objects, frame: PythonFrame, first: int) -> str:
        file = objects.text(objects.named(objects.field(frame.address, "frame_globals")).get("__file__", 0))
        if file:
            # On another host the sender's file may not exist.
            scopes = self._read(file) or [*self._scopes.get(file, ()), syntax.Scope(frame.function, first, 1 << 30)]
            found = {file: scopes} if any(each[:2] == (frame.function, first) for each in scopes) else {}
        else:
            found = self._in_cells(frame.function, first, names_used(objects, frame.code))
        if len(found) != 1:
            return SENT
        self._scopes |= found
        return next(iter(found))

    def located(self, objects: Objects, frame: PythonFrame) -> PythonFrame:
        if frame.file == SENT:
            with contextlib.suppress(Unreadable):
                first = objects.memory.integer(frame.code + objects.at["code_first_line"])
                if (key := (frame.code, frame.function, first)) not in self._files:
                    self._files[key] = self._find(objects, frame, first)
                return frame._replace(file=self._files[key])
        return frame

    def _renamed(self, frame: Frame) -> Frame:
        name, line = frame.name, frame.line or 0
        files = [
            file
            for file, scopes in self._scopes.items()
            if any(each.name == name and each.first <= line <= each.last for each in scopes)
        ]
        return replace(frame, file=files[0]) if len(files) == 1 else frame

    def renamed(self, stack: Stack) -> Stack:
        """py-spy's stack, which may be of another instant than the frames that were located."""
        return tuple(self._renamed(each) if each.file == SENT else each for each in stack) if self._scopes else stack
