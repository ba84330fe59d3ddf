"""Rows that recognise waits, roles and log lines: the built-in ones and a user's own."""

import functools
import re
from collections.abc import Sequence
from typing import Literal

import msgspec

from hangdoctor.errors import InputError
from hangdoctor.knowledge import toml
from hangdoctor.knowledge.mechanisms import MECHANISMS, Mechanism, RowTrait
from hangdoctor.model import Cause, Frame, WaitsIn

Role = Literal[
    "launcher", "loader_worker", "pool_worker", "helper", "child_start",
    "background", "executor", "event_loop", "request", "exiting", "computing",
]  # fmt: skip


class Row(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str


class FrameRow(Row, frozen=True, kw_only=True):
    file: str | None = None
    function: str | None = None

    def matches(self, frame: Frame) -> bool:
        if frame.file is None or (self.file is None and self.function is None):
            return False
        # py-spy 0.4.4 prints qualified names for 3.11 and later; nearly everything else prints bare ones.
        bare = frame.function.rpartition(".")[2]
        return (self.function is None or bool(pattern(self.function).fullmatch(bare))) and (
            self.file is None or bool(pattern(f"(?:^|/)(?:{self.file})$").search(frame.file))
        )


class WaitRow(FrameRow, frozen=True, kw_only=True):
    mechanism: Mechanism
    doing: str
    native: str | None = None
    kernel: str | None = None
    source: str | None = None
    over: tuple[Mechanism, ...] = ()
    innermost: bool = False
    enclosing: bool = False
    type: str | None = None
    """The class in a qualified function name, which is empty where only the bare name is known."""
    traits: tuple[RowTrait, ...] = ()
    operation: str = "{function}"
    """Ranks in different operations do not match. Empty where it cannot be told."""

    def __post_init__(self) -> None:
        if unknown := [name for name in (self.mechanism, *self.over) if name not in MECHANISMS]:
            raise ValueError(f"Invalid enum value {unknown[0]!r}; the mechanisms are {', '.join(MECHANISMS)}")

    def matches(self, frame: Frame) -> bool:
        return super().matches(frame) and (self.type is None or bool(pattern(self.type).fullmatch(type_of(frame))))


def type_of(frame: Frame) -> str:
    return frame.function.rpartition(".")[0].rpartition(".")[2]


class RoleRow(FrameRow, frozen=True, kw_only=True):
    role: Role
    thread: str | None = None
    command: str | None = None


class LogRow(Row, frozen=True, kw_only=True):
    pattern: str
    says: str
    cause: Cause = "unknown"
    waits_in: WaitsIn = "none"
    stalled: bool = False
    last: bool = False


class Rules(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    wait: tuple[WaitRow, ...] = ()
    role: tuple[RoleRow, ...] = ()
    log: tuple[LogRow, ...] = ()


_MATCHED_BY = {
    "wait": ("file", "function", "native", "kernel", "source"),
    "role": ("file", "function", "thread", "command"),
    "log": ("pattern",),
}


@functools.cache
def pattern(text: str) -> re.Pattern[str]:
    return re.compile(text)


def parse_rules(text: str, origin: str) -> Rules:
    remedy = "Rule rows are described in docs/architecture.md."
    try:
        rules = msgspec.convert(toml.parse(text), Rules)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{origin}: {str(error).replace('`$.', '`')}.", remedy) from None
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


@functools.cache
def _built_in() -> list[Rules]:
    return [msgspec.convert(toml.beside(__file__, name), Rules) for name in ("waits.toml", "roles.toml", "logs.toml")]


def load_rules(own: Sequence[str] = ()) -> Rules:
    """The first row that matches a frame wins, so the user's rows come first."""
    sets = [*(parse_rules(text, "the capture's rules") for text in own), *_built_in()]
    return Rules(
        wait=tuple(row for rules in sets for row in rules.wait),
        role=tuple(row for rules in sets for row in rules.role),
        log=tuple(row for rules in sets for row in rules.log),
    )
