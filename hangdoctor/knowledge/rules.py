"""The rule rows in force: a user's own, checked, and then those of the libraries."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from hangdoctor.errors import InputError
from hangdoctor.knowledge import libraries, toml
from hangdoctor.knowledge.mechanisms import MECHANISMS
from hangdoctor.knowledge.rows import LogRow, Role, Row, Rules, WaitRow, pattern, type_of

__all__ = ["LogRow", "Role", "Rules", "WaitRow", "load_rules", "parse_rules", "pattern", "type_of"]

R = TypeVar("R", bound=Row)

_MATCHED_BY = {
    "wait": ("file", "function", "native", "kernel", "source"),
    "role": ("file", "function", "thread", "started_in", "native", "command"),
    "log": ("pattern",),
}


def parse_rules(text: str, origin: str) -> Rules:
    remedy = "Rule rows are described in docs/rules.md."
    try:
        rules = msgspec.convert(toml.parse(text), Rules)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{origin}: {str(error).replace('`$.', '`')}.", remedy) from None
    for number, wait in enumerate(rules.wait):
        for key, name in (("mechanism", wait.mechanism), *(("over", each) for each in wait.over)):
            if name not in MECHANISMS:
                problem = f"{origin}: `wait[{number}].{key}` has {name!r}, which is none of {', '.join(MECHANISMS)}."
                raise InputError(problem, remedy)
    for table, keys in _MATCHED_BY.items():
        for number, row in enumerate(getattr(rules, table)):
            given = [key for key in keys if getattr(row, key) is not None]
            if not given:
                raise InputError(f"{origin}: `{table}[{number}]` needs one of {', '.join(keys)}.", remedy)
            for key in given + ["type"] * bool(getattr(row, "type", None)):
                try:
                    pattern(getattr(row, key))
                    if key == "file":
                        pattern(f"(?:^|/)(?:{row.file})$")
                except re.error as error:
                    raise InputError(
                        f"{origin}: `{table}[{number}].{key}` is not a regular expression: {error}.", remedy
                    ) from None
    return rules


def load_rules(own: Sequence[str] = ()) -> Rules:
    """The first row that matches a frame wins, so the user's rows come first, whatever their priority."""
    parsed = []
    for text in own:
        # A file from the command line was checked there. One from a bundle has a gap if it does not parse.
        with contextlib.suppress(InputError):
            parsed.append(parse_rules(text, "the capture's rules"))

    def table(of: Callable[[Rules], Iterable[R]]) -> tuple[R, ...]:
        users = libraries.by_priority(row for rules in parsed for row in of(rules))
        return users + libraries.by_priority(row for rules in libraries.built_in() for row in of(rules))

    return Rules(table(lambda each: each.wait), table(lambda each: each.role), table(lambda each: each.log))
