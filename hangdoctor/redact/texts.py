"""Rewrites every text in a capture, whatever field it is in, so that a new field cannot be forgotten."""

import functools
import typing
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import fields, replace

from hangdoctor.model import Capture

_NOT_TEXT = (int, float, bool, type(None), Ellipsis)
_HOSTS_AT_A_TIME = 8


def may_hold_text(annotation: Any) -> bool:
    """A Literal is our own word, and must stay valid. A type that is not known here is searched."""
    if annotation in _NOT_TEXT or typing.get_origin(annotation) is typing.Literal:
        return False
    parts = typing.get_args(annotation)
    return not parts or any(map(may_hold_text, parts))


@functools.cache
def _text_fields(kind: type[Struct]) -> tuple[str, ...]:
    """Most fields are numbers. Skipping them by type keeps a capture of thousands of ranks quick."""
    return tuple(field.name for field in fields(kind) if may_hold_text(field.type))


def _collect(values: Iterable[Any], found: dict[str, None]) -> None:
    """`values` are one field of many records, so that the loops over them run in C."""
    present: list[Any] = list(filter(None, values))
    kinds = dict.fromkeys(map(type, present))
    for kind in (each for each in kinds if each not in _NOT_TEXT):
        alike: list[Any] = present if len(kinds) == 1 else [each for each in present if type(each) is kind]
        if issubclass(kind, str):
            found.update(dict.fromkeys(alike))
        elif issubclass(kind, Struct):
            for name in _text_fields(kind):
                _collect(map(attrgetter(name), alike), found)
        elif issubclass(kind, dict):
            _collect(chain.from_iterable(map(dict.values, alike)), found)
        elif issubclass(kind, Iterable):
            _collect(chain.from_iterable(alike), found)


def distinct_texts(capture: Capture) -> list[str]:
    """Field by field. The keys of dicts are names of ours or of variables, and are left out."""
    found: dict[str, None] = {}
    # A few hosts at a time fit the processor's cache, which on thousands of ranks halves the time.
    for at in range(0, len(capture.snapshots), _HOSTS_AT_A_TIME):
        _collect(capture.snapshots[at : at + _HOSTS_AT_A_TIME], found)
    _collect([replace(capture, snapshots=())], found)
    return list(found)


def _changed(value: Any, changes: dict[str, str]) -> Any:
    if isinstance(value, str):
        return changes.get(value, value)
    if isinstance(value, Struct):
        names = _text_fields(type(value))
        return replace(value, **{name: _changed(old, changes) for name in names if (old := getattr(value, name))})
    if isinstance(value, dict):
        return {key: _changed(each, changes) for key, each in value.items()}
    return tuple([_changed(each, changes) for each in value]) if isinstance(value, Iterable) else value


def rewritten(capture: Capture, rewrite: Callable[[str], str]) -> Capture:
    """The user's own rules are left alone: a change could break their syntax."""
    bare = replace(capture, rules=())
    changes = {text: new for text in distinct_texts(bare) if (new := rewrite(text)) != text}
    return replace(_changed(bare, changes), rules=capture.rules) if changes else capture
