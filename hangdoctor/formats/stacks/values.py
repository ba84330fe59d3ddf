"""A local variable as py-spy and pystack print it."""

import re

from hangdoctor.model import Value

_OBJECT = re.compile(r"<([\w.]{1,80})(?: object)? at (0x[0-9a-fA-F]{1,15})>")
_INTEGER = re.compile(r"-?\d{1,18}")
_FLOAT = re.compile(r"-?\d{1,18}\.\d{1,30}(e[-+]?\d{1,2})?")
_BY_FIRST_CHARACTER = {'"': "str", "'": "str", "[": "list", "(": "tuple", "{": "dict"}


def local_value(depth: int, name: str, text: str, address: int | None = None) -> Value:
    """Return what is kept of a variable: a number, or a type and an address, but never the text."""
    if match := _OBJECT.fullmatch(text):
        return Value(depth, name, match[1], int(match[2], 16))
    if _INTEGER.fullmatch(text):
        return Value(depth, name, "int", number=int(text))
    if _FLOAT.fullmatch(text):
        return Value(depth, name, "float", number=float(text))
    if text in ("None", "True", "False"):
        return Value(depth, name, "NoneType" if text == "None" else "bool")
    return Value(depth, name, _BY_FIRST_CHARACTER.get(text[:1]), address)
