"""Rewrites every text in a capture, whatever field it is in, so that a new field cannot be forgotten."""

import functools
import types
import typing
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import fields, replace

from hangdoctor.model import Capture, Frame

_NOT_TEXT = (int, float, bool, type(None), Ellipsis)
_HOSTS_AT_A_TIME = 8


def may_hold_text(annotation: Any) -> bool:
    """Return whether a type may hold the job's text, as any unknown type may. A Literal is ours and must stay valid."""
    if annotation in _NOT_TEXT or typing.get_origin(annotation) is typing.Literal:
        return False
    parts = typing.get_args(annotation)
    return not parts or any(map(may_hold_text, parts))


@functools.cache
def _text_fields(kind: type[Struct]) -> tuple[str, ...]:
    """Return the fields that may hold text. Skipping the numbers keeps a capture of thousands of ranks quick."""
    return tuple(field.name for field in fields(kind) if may_hold_text(field.type))


def _is_plain(annotation: Any) -> bool:
    """Return whether a type is made of texts, numbers and tuples alone."""
    if typing.get_origin(annotation) in (tuple, typing.Union, types.UnionType):
        return all(map(_is_plain, typing.get_args(annotation)))
    return annotation is str or annotation in _NOT_TEXT


@functools.cache
def _plain_fields(kind: type[Struct]) -> frozenset[str]:
    """Return the fields whose values are quick to hash, so that equal ones can be passed over."""
    return frozenset(field.name for field in fields(kind) if _is_plain(field.type))


def _each_once(values: list[Any]) -> Iterable[Any]:
    """Return the values without repeats of one object. A capture that was read from a bundle shares its equal parts."""
    return dict(zip(map(id, values), values, strict=True)).values()


def _collect(values: Iterable[Any], texts: dict[str, None]) -> None:
    """Add the texts in `values`, which are one field of many records, so that the loops over them run in C."""
    present: list[Any] = list(filter(None, values))
    kinds = dict.fromkeys(map(type, present))
    for kind in (kind for kind in kinds if kind not in _NOT_TEXT):
        alike: list[Any] = present if len(kinds) == 1 else [value for value in present if type(value) is kind]
        if issubclass(kind, str):
            texts.update(dict.fromkeys(alike))
        elif issubclass(kind, Struct):
            records = _each_once(alike)
            for name in _text_fields(kind):
                column = map(attrgetter(name), records)
                _collect(dict.fromkeys(column) if name in _plain_fields(kind) else column, texts)
        elif issubclass(kind, dict):
            _collect(chain.from_iterable(map(dict.values, alike)), texts)
        elif issubclass(kind, Iterable):
            _collect(chain.from_iterable(_each_once(alike)), texts)


def distinct_texts(capture: Capture) -> list[str]:
    """Return each text once, field by field. The keys of dicts name our terms or variables, and are left out."""
    texts: dict[str, None] = {}
    # A few hosts at a time fit the processor's cache, which on thousands of ranks halves the time.
    for first in range(0, len(capture.snapshots), _HOSTS_AT_A_TIME):
        _collect(capture.snapshots[first : first + _HOSTS_AT_A_TIME], texts)
    _collect([replace(capture, snapshots=())], texts)
    return list(texts)


def distinct_frames(capture: Capture) -> set[Frame]:
    return {frame for snapshot in capture.snapshots for stack in snapshot.stacks for frame in stack}


def _changed(value: Any, changes: dict[str, str]) -> Any:
    if isinstance(value, str):
        return changes.get(value, value)
    if isinstance(value, Struct):
        names = _text_fields(type(value))
        return replace(value, **{name: _changed(old, changes) for name in names if (old := getattr(value, name))})
    if isinstance(value, dict):
        return {key: _changed(inner, changes) for key, inner in value.items()}
    return tuple([_changed(inner, changes) for inner in value]) if isinstance(value, Iterable) else value


def rewritten(capture: Capture, rewrite: Callable[[str], str]) -> Capture:
    """Return the capture with each text rewritten, but for the user's own rules, whose syntax could break."""
    bare = replace(capture, rules=())
    changes = {text: new for text in distinct_texts(bare) if (new := rewrite(text)) != text}
    return replace(_changed(bare, changes), rules=capture.rules) if changes else capture
