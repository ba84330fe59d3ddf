"""The source lines that frames stand on, and the loops and locks around them. Analysis cannot come back for them."""

import ast
import contextlib
import io
import re
import tokenize
import warnings
from collections.abc import Iterator

from hangdoctor.knowledge.paths import is_library
from hangdoctor.model import Loop, LoopKind, SourceLine
from hangdoctor.observe.environment import INLINE, command_of, inline_program
from hangdoctor.observe.job_files import regular_file
from hangdoctor.observe.worker_main import Step

_MOST_BYTES = 2 << 20
_MOST_CHARACTERS = 240
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_RANK_TEST = re.compile(r"rank|is_(main|master|global_zero|local_main|world_process_zero)|process_index", re.I)
_STOP_FLAG = re.compile(r"stop|shutdown|quit|exit|closed|closing|cancel", re.I)
_LOCK_FILE = re.compile(
    r"LOCK_NB|O_EXCL|FileExistsError|^while (?!not )[^\n]*(lock[^\n]*exists|exists[^\n]*lock)", re.I
)


def read_sources(wanted: dict[str, tuple[int, set[int]]]) -> Iterator[list[SourceLine] | Step]:
    """`wanted` has, for each file, a process that runs it and the line numbers."""
    for file, (pid, numbers) in wanted.items():
        yield Step(f"reading {file}")
        if file.startswith(INLINE) and (inline := inline_program(command_of(pid))):
            yield describe_lines(*inline, numbers)
            continue
        with contextlib.suppress(OSError, SyntaxError, LookupError), regular_file(pid, file) as source:
            data = source.read(_MOST_BYTES)
            encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
            yield describe_lines(file, data.decode(encoding, "backslashreplace"), numbers)


def describe_lines(file: str, text: str, numbers: set[int]) -> list[SourceLine]:
    lines = text.replace("\r\n", "\n").split("\n")
    tree = None
    if not is_library(file):
        # The job may run a newer Python than ours.
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    return [
        _describe(SourceLine(file, number, lines[number - 1].strip()[:_MOST_CHARACTERS]), tree)
        for number in sorted(numbers)
        if 0 < number <= len(lines)
    ]


def _describe(found: SourceLine, tree: ast.AST | None) -> SourceLine:
    if tree is None:
        return found
    line, scope = found.line, tree
    around: list[ast.AST] = []
    while inner := next((child for child in _statements(around[-1] if around else scope) if _spans(child, line)), None):
        if isinstance(inner, _FUNCTIONS) and inner.lineno < line:
            scope, around = inner, []
        else:
            around.append(inner)
    takes: list[str] = []
    holds: list[str] = []
    for node in around:
        if isinstance(node, ast.With | ast.AsyncWith):
            entering = line < node.body[0].lineno or line == node.lineno
            (takes if entering else holds).extend(filter(None, (_name(item.context_expr) for item in node.items)))
    for call_line, method, name in sorted(_lock_calls(scope)):
        if call_line == line and method == "acquire":
            takes.append(name)
        elif call_line < line and method == "acquire":
            holds.append(name)
        elif call_line < line and name in holds:
            holds.remove(name)
    loops = [node for node in around if isinstance(node, ast.While | ast.For | ast.AsyncFor)]
    on_rank = any(isinstance(node, ast.If) and _RANK_TEST.search(ast.unparse(node.test)) for node in around)
    loop = _loop(loops[-1]) if loops else None
    return SourceLine(found.file, line, found.text, loop, tuple(takes), tuple(holds), on_rank)


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler):
            yield child
        elif isinstance(child, ast.match_case):
            yield from child.body


def _spans(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", 0)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Everything below, less the bodies of inner functions."""
    pending = list(ast.iter_child_nodes(node))
    while pending:
        yield (child := pending.pop())
        if not isinstance(child, _FUNCTIONS):
            pending += ast.iter_child_nodes(child)


def _name(node: ast.expr) -> str | None:
    """Of a plain reference such as self.locks[i]. Anything with a call or a string in it is left out."""
    for part in ast.walk(node):
        if isinstance(part, ast.Call) or (isinstance(part, ast.Constant) and not isinstance(part.value, int)):
            return None
    return ast.unparse(node)


def _lock_calls(scope: ast.AST) -> Iterator[tuple[int, str, str]]:
    for node in _own_nodes(scope):
        called = node.func if isinstance(node, ast.Call) else None
        if (
            isinstance(called, ast.Attribute)
            and called.attr in ("acquire", "release")
            and (name := _name(called.value))
        ):
            yield called.lineno, called.attr, name


def _loop(node: ast.While | ast.For | ast.AsyncFor) -> Loop:
    inside = list(_own_nodes(node))
    kind: LoopKind
    if isinstance(node, ast.While):
        test = node.test
        negated = isinstance(test, ast.UnaryOp) or (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is))
        kind = "endless" if isinstance(test, ast.Constant) else "until" if negated else "while"
    else:
        kind = (
            "endless" if ast.unparse(node.iter).removeprefix("itertools.").startswith(("count(", "cycle(")) else "for"
        )
    return Loop(
        kind,
        node.lineno,
        node.end_lineno or node.lineno,
        exits=any(isinstance(each, ast.Break | ast.Return | ast.Raise) for each in inside),
        bare=len(node.body) == 1 and isinstance(node.body[0], ast.Expr | ast.Pass | ast.Continue),
        retries=any(isinstance(each, ast.Try) and _is_retry(each) for each in inside),
        until_stopped=kind == "until"
        and isinstance(node, ast.While)
        and bool(_STOP_FLAG.search(ast.unparse(node.test))),
        takes_lock_file=bool(_LOCK_FILE.search(ast.unparse(node))) and kind != "for",
    )


def _is_retry(attempt: ast.Try) -> bool:
    def leaves(statements: list[ast.stmt]) -> bool:
        return any(isinstance(each, ast.Break | ast.Return | ast.Raise) for each in statements)

    return leaves(attempt.body + attempt.orelse) and any(not leaves(handler.body) for handler in attempt.handlers)
