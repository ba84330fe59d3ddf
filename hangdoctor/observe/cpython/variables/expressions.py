"""The values of plain expressions in a frame, such as `self.paths[index]`. Nothing is run in the job."""

import ast
import functools
import posixpath

from hangdoctor.observe.cpython.interpreter import PythonFrame
from hangdoctor.observe.cpython.objects import MOST_ITEMS
from hangdoctor.observe.cpython.variables.members import DICTS, SEQUENCES, Members

_PATHS = ("PosixPath", "PurePosixPath")
_JOINS = ("os.path.join", "path.join", "osp.join", "Path", "pathlib.Path", "str", "os.fspath")


def text_of(members: Members, address: int) -> str | None:
    """Return a str's text, or a pathlib path's. A path has its parts in `_parts`, and from 3.12 in `_raw_paths`."""
    objects, kind = members.objects, members.objects.type_name(address)
    if kind == "str":
        return objects.text(address)
    if kind not in _PATHS:
        return None
    own = members.classes.attributes(address)
    if text := objects.text(own.get("_str", 0)):
        return text
    table = own.get("_raw_paths") or own.get("_parts")
    parts = [objects.text(part) for part in objects.items(table)] if table else []
    return posixpath.join(*parts) if parts and all(parts) else None


class Expressions:
    def __init__(self, members: Members, frame: PythonFrame) -> None:
        self._members, self._objects, self._frame = members, members.objects, frame
        self.locals = members.of_frame(frame)

    @functools.cached_property
    def _globals(self) -> dict[str, int]:
        return self._members.globals_of(self._frame)

    def address(self, node: ast.expr) -> int | None:
        """Return the object that a name, an attribute or an item stands for, or None."""
        match node:
            case ast.Name(id=name):
                return self.locals.get(name) or self._globals.get(name)
            case ast.Attribute(value=inner, attr=name) if holder := self.address(inner):
                member = self._members.attributes(holder).get(name)
                return member and self._members.unwrapped(member)
            case ast.Subscript(value=inner, slice=index) if holder := self.address(inner):
                key = self._key(index)
                return None if key is None else self._item(holder, key)
        return None

    def _key_at(self, address: int) -> int | str | None:
        kind = self._objects.type_name(address)
        if kind == "str":
            return self._objects.text(address)
        number = self._objects.number(address) if kind == "int" else self._objects.numpy_number(address)
        return number if isinstance(number, int) else None

    def _key(self, node: ast.expr) -> int | str | None:
        if isinstance(node, ast.Constant):
            return node.value if isinstance(node.value, int | str) else None
        return self._key_at(self.address(node) or 0)

    def _item(self, holder: int, key: int | str) -> int | None:
        objects, kind = self._objects, self._objects.type_name(holder)
        if kind in DICTS:
            return next((value for stored, value in objects.entries(holder) if self._key_at(stored) == key), None)
        if kind not in SEQUENCES or not isinstance(key, int) or not 0 <= key < objects.length(holder):
            return None
        start = objects.field(holder, "list_items") if kind == "list" else holder + objects.layout["tuple_items"]
        return objects.memory.word(start + 8 * key)

    def path(self, node: ast.expr) -> str | None:
        """Return the text of an expression that builds a path, or None if any part of it is not known."""
        match node:
            case ast.Constant(value=str() as text):
                return text
            case ast.BinOp(op=ast.Div()):
                return self.joined([node.left, node.right])
            case ast.BinOp(op=ast.Add()):
                parts = self._texts([node.left, node.right])
                return None if parts is None else "".join(parts)
            case ast.JoinedStr(values=values):
                parts = self._texts(values)
                return None if parts is None else "".join(parts)
            case ast.FormattedValue(conversion=-1):
                return self._formatted(node)
            case ast.Call(func=function, args=[_, *_]) if ast.unparse(function) in _JOINS:
                return self.joined(node.args)
        whole = text_of(self._members, self.address(node) or 0)
        return whole if whole is None or len(whole) < MOST_ITEMS else None

    def _texts(self, nodes: list[ast.expr]) -> list[str] | None:
        texts = [text for text in map(self.path, nodes) if text is not None]
        return texts if len(texts) == len(nodes) else None

    def joined(self, nodes: list[ast.expr]) -> str | None:
        parts = self._texts(nodes)
        return posixpath.join(*parts) if parts else None

    def _formatted(self, field: ast.FormattedValue) -> str | None:
        form = self.path(field.format_spec) if field.format_spec else ""
        key = self._key(field.value)
        if isinstance(key, int) and form is not None:
            # Only plain padding, as in {step:06d}: the job's own width could be of any size.
            is_plain = len(form) <= len("016d") and form.removesuffix("d").strip("0123456789") == ""
            return format(key, form) if is_plain else None
        return self.path(field.value) if form == "" else None
