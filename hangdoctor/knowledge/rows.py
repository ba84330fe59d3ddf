"""Rows that recognise waits, roles and log lines, as they appear in a library's file or in a user's."""

import functools
import re
from typing import Literal

import msgspec

from hangdoctor.knowledge.mechanisms import Mechanism, RowTrait
from hangdoctor.model import Cause, Frame, WaitsIn

Role = Literal[
    "launcher", "loader_worker", "pool_worker", "helper", "child_start",
    "background", "executor", "event_loop", "request", "exiting", "computing", "service", "store",
    "acceptor", "cell", "work", "work_host", "output", "task_loop", "callback", "stage", "task",
    "compiler", "compile_pool", "compiling", "gpu_code", "tensor_code", "distributed", "first_collective",
    "transfers", "message_reader", "queue_worker", "file_follower",
]  # fmt: skip


class Row(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    priority: int = 0
    """Higher rows are tried first. Rows of one file with the same priority keep their order."""


class FrameRow(Row, frozen=True, kw_only=True):
    file: str | None = None
    function: str | None = None

    def matches(self, frame: Frame) -> bool:
        if frame.file is None or (self.file is None and self.function is None):
            return False
        # py-spy 0.4.4 prints qualified names for 3.11 and later; nearly everything else prints bare ones.
        if self.function is not None and not _is_whole_match(self.function, frame.name):
            return False
        return self.file is None or bool(path_pattern(self.file).search(frame.file))


class WaitRow(FrameRow, frozen=True, kw_only=True):
    """A thread starts with the mechanism of its system call, or "unseen" if none was read.

    Rows are then tried on its kernel frames, native frames (as "function [library]"), source line and Python frames,
    from the innermost out to the user's own code. For each, the first row that applies replaces the mechanism. So the
    innermost frame gives the mechanism, and the enclosing library the purpose.
    """

    name: str
    mechanism: Mechanism
    doing: str
    """`{function}` and `{type}` are the frame's, and `{inner}` is the label that this row replaces."""
    native: str | None = None
    kernel: str | None = None
    source: str | None = None
    """A group named `function` in this pattern gives {function}."""
    over: tuple[Mechanism, ...] = ()
    innermost: bool = False
    enclosing: bool = False
    """The row skips the innermost Python frame. With `native`, it skips threads that have no Python frames."""
    type: str | None = None
    """The class in a qualified function name, which is empty where only the bare name is known."""
    traits: tuple[RowTrait, ...] = ()
    operation: str = "{function}"
    """Ranks in different operations do not match. Empty where it cannot be told."""

    def matches(self, frame: Frame) -> bool:
        return super().matches(frame) and (self.type is None or _is_whole_match(self.type, type_of(frame)))


def type_of(frame: Frame) -> str:
    return frame.function.rpartition(".")[0].rpartition(".")[2]


def native_text(frame: Frame) -> str:
    """Return a native or kernel frame in the form that rows match."""
    return f"{frame.function} [{frame.library or ''}]"


class RoleRow(FrameRow, frozen=True, kw_only=True):
    name: str
    role: Role
    thread: str | None = None
    started_in: str | None = None
    """The native frame, as "function [library]", in which a thread with no Python in it began."""
    native: str | None = None
    """Any native frame of a thread that waits."""
    command: str | None = None


class LogRow(Row, frozen=True, kw_only=True):
    """Groups named culprit, hours, minutes, seconds and ms in the pattern are read.

    With `waiter`, a rank that waits, and `size`, the one rank that does not log the line is blamed.
    With `local_rank`, the writer's own number, `culprit` counts within the writer's node or group.
    """

    name: str
    pattern: str
    says: str
    cause: Cause = "unknown"
    waits_in: WaitsIn = "none"
    stalled: bool = False
    """The line shows a stall by itself."""
    fatal: bool = False
    """The job ends itself after this line, so a watchdog writes a bundle afterwards."""
    now: str | None = None
    """What to do, in place of the advice for its cause."""
    first_collective: bool = False
    """A log that ends in the line has stopped at the job's first collective on its GPUs."""
    last: bool = False
    """The line counts only at the end of a log."""
    passing: bool = False
    """A healthy job may log the line too, so it does not count where the log goes on to show work.

    With `last`, the longest log must end in the line, since a rank that logs nothing after start-up always does.
    """


class Rules(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    wait: tuple[WaitRow, ...] = ()
    role: tuple[RoleRow, ...] = ()
    log: tuple[LogRow, ...] = ()


@functools.cache
def pattern(text: str) -> re.Pattern[str]:
    return re.compile(text)


@functools.cache
def path_pattern(text: str) -> re.Pattern[str]:
    """Return the pattern of a row's `file`, which matches the last parts of a path."""
    return re.compile(f"(?:^|/)(?:{text})$")


@functools.cache
def _plain_names(text: str) -> frozenset[str] | None:
    return frozenset(text.split("|")) if text.replace("|", "_").isidentifier() else None


def _is_whole_match(text: str, name: str) -> bool:
    """Return whether the pattern matches the whole name. Compiling plain lists of names would outlast the analysis."""
    names = _plain_names(text)
    return bool(pattern(text).fullmatch(name)) if names is None else name in names
