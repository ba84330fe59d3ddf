"""The short values in a frame, as Python would write them, less their secrets."""

import ast
import contextlib
from collections.abc import Iterator

from hangdoctor.knowledge.names import SECRET
from hangdoctor.knowledge.variables import last_name, library_objects
from hangdoctor.observe.cpython.variables.expressions import Expressions, text_of
from hangdoctor.observe.cpython.variables.members import DICTS, SEQUENCES, Members
from hangdoctor.observe.memory.reader import Unreadable

_MOST_ITEMS = 4
_MOST_BYTES = 1024
_MOST_NESTING = 2
_REMOVED = "[removed]"


def named_in(statements: list[ast.AST]) -> list[ast.expr]:
    """Return the names, attributes and items that these statements use, in the order in which they are written."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    references = [node for node in nodes if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)]
    # `self.paths[index]` says more than `self.paths`.
    owners = {id(node.value) for node in references if isinstance(node, ast.Subscript)}
    return sorted(
        (node for node in references if id(node) not in owners), key=lambda node: (node.lineno, node.col_offset)
    )


class ShortValues:
    def __init__(self, members: Members) -> None:
        self._members, self._objects = members, members.objects
        self.texts: set[tuple[str, str]] = set()
        """Each text that was read, with its name. The caller searches these for secrets, as it does the environment."""

    def of_frame(self, expressions: Expressions, named: list[ast.expr]) -> Iterator[tuple[str, str]]:
        """Yield the name and value of those expressions, and then of the frame's other locals."""
        locals_ = (ast.Name(name) for name in expressions.locals if name not in ("self", "cls"))
        for name, node in {ast.unparse(node): node for node in (*named, *locals_)}.items():
            with contextlib.suppress(Unreadable):
                address = expressions.address(node) if name not in ("self", "cls") else None
                if address and (value := self._written(last_name(name), address, _MOST_NESTING)):
                    yield name, value

    def _written(self, name: str, address: int, nesting: int) -> str | None:
        """Return a value as Python writes it, or None for an object of which there is nothing short to say."""
        members, kind = self._members, self._objects.type_name(address)
        if (scalar := members.scalar(address)) is not None:
            is_secret = SECRET.search(name) and name.lower() != "key" and scalar not in ("None", "True", "False")
            return _REMOVED if is_secret else scalar
        if (text := text_of(members, address)) is not None:
            self.texts.add((name, text))
            return repr(text)
        if kind == "bytes":
            return self._bytes(name, address)
        if (shape := members.shape(address)) is not None:
            return f"<{kind.rpartition('.')[2]} of shape {list(shape)}>"
        if not nesting or not kind:
            return None
        if kind in (*SEQUENCES, *DICTS):
            return self._container(name, address, kind, nesting - 1)
        return self._instance(name, address, kind, nesting - 1)

    def _bytes(self, name: str, address: int) -> str:
        objects, length = self._objects, self._objects.length(address)
        data = objects.memory.read(address + objects.layout["bytes_data"], min(length, _MOST_BYTES))
        if not data.isascii():
            return f"<{length} bytes>"
        self.texts.add((name, data.decode()))
        return repr(data)

    def _container(self, name: str, address: int, kind: str, nesting: int) -> str:
        objects, length = self._objects, self._objects.length(address)
        if kind in SEQUENCES:
            parts = [self._written(name, item, nesting) or "..." for item in objects.items(address, _MOST_ITEMS)]
        else:
            entries = objects.entries(address)[:_MOST_ITEMS]
            keys = (self._written("", key, 0) or "..." for key, _ in entries)
            # All that is in `secrets` is secret, whatever its key.
            named = ((name if SECRET.search(name) else objects.text(key) or name, value) for key, value in entries)
            values = (self._written(label, value, nesting) or "..." for label, value in named)
            parts = [f"{key}: {value}" for key, value in zip(keys, values, strict=True)]
        if length > _MOST_ITEMS:
            parts.append(f"and {length - _MOST_ITEMS} more")
        opening, closing = {"list": ("[", "]"), "tuple": ("(", ")")}.get(kind, ("{", "}"))
        return f"{opening}{', '.join(parts)}{closing}"

    def _instance(self, variable: str, address: int, kind: str, nesting: int) -> str | None:
        """Return the first attributes of one of the job's own objects, or those that label a library's."""
        if kind == "module" or self._members.is_class(address):
            return None
        attributes, described = self._members.attributes(address), self._members.classes.of(address)
        if described.base == "tuple":
            return self._container(variable, address, "tuple", nesting)
        if described.own and not any(name.startswith("torch.") for name in described.inherited):
            names = [name for name in attributes if not name.startswith("_")]
        else:
            names = [name for name in library_objects().labels if name in attributes]
        values = ((name, self._written(name, attributes[name], nesting)) for name in names[: 2 * _MOST_ITEMS])
        parts = [f"{name.lstrip('_')}={value}" for name, value in values if value and value != "None"]
        return f"{kind.rpartition('.')[2]}({', '.join(parts[:_MOST_ITEMS])})" if parts else None
