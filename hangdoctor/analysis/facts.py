"""What the analysis has to say, without the words. Each key has its sentence in report/wording/templates/."""

from typing import NamedTuple


class Fact(NamedTuple):
    key: str
    values: dict[str, object]


def fact(key: str, /, **values: object) -> Fact:
    return Fact(key, values)
