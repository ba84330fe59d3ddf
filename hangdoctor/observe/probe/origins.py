"""Where a function that cloudpickle has sent was written.

cloudpickle 3.1 gives all such code one file name. It keeps the function's name, its lines and its module's `__file__`.
"""

import ast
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


def current_source(pid: int, file: str) -> str:
    """Return the text of a file or of a notebook's cell, or "" if it is missing or has been edited."""
    cell = cells.read_cells(pid, {file}).get(file) if cells.is_cell(file) else None
    with contextlib.suppress(sources.Edited):
        return cell.text if cell else sources.source_text(pid, file) or ""
    return ""


def _scopes_in(tree: ast.AST | None) -> list[syntax.Scope]:
    return syntax.scopes(tree) if tree else []


def _defines(scopes: list[syntax.Scope], name: str, first_line: int) -> bool:
    return any(scope.name == name and scope.first == first_line for scope in scopes)


class Origins:
    """Restores the file names in one process. A frame keeps cloudpickle's name unless exactly one file fits it."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._scopes: dict[str, list[syntax.Scope]] = {}
        """The scopes of each file in which sent code was found."""
        self._files: dict[tuple[int, str, int], str] = {}
        self._read = functools.cache(lambda file: _scopes_in(sources.parsed(current_source(pid, file))))

    def _in_cells(self, name: str, used: set[str]) -> dict[str, list[syntax.Scope]]:
        """Return the scopes of each cell that has these names, which alone tell an edited cell from its old version."""
        comprehension_or_function = "for" if name.startswith("<") else name
        words = {*used, "lambda" if name == "<lambda>" else comprehension_or_function}
        texts = {file: cell.text for file, cell in cells.read_cells(self._pid).items()}
        named = {file: text for file, text in texts.items() if all(word in text for word in words)}
        return {file: _scopes_in(sources.parsed(text)) for file, text in named.items()}

    def _find(self, objects: Objects, frame: PythonFrame, first: int) -> str:
        if file := objects.text(objects.named(objects.field(frame.address, "frame_globals")).get("__file__", 0)):
            # On another host the sender's file may not exist. The function is then taken to reach to its end.
            assumed = [*self._scopes.get(file, ()), syntax.Scope(frame.function, first, 1 << 30)]
            candidates = {file: self._read(file) or assumed}
        else:
            candidates = self._in_cells(frame.function, names_used(objects, frame.code))
        fitting = {file: scopes for file, scopes in candidates.items() if _defines(scopes, frame.function, first)}
        if len(fitting) != 1:
            return SENT
        self._scopes |= fitting
        return next(iter(fitting))

    def located(self, objects: Objects, frame: PythonFrame) -> PythonFrame:
        if frame.file == SENT:
            with contextlib.suppress(Unreadable):
                first = objects.int_field(frame.code, "code_first_line")
                if (key := (frame.code, frame.function, first)) not in self._files:
                    self._files[key] = self._find(objects, frame, first)
                return frame._replace(file=self._files[key])
        return frame

    def _renamed(self, frame: Frame) -> Frame:
        if frame.file != SENT:
            return frame
        name, line = frame.name, frame.line or 0
        files = [
            file
            for file, scopes in self._scopes.items()
            if any(scope.name == name and scope.first <= line <= scope.last for scope in scopes)
        ]
        return replace(frame, file=files[0]) if len(files) == 1 else frame

    def renamed(self, stack: Stack) -> Stack:
        """Return a stack with its files restored. It may be of another instant than the located frames."""
        return tuple(map(self._renamed, stack)) if self._scopes else stack
