"""The rule rows in force: a user's own, checked, and then those of the libraries."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from hangdoctor.errors import InputError
from hangdoctor.knowledge import libraries, toml
from hangdoctor.knowledge.libraries import R
from hangdoctor.knowledge.mechanisms import MECHANISMS
from hangdoctor.knowledge.rows import Rules, path_pattern, pattern

_MATCHED_BY = {
    "wait": ("file", "function", "native", "kernel", "source"),
    "role": ("file", "function", "thread", "started_in", "native", "command"),
    "log": ("pattern",),
}


def _problems(rules: Rules) -> Iterator[str]:
    """Yield what is wrong with rows whose keys and types are right."""
    for number, wait in enumerate(rules.wait):
        for key, name in (("mechanism", wait.mechanism), *(("over", replaced) for replaced in wait.over)):
            if name not in MECHANISMS:
                yield f"`wait[{number}].{key}` has {name!r}, which is none of {', '.join(MECHANISMS)}"
    for table, keys in _MATCHED_BY.items():
        for number, row in enumerate(getattr(rules, table)):
            if all(getattr(row, key) is None for key in keys):
                yield f"`{table}[{number}]` needs one of {', '.join(keys)}"
            for key in (*keys, "type"):
                text = getattr(row, key, None) or ""
                try:
                    pattern(text)
                    if key == "file":
                        path_pattern(text)
                except re.error as error:
                    yield f"`{table}[{number}].{key}` is not a regular expression: {error}"


def parse_rules(text: str, origin: str) -> Rules:
    remedy = "docs/rules.md describes the format."
    try:
        rules = msgspec.convert(toml.parse(text), Rules)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{origin}: {str(error).replace('`$.', '`')}.", remedy) from None
    if problem := next(_problems(rules), None):
        raise InputError(f"{origin}: {problem}.", remedy)
    return rules


def load_rules(own: Sequence[str] = ()) -> Rules:
    """Return all rows, with the user's first whatever their priority, since the first row that matches wins."""
    parsed = []
    for text in own:
        # A file from the command line was checked there. A file from a bundle gets a gap if it does not parse.
        with contextlib.suppress(InputError):
            parsed.append(parse_rules(text, "the capture's rules"))

    def table(of: Callable[[Rules], Iterable[R]]) -> tuple[R, ...]:
        users = libraries.by_priority(row for rules in parsed for row in of(rules))
        return users + libraries.rows(of)

    return Rules(table(lambda rules: rules.wait), table(lambda rules: rules.role), table(lambda rules: rules.log))
