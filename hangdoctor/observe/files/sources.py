"""The source lines of frames, and the loops and locks around them. The analysis cannot come back for them."""

import ast
import contextlib
import io
import os
import re
import time
import tokenize
import warnings
from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.formats.code_lines import without_comments, without_contents
from hangdoctor.knowledge.calls import effect_of
from hangdoctor.knowledge.names import BACKWARD
from hangdoctor.knowledge.paths import is_library
from hangdoctor.knowledge.variables import RANK_TEST
from hangdoctor.model import Gap, Guard, SourceLine
from hangdoctor.observe.files.inputs import takes_input
from hangdoctor.observe.files.job_files import regular_file
from hangdoctor.observe.files.loops import describe_loop, is_one_try_of_a_poll
from hangdoctor.observe.files.polls import exit_test
from hangdoctor.observe.files.syntax import LoopNode, enclosing, own_nodes
from hangdoctor.observe.files.timeouts import is_rearmed, works_at_timeout
from hangdoctor.observe.linux.environment import INLINE, command_of, inline_program
from hangdoctor.phrases import shortened
from hangdoctor.system import procfs
from hangdoctor.system.child_main import Operation

_MOST_BYTES = 2 << 20
_MOST_CHARACTERS = 240
_MOST_BACKWARD_LINES = 2
_LINES_AROUND = 3
# A process's start is rounded down to a tick of the kernel's clock.
_START_ERROR_S = 0.03
_SETS_AN_ALARM = re.compile(r"(signal\.)?(alarm|setitimer)")


class Edited(Exception):
    """The file is newer than the process, which may still run what it said before."""


def _program_age_s(pid: int) -> float:
    """Return how long ago the process's program started. A forked child runs the code that its parent had read."""
    stat = procfs.stat(pid)
    while stat and stat.forked and stat.parent > 1:
        if not (parent := procfs.stat(stat.parent)):
            break
        stat = parent
    return stat.age_s if stat else 0


def source_text(pid: int, file: str) -> str | None:
    if file.startswith(INLINE) and (inline := inline_program(command_of(pid))):
        return inline[1]
    with contextlib.suppress(OSError, SyntaxError, LookupError), regular_file(pid, file) as source:
        if time.time() - os.fstat(source.fileno()).st_mtime + _START_ERROR_S < _program_age_s(pid):
            raise Edited
        data = source.read(_MOST_BYTES)
        return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0], "backslashreplace")
    return None


def parsed(text: str) -> ast.AST | None:
    # The job may run a newer Python than ours.
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)
    return None


def read_sources(
    wanted: dict[str, tuple[int, set[int]]], with_backward: bool = False
) -> Iterator[SourceLine | Gap | Operation]:
    """Yield the wanted lines. `wanted` has, for each file, a process that runs it and the line numbers.

    `with_backward` adds the lines that call backward(), whose collectives are recorded without Python frames.
    """
    for file, (pid, numbers) in wanted.items():
        yield Operation(f"the lines of {file}")
        try:
            text = source_text(pid, file)
        except Edited:
            yield Gap("mismatch", f"the lines of {file}", "the file was changed after the job started")
            continue
        if text:
            searched = text.split("\n") if with_backward else []
            backward = [number for number, line in enumerate(searched, 1) if BACKWARD.match(line)]
            yield from describe_lines(file, text, numbers.union(backward[:_MOST_BACKWARD_LINES]))


def describe_lines(file: str, text: str, numbers: set[int]) -> list[SourceLine]:
    lines = text.replace("\r\n", "\n").split("\n")
    tree = None if is_library(file) else parsed(text)
    is_own_python = tree is not None or (file.endswith(".py") and not is_library(file))
    code = without_contents("\n".join(lines)) if is_own_python else []
    described = []
    for number in sorted(numbers):
        if 0 < number <= len(lines):
            line_text = shortened(lines[number - 1].strip(), _MOST_CHARACTERS)
            nearby = range(max(1, number - _LINES_AROUND), min(len(code), number + _LINES_AROUND) + 1)
            excerpt = tuple((near, shortened(code[near - 1], _MOST_CHARACTERS)) for near in nearby)
            source = SourceLine(file, number, line_text, excerpt=excerpt)
            described.append(source if tree is None else _with_surroundings(source, tree, lines))
    return described


def _test_text(node: ast.If | ast.While, lines: list[str]) -> str:
    test = without_comments("\n".join(lines[node.lineno - 1 : node.test.end_lineno]))
    return shortened(" ".join(part.strip() for part in test.split("\n")), _MOST_CHARACTERS)


def _tests_the_rank(node: ast.If) -> bool:
    return bool(RANK_TEST.search(ast.unparse(node.test)))


def _guard(around: list[ast.AST], line: int, lines: list[str]) -> Guard | None:
    """Return the innermost test of the rank that the line is under, or else the innermost `if`."""
    tests = [node for node in reversed(around) if isinstance(node, ast.If) and line >= node.body[0].lineno]
    tests = [node for node in tests if "__name__" not in ast.unparse(node.test)]
    if not tests:
        return None
    node = next(filter(_tests_the_rank, tests), tests[0])
    in_else = bool(node.orelse) and line >= node.orelse[0].lineno
    branch = node.orelse if in_else else node.body
    return Guard(node.lineno, _test_text(node, lines), branch[0].lineno, branch[-1].end_lineno or line, in_else)


def _exit_guard(blocks: list[ast.AST], line: int, lines: list[str]) -> Guard | None:
    """Return an earlier test such as `if rank != 0: return`, which guards all that follows it."""
    for body in (getattr(block, "body", []) for block in reversed(blocks)):
        last = (body[-1].end_lineno or 0) if body else 0
        for node in body[::-1]:
            leaves = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return | ast.Continue)
            end = node.end_lineno or line
            if leaves and end < line <= last and _tests_the_rank(node):
                return Guard(node.lineno, _test_text(node, lines), end + 1, last, after_exit=True)
    return None


def _decorator_guard(scope: ast.AST) -> Guard | None:
    """Return a decorator such as @rank_zero_only."""
    if isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef):
        for decorator in scope.decorator_list:
            if (name := _name(decorator)) and RANK_TEST.search(name):
                return Guard(decorator.lineno, f"@{name}", scope.lineno, scope.end_lineno or scope.lineno)
    return None


def _exit_test(loop: LoopNode, lines: list[str]) -> Guard | None:
    if (node := exit_test(loop)) is None:
        return None
    return Guard(node.lineno, _test_text(node, lines), loop.lineno, loop.end_lineno or loop.lineno)


def _locks(calls: list[ast.Call], around: list[ast.AST], line: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of the locks that the line takes, and of the locks that are held there."""
    takes: list[str] = []
    holds: list[str] = []
    for node in around:
        if isinstance(node, ast.With | ast.AsyncWith):
            entering = line < node.body[0].lineno or line == node.lineno
            (takes if entering else holds).extend(filter(None, (_name(item.context_expr) for item in node.items)))
    called = (call.func for call in calls if isinstance(call.func, ast.Attribute))
    methods = (method for method in called if method.attr in ("acquire", "release"))
    uses = [(method.lineno, method.attr, name) for method in methods if (name := _name(method.value))]
    for call_line, method, name in sorted(uses):
        if call_line == line and method == "acquire":
            takes.append(name)
        elif call_line < line and method == "acquire":
            holds.append(name)
        elif call_line < line and name in holds:
            holds.remove(name)
    return tuple(takes), tuple(holds)


def _in_its_loop(source: SourceLine, loops: list[LoopNode], tree: ast.AST, lines: list[str]) -> SourceLine:
    """Return the line with what the loops around it say. The innermost is the last."""
    loop = describe_loop(loops, tree)
    return replace(
        source,
        loop=loop,
        exit_test=_exit_test(loops[-1], lines) if "pause" in map(effect_of, loop.calls) else None,
        rearmed=is_rearmed(loops[-1], source.line),
        works_at_timeout=works_at_timeout(loops[-1], source.line),
        takes_input=takes_input(loops, source.line),
    )


def _with_surroundings(source: SourceLine, tree: ast.AST, lines: list[str]) -> SourceLine:
    """Return the line with the loop, the locks and the conditions around it."""
    line = source.line
    scope, around = enclosing(tree, line)
    calls = [node for node in own_nodes(scope) if isinstance(node, ast.Call)]
    takes, holds = _locks(calls, around, line)
    loops = [node for node in around if isinstance(node, LoopNode)]
    if is_one_try_of_a_poll(loops, tree):
        loops.pop()
    within_loop = around[around.index(loops[-1]) :] if loops else around
    on_rank = any(isinstance(node, ast.If) and _tests_the_rank(node) for node in around)
    guard = _guard(around, line, lines)
    if not on_rank and (earlier := _exit_guard([scope, *around], line, lines) or _decorator_guard(scope)):
        guard, on_rank = earlier, True
    return replace(
        _in_its_loop(source, loops, tree, lines) if loops else source,
        takes=takes,
        holds=holds,
        on_rank=on_rank,
        conditional=any(isinstance(node, ast.If | ast.ExceptHandler | ast.Match) for node in within_loop),
        guard=guard,
        after_alarm=any(_SETS_AN_ALARM.fullmatch(_name(call.func) or "") for call in calls if call.lineno < line),
    )


def _name(node: ast.expr) -> str | None:
    """Return the text of a plain reference such as self.locks[i], or None if it has a call or a string in it."""
    for part in ast.walk(node):
        if isinstance(part, ast.Call) or (isinstance(part, ast.Constant) and not isinstance(part.value, int)):
            return None
    return ast.unparse(node)
