"""Reads what one thread is working on: the short values in its own frames, and the path that it polls for."""

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.knowledge.paths import worth_reading
from hangdoctor.model import Frame
from hangdoctor.model.variables import MODULE, FrameLocals, Local, WantedThread
from hangdoctor.observe.cpython.line_numbers import line_of
from hangdoctor.observe.cpython.variables.expressions import Expressions
from hangdoctor.observe.cpython.variables.members import Members
from hangdoctor.observe.cpython.variables.short_values import ShortValues, named_in
from hangdoctor.observe.files import polls, syntax
from hangdoctor.observe.files.definitions import SourceFile
from hangdoctor.observe.linux.environment import all_variables, full_environment
from hangdoctor.observe.memory.reader import maps_of
from hangdoctor.observe.probe.inspected import inspected
from hangdoctor.observe.probe.origins import current_source
from hangdoctor.phrases import grouped
from hangdoctor.system.child_main import Operation

LOCALS, POLLED_PATH = "the culprit's variables", "the path that a loop polls"
_MOST_FRAMES = 4
_MOST_VALUES = 10


class ThreadValues(NamedTuple):
    frames: tuple[FrameLocals, ...]
    polled_path: str | None
    named_texts: set[tuple[str, str]]
    """The process's environment and the texts that were read, whose secrets must be taken out. They are not stored."""


def _environment(pid: int) -> set[tuple[str, str]]:
    return all_variables(pid, full_environment(pid, maps_of(pid)))


@functools.cache
def _surroundings(pid: int, file: str, line: int | None) -> list[ast.AST]:
    """Return the statements around a line, outermost first."""
    tree = SourceFile(current_source(pid, file)).around(line or 0)
    return syntax.enclosing(tree, line)[1] if tree and line else []


def _head(statement: ast.AST) -> list[ast.AST]:
    """Return a statement's own expressions, without the statements in its body."""
    return [part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr | ast.withitem)]


def _named(around: list[ast.AST], function: str) -> list[ast.expr]:
    """Return what the present statement names, and then the heads of the loops around it."""
    loops = [node for node in reversed(around[:-1]) if isinstance(node, syntax.LoopNode)]
    named = [node for statement in (*around[-1:], *loops) for node in named_in(_head(statement))]
    if function == MODULE and loops:
        # A script has no locals, and what its loop assigns serves as such.
        named += [node for node in named_in([loops[0]]) if isinstance(getattr(node, "ctx", None), ast.Store)]
    return named


def read_locals(wanted: WantedThread) -> Iterator[ThreadValues | Operation]:
    yield Operation(LOCALS)
    texts = _environment(wanted.pid)
    if (process := inspected(wanted.pid)) is None:
        return

    def read(members: Members) -> dict[tuple[int, Frame, str], str]:
        frames, reader = process.frames_of(members, wanted), ShortValues(members)
        values: dict[tuple[int, Frame, str], str] = {}
        for depth in worth_reading([frame.file for frame in frames], _MOST_FRAMES):
            frame = frames[depth]
            place = Frame(frame.function, frame.file, line_of(members.objects, frame))
            named = _named(_surroundings(wanted.pid, frame.file, place.line), frame.function)
            values |= {(depth, place, name): text for name, text in reader.of_frame(Expressions(members, frame), named)}
        texts.update(reader.texts)
        return values

    values = process.read_steadily(read).items()
    by_frame = grouped(((depth, place), Local(name, text)) for (depth, place, name), text in values)
    frames = (
        FrameLocals(place.function, place.file or "", place.line, tuple(found[:_MOST_VALUES]))
        for (_, place), found in by_frame.items()
    )
    yield ThreadValues(tuple(frames), None, texts)


def read_polled_path(wanted: WantedThread) -> Iterator[ThreadValues | Operation]:
    """Yield the path that is tested by the innermost loop of the job's own code."""
    yield Operation(POLLED_PATH)
    if (process := inspected(wanted.pid)) is None:
        return

    def read(members: Members) -> dict[str, str | None]:
        frames = process.frames_of(members, wanted)
        for depth in worth_reading([frame.file for frame in frames], _MOST_FRAMES):
            frame = frames[depth]
            around = _surroundings(wanted.pid, frame.file, line_of(members.objects, frame))
            if loops := [node for node in around if isinstance(node, syntax.LoopNode)]:
                return {"path": Expressions(members, frame).joined(polls.polled_path(loops[-1]))}
        return {}

    yield ThreadValues((), process.read_steadily(read).get("path"), _environment(wanted.pid))
