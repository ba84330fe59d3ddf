"""What the source of a loop says: how it is left, what a round calls, and what it assigns."""

import ast
import re
from collections.abc import Iterable, Iterator

from hangdoctor.knowledge.calls import effect_of
from hangdoctor.model import Loop, LoopKind
from hangdoctor.observe.files.syntax import LoopNode, names_in, own_nodes

_STOP_FLAG = re.compile(r"stop|shutdown|quit|exit|closed|closing|cancel|halt|abort|kill", re.I)
_TAKES_A_FILE = re.compile(r"LOCK_NB|O_EXCL|FileExistsError")
_AWAITS_A_FILE = re.compile(r"(?!not ).*(lock.*exists|exists.*lock)", re.I)
_LEAVING = (ast.Break, ast.Return, ast.Raise)


def describe_loop(loops: list[LoopNode], module: ast.AST) -> Loop:
    """The last of `loops`, which lies within the others."""
    node = loops[-1]
    inside, retry = list(own_nodes(node)), _retry(node)
    kind, round_ = _kind(node), list(_round(node, retry))
    attempt = retry.body if retry else []
    assigned = list(_assignments(round_))
    deciding = _with_sources([*_exit_tests(node, round_)], assigned)
    needed = names_in(*_with_sources([*deciding, *attempt], assigned))
    targets = [target for targets, _ in assigned for target in targets]
    declared = {name for each in ast.walk(module) if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names}
    assigns = {each.id for each in targets if isinstance(each, ast.Name)}
    tallies = assigns - needed - declared
    used = [each if isinstance(each, ast.Call) else each.test for each in round_ if isinstance(each, ast.Call | ast.If)]
    return Loop(
        kind,
        node.lineno,
        node.end_lineno or node.lineno,
        exits=any(isinstance(each, _LEAVING) for each in inside),
        retries=retry is not None,
        until_stopped=any(_STOP_FLAG.search(ast.unparse(each)) for each in _with_bindings(deciding, module)),
        takes_lock_file=kind != "for" and _takes_lock_file(node, retry),
        calls=_sorted(_dotted(each.func) for each in round_ if isinstance(each, ast.Call)),
        tests=_sorted(name for each in (*deciding, *attempt) for name in _consulted(each)),
        stores=any(not isinstance(each, ast.Name) or each.id in declared for each in targets)
        or any(map(_hands_over, round_)),
        assigns=_sorted(assigns),
        tallies=_sorted(tallies),
        reported=_sorted(tallies & names_in(*_with_sources(list(used), assigned))),
        clocks=_sorted(_clocks(assigned)),
        attempt=(retry.body[0].lineno, retry.body[-1].end_lineno or retry.lineno) if retry else None,
        nested=any(_kind(each) != "for" for each in loops[:-1]),
        counters=_counters(node),
        outer_counters=_counters(loops[-2]) if loops[1:] else (),
        has_deadline=_has_deadline(node, assigned),
    )


def is_one_try_of_a_poll(loops: list[LoopNode], module: ast.AST) -> bool:
    """Return whether the innermost loop polls until a deadline, and the one around it only sets the next deadline."""
    if len(loops) < 2 or not describe_loop(loops, module).has_deadline:
        return False
    outer = describe_loop(loops[:-1], module)
    only_waits = "unknown" not in map(effect_of, outer.calls or ()) and not outer.stores
    polls = outer.kind != "for" and "outside" in map(effect_of, outer.tests)
    return polls and only_waits and set(outer.assigns) <= set(outer.clocks)


def is_rearmed(node: LoopNode, line: int) -> bool:
    """Whether the line is in a `try` that, when it fails, is simply tried again with no work in between."""
    for at, attempt in enumerate(node.body):
        if isinstance(attempt, ast.Try) and attempt.body[0].lineno <= line <= (attempt.body[-1].end_lineno or 0):
            before = [statement for statement in attempt.body if (statement.end_lineno or 0) < line]
            skips = all(isinstance(handler.body[-1], (ast.Continue, *_LEAVING)) for handler in attempt.handlers)
            path: list[ast.AST] = [*node.body[:at], *before, *attempt.handlers, *(() if skips else node.body[at + 1 :])]
            calls = (each for step in path for each in ast.walk(step) if isinstance(each, ast.Call))
            return all(effect_of(_dotted(each.func)) != "unknown" for each in calls)
    return False


def _hands_over(node: ast.AST) -> bool:
    """An awaited call is judged as any call is."""
    if isinstance(node, ast.Await):
        return not isinstance(node.value, ast.Call)
    return isinstance(node, ast.Yield | ast.YieldFrom | ast.Delete)


def _sorted(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names)))


def _kind(node: LoopNode) -> LoopKind:
    if not isinstance(node, ast.While):
        return (
            "endless" if ast.unparse(node.iter).removeprefix("itertools.").startswith(("count(", "cycle(")) else "for"
        )
    test = node.test
    negated = isinstance(test, ast.UnaryOp) or (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is))
    return "endless" if isinstance(test, ast.Constant) else "until" if negated else "while"


def _leaves(statements: list[ast.stmt]) -> bool:
    return any(isinstance(each, _LEAVING) for each in statements)


def _retry(node: LoopNode) -> ast.Try | None:
    """A `try` whose success always leaves the loop, and whose failure may not."""
    for at, each in enumerate(node.body):
        if isinstance(each, ast.Try) and any(not _leaves(handler.body) for handler in each.handlers):
            success = each.body + each.orelse
            if all(isinstance(handler.body[-1], (ast.Continue, *_LEAVING)) for handler in each.handlers):
                success = success + node.body[at + 1 :]
            goes_round = any(isinstance(inner, ast.Continue) for statement in success for inner in ast.walk(statement))
            if _leaves(success) and not goes_round:
                return each
    return None


def _round(node: LoopNode, retry: ast.Try | None) -> Iterator[ast.AST]:
    """All that runs in a round after which another follows."""
    pending: list[ast.AST] = [node.test] if isinstance(node, ast.While) else []
    for statement in node.body:
        pending.append(statement)
        if statement is retry and not _leaves(retry.body + retry.orelse):
            break
    yield node
    while pending:
        yield (child := pending.pop())
        if child is retry:
            pending += [*retry.handlers, *retry.finalbody]
        elif isinstance(child, ast.If) and _leaves(child.body):
            pending += [child.test, *child.orelse]
        else:
            pending += ast.iter_child_nodes(child)


def _exit_tests(node: LoopNode, round_: list[ast.AST]) -> Iterator[ast.AST]:
    """The tests that end the loop. One that only leads to `raise` is a timeout, and is left out."""
    if isinstance(node, ast.While):
        yield node.test
    for each in round_:
        if isinstance(each, ast.If) and any(isinstance(inner, ast.Break | ast.Return) for inner in own_nodes(each)):
            yield each.test


_Assignment = tuple[list[ast.expr], ast.expr]


def _flattened(targets: Iterable[ast.expr]) -> Iterator[ast.expr]:
    for each in targets:
        yield from _flattened(each.elts) if isinstance(each, ast.Tuple | ast.List) else (each,)


def _assignments(nodes: Iterable[ast.AST]) -> Iterator[_Assignment]:
    for each in nodes:
        if isinstance(each, ast.Assign):
            yield list(_flattened(each.targets)), each.value
        elif isinstance(each, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and each.value:
            yield [each.target], each.value
        elif isinstance(each, ast.For | ast.AsyncFor):
            yield list(_flattened([each.target])), each.iter


def _with_sources(expressions: list[ast.AST], assigned: list[_Assignment]) -> list[ast.AST]:
    """The expressions, and all that is assigned to the names in them."""
    found = list(expressions)
    for expression in found:
        names = names_in(expression)
        found += [value for targets, value in assigned if value not in found and names & names_in(*targets)]
    return found


def _with_bindings(expressions: list[ast.AST], module: ast.AST) -> list[ast.AST]:
    """With what the file binds their variables to, since `FLAG = Path("stop")` says more than its name."""
    names = names_in(*expressions)
    return expressions + [value for targets, value in _assignments(ast.walk(module)) if names & names_in(*targets)]


def _dotted(node: ast.expr) -> str:
    """Names only: the text and numbers of the source stay out of it."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "_"


def _consulted(expression: ast.AST) -> Iterator[str]:
    for each in ast.walk(expression):
        if isinstance(each, ast.Call):
            yield _dotted(each.func)
        elif isinstance(each, ast.Attribute) and effect_of(name := _dotted(each)) == "party":
            yield name


def _clocks(assigned: list[_Assignment]) -> Iterator[str]:
    for targets, value in assigned:
        sources = _with_sources([value], assigned)
        effects = {effect_of(name) for each in sources for name in _consulted(each)}
        if "clock" in effects and effects <= {"clock", "pure"}:
            yield from map(_dotted, targets)


def _counters(node: LoopNode) -> tuple[str, ...]:
    found = []
    for statement in node.body:
        if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
            found.append(statement.target.id)
        elif not isinstance(statement, LoopNode) and any(
            isinstance(inner, ast.Continue) for inner in ast.walk(statement)
        ):
            break
    return _sorted(found)


def _has_deadline(node: LoopNode, assigned: list[_Assignment]) -> bool:
    tests: list[ast.AST] = [node.test] if isinstance(node, ast.While) else []
    for inner in own_nodes(node):
        if isinstance(inner, ast.Assert) or (isinstance(inner, ast.If) and _leaves(inner.body + inner.orelse)):
            tests.append(inner.test)
    consulted = (name for test in _with_sources(tests, assigned) for name in _consulted(test))
    return "clock" in map(effect_of, consulted)


def _takes_lock_file(node: LoopNode, retry: ast.Try | None) -> bool:
    if retry:
        return bool(_TAKES_A_FILE.search(ast.unparse(retry)))
    return isinstance(node, ast.While) and bool(_AWAITS_A_FILE.match(ast.unparse(node.test)))
