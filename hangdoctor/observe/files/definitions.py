"""Parses the one function around a line. Parsing every library file on a deep stack whole takes seconds."""

import ast
import functools
import re
from collections.abc import Iterator
from itertools import islice

from hangdoctor.observe.files.sources import parsed

_DEF = re.compile(r"[ \t]*(async +)?def ")
_DECORATOR = re.compile(r"[ \t]*@")
_STATEMENT = re.compile(r"[ \t]*[^\s#)\]}]")
# A line in a long string can pass for the start or the end of a function. After so many, the whole file is parsed.
_MOST_TRIES = 4


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


class SourceFile:
    """Gives syntax trees whose line numbers are the file's. Indexes into `_lines` count from 0, and lines from 1."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._lines = text.replace("\r\n", "\n").split("\n")

    def _possible_ends(self, header: int) -> Iterator[int]:
        """Yield the index of each later line that is indented no further than the `def`, and last the file's end."""
        indent = _indent(self._lines[header])
        for index in range(header + 1, len(self._lines)):
            if _STATEMENT.match(self._lines[index]) and _indent(self._lines[index]) <= indent:
                yield index
        yield len(self._lines)

    def _function(self, start: int, header: int) -> ast.Module | None:
        """Return a tree of one function alone. A cut inside a string or brackets does not parse, and is moved on."""
        is_indented = _indent(self._lines[start]) > 0
        above = "\n" * (start - 1) + "if 1:\n" if is_indented else "\n" * start
        for end in islice(self._possible_ends(header), _MOST_TRIES):
            tree = parsed(above + "\n".join(self._lines[start:end]))
            if isinstance(tree, ast.Module) and tree.body:
                first = tree.body[0]
                return ast.Module(first.body if isinstance(first, ast.If) else tree.body, [])
        return None

    def around(self, line: int) -> ast.AST | None:
        """Return a tree that has the function around the line, or else the whole file's."""
        if not 0 < line <= len(self._lines):
            return None
        indent = _indent(self._lines[line - 1])
        headers = (index for index in reversed(range(line - 1)) if _DEF.match(self._lines[index]))
        outer = (header for header in headers if _indent(self._lines[header]) < indent)
        for header in islice(outer, _MOST_TRIES):
            tree = self._function(header, header)
            if tree and line <= (tree.body[0].end_lineno or 0):
                return tree
        return _whole(self._text)

    def starting_at(self, line: int) -> ast.AST | None:
        """Return a tree that has the function whose `def` or first decorator is on the line, if one is."""
        start = line - 1
        if not 0 <= start < len(self._lines):
            return None
        if not (_DEF.match(self._lines[start]) or _DECORATOR.match(self._lines[start])):
            return None
        header = next((index for index in range(start, len(self._lines)) if _DEF.match(self._lines[index])), start)
        return self._function(start, header) or _whole(self._text)


@functools.lru_cache(maxsize=8)
def _whole(text: str) -> ast.AST | None:
    """Return a file's tree, once for all the processes that run it."""
    return parsed(text)
