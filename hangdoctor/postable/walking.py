"""Goes through a capture by its types, so that no field can be forgotten."""

import functools
import typing
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any

from msgspec import NODEFAULT, Struct
from msgspec.structs import FieldInfo, fields, replace

from hangdoctor.postable.fields import KINDS, Kind
from hangdoctor.redact.texts import may_hold_text

Rule = Callable[[Any, Any], Any]
"""Takes a field's value and the record that has it, and returns what is kept of the value."""

# Reading a record's annotations takes longer than rewriting hundreds of records.
_fields = functools.cache(fields)


def _records_in(annotation: Any) -> list[type[Struct]]:
    if isinstance(annotation, type) and not typing.get_args(annotation) and issubclass(annotation, Struct):
        return [annotation]
    return [record for part in typing.get_args(annotation) for record in _records_in(part)]


def _holds_own_text(annotation: Any) -> bool:
    """Return whether a type has text that is not within a record."""
    if not _records_in(annotation):
        return may_hold_text(annotation)
    return any(map(_holds_own_text, typing.get_args(annotation)))


def _emptied(field: FieldInfo, value: object, owner: object) -> object:
    if field.default is not NODEFAULT:
        return field.default
    if field.default_factory is not NODEFAULT:
        return field.default_factory()
    if type(None) in typing.get_args(field.type):
        return None
    return (typing.get_origin(field.type) or str)()


@functools.cache
def text_fields(record: type[Struct]) -> list[FieldInfo]:
    return [field for field in _fields(record) if _holds_own_text(field.type)]


@functools.cache
def inner_records(record: type[Struct]) -> dict[str, list[type[Struct]]]:
    """Return the fields that hold other records, with the types of those."""
    types = {field.name: _records_in(field.type) for field in _fields(record) if not _holds_own_text(field.type)}
    return {name: records for name, records in types.items() if records}


def prepare(record: type[Struct]) -> None:
    """Read the annotations of this type of record, and of all below it."""
    types = [record]
    for outer in types:
        text_fields(outer)
        types += {inner for inners in inner_records(outer).values() for inner in inners} - set(types)


def texts_by_kind(records: list[Any]) -> Iterator[tuple[Kind | None, list[Any]]]:
    """Yield the values of each text field in these records, which are of one type, and in all below them."""
    if not records:
        return
    record: type[Struct] = type(records[0])
    for field in text_fields(record):
        yield KINDS.get((record, field.name)), list(filter(None, map(attrgetter(field.name), records)))
    for name in inner_records(record):
        inner = list(filter(None, map(attrgetter(name), records)))
        while inner and isinstance(inner[0], tuple):
            inner = list(chain.from_iterable(inner))
        yield from texts_by_kind(inner)


class Rewriter:
    """Applies each kind's rule. A kind with no rule is kept as it is, and a field with no kind is emptied."""

    def __init__(self, rules: Mapping[Kind, Rule]) -> None:
        self._rules = rules
        self._plan = functools.cache(self._plan_for)

    def _plan_for(self, record: type[Struct]) -> list[tuple[str, Rule]]:
        """Return the fields that may change. Most records have none, and are not entered."""
        plan: list[tuple[str, Rule]] = []
        for field in text_fields(record):
            kind = KINDS.get((record, field.name))
            rule = self._rules.get(kind) if kind else functools.partial(_emptied, field)
            if rule:
                plan.append((field.name, rule))
        inner = inner_records(record)
        return plan + [(name, self.rewritten) for name in inner if any(map(self._plan, inner[name]))]

    def rewritten(self, value: Any, owner: object = None) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.rewritten, value))
        changes = {}
        record: type[Struct] = type(value)
        for name, rule in self._plan(record):
            old = getattr(value, name)
            if old and (new := rule(old, value)) != old:
                changes[name] = new
        return replace(value, **changes) if changes else value
