"""What the source of a loop says: how it is left, and what an iteration calls and assigns."""

import ast
import re
from collections.abc import Iterable, Iterator

from hangdoctor.knowledge.calls import effect_of
from hangdoctor.knowledge.names import STOP_FLAG
from hangdoctor.model import Loop, LoopKind
from hangdoctor.observe.files.syntax import LoopNode, names_in, own_nodes

_TAKES_A_FILE = re.compile(r"LOCK_NB|O_EXCL|FileExistsError")
_AWAITS_A_FILE = re.compile(r"(?!not ).*(lock.*exists|exists.*lock)", re.I)
_LEAVING = (ast.Break, ast.Return, ast.Raise)

_Assignment = tuple[list[ast.expr], ast.expr]
"""The targets, and the value."""


def describe_loop(loops: list[LoopNode], module: ast.AST) -> Loop:
    """Describe the last of `loops`, which lies within the others."""
    loop = loops[-1]
    kind, retry = loop_kind(loop), _retry(loop)
    iteration = list(_iteration(loop, retry))
    attempt = retry.body if retry else []
    assigned = list(_assignments(iteration))
    deciding = _with_sources(list(_exit_tests(loop, iteration)), assigned)
    needed = names_in(*_with_sources([*deciding, *attempt], assigned))
    targets = [target for targets, _ in assigned for target in targets]
    declarations = (node for node in ast.walk(module) if isinstance(node, ast.Global | ast.Nonlocal))
    declared = {name for node in declarations for name in node.names}
    assigns = {target.id for target in targets if isinstance(target, ast.Name)}
    tallies = assigns - needed - declared
    assigns_outside = any(not isinstance(target, ast.Name) or target.id in declared for target in targets)
    return Loop(
        kind,
        loop.lineno,
        loop.end_lineno or loop.lineno,
        exits=leaves(own_nodes(loop)),
        retries=retry is not None,
        until_stopped=any(STOP_FLAG.search(ast.unparse(test)) for test in _with_bindings(deciding, module)),
        takes_lock_file=kind != "for" and _takes_lock_file(loop, retry),
        calls=_sorted(called(iteration)),
        tests=_sorted(_consulted([*deciding, *attempt])),
        stores=assigns_outside or any(map(_hands_over, iteration)),
        assigns=_sorted(assigns),
        tallies=_sorted(tallies),
        reported=_sorted(tallies & _names_passed_or_tested(iteration, assigned)),
        clocks=_sorted(_clocks(assigned)),
        attempt=(retry.body[0].lineno, retry.body[-1].end_lineno or retry.lineno) if retry else None,
        nested=any(loop_kind(outer) != "for" for outer in loops[:-1]),
        counters=_counters(loop),
        outer_counters=_counters(loops[-2]) if len(loops) > 1 else (),
        has_deadline=_has_deadline(loop, assigned),
    )


def is_one_try_of_a_poll(loops: list[LoopNode], module: ast.AST) -> bool:
    """Return whether the innermost loop polls until a deadline, and the loop around it only sets the next deadline."""
    if len(loops) < 2 or not describe_loop(loops, module).has_deadline:
        return False
    outer = describe_loop(loops[:-1], module)
    only_waits = "unknown" not in map(effect_of, outer.calls or ()) and not outer.stores
    polls = outer.kind != "for" and "outside" in map(effect_of, outer.tests)
    return polls and only_waits and set(outer.assigns) <= set(outer.clocks)


def failure_skips_the_rest(attempt: ast.Try) -> bool:
    return all(isinstance(handler.body[-1], (ast.Continue, *_LEAVING)) for handler in attempt.handlers)


def called(nodes: Iterable[ast.AST]) -> Iterator[str]:
    return (_dotted(node.func) for node in nodes if isinstance(node, ast.Call))


def _names_passed_or_tested(iteration: list[ast.AST], assigned: list[_Assignment]) -> set[str]:
    calls = [node for node in iteration if isinstance(node, ast.Call)]
    tests = [node.test for node in iteration if isinstance(node, ast.If)]
    return names_in(*_with_sources([*calls, *tests], assigned))


def _hands_over(node: ast.AST) -> bool:
    """Return whether the node yields, deletes or awaits. An awaited call is judged as any other call instead."""
    if isinstance(node, ast.Await):
        return not isinstance(node.value, ast.Call)
    return isinstance(node, ast.Yield | ast.YieldFrom | ast.Delete)


def _sorted(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names)))


def loop_kind(loop: LoopNode) -> LoopKind:
    if not isinstance(loop, ast.While):
        iterable = ast.unparse(loop.iter).removeprefix("itertools.")
        return "endless" if iterable.startswith(("count(", "cycle(")) else "for"
    test = loop.test
    if isinstance(test, ast.Constant):
        return "endless"
    negated = isinstance(test, ast.UnaryOp) or (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is))
    return "until" if negated else "while"


def leaves(nodes: Iterable[ast.AST]) -> bool:
    return any(isinstance(node, _LEAVING) for node in nodes)


def _has_continue(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Continue) for node in ast.walk(statement))


def _retry(loop: LoopNode) -> ast.Try | None:
    """Return a `try` whose success always leaves the loop, and whose failure may not."""
    for index, attempt in enumerate(loop.body):
        if isinstance(attempt, ast.Try) and any(not leaves(handler.body) for handler in attempt.handlers):
            success = attempt.body + attempt.orelse
            if failure_skips_the_rest(attempt):
                success += loop.body[index + 1 :]
            if leaves(success) and not any(map(_has_continue, success)):
                return attempt
    return None


def _iteration(loop: LoopNode, retry: ast.Try | None) -> Iterator[ast.AST]:
    """Yield all that runs in an iteration which does not leave the loop."""
    pending: list[ast.AST] = [loop.test] if isinstance(loop, ast.While) else []
    for statement in loop.body:
        pending.append(statement)
        if statement is retry and not leaves(retry.body + retry.orelse):
            break
    yield loop
    while pending:
        yield (node := pending.pop())
        if node is retry:
            pending += [*retry.handlers, *retry.finalbody]
        elif isinstance(node, ast.If) and leaves(node.body):
            pending += [node.test, *node.orelse]
        else:
            pending += ast.iter_child_nodes(node)


def _exit_tests(loop: LoopNode, iteration: list[ast.AST]) -> Iterator[ast.AST]:
    """Yield the tests that end the loop. A test that only leads to `raise` is a timeout, and is left out."""
    if isinstance(loop, ast.While):
        yield loop.test
    for node in iteration:
        if isinstance(node, ast.If) and any(isinstance(inner, ast.Break | ast.Return) for inner in own_nodes(node)):
            yield node.test


def _flattened(targets: Iterable[ast.expr]) -> Iterator[ast.expr]:
    for target in targets:
        yield from _flattened(target.elts) if isinstance(target, ast.Tuple | ast.List) else (target,)


def _assignments(nodes: Iterable[ast.AST]) -> Iterator[_Assignment]:
    for node in nodes:
        if isinstance(node, ast.Assign):
            yield list(_flattened(node.targets)), node.value
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
            yield [node.target], node.value
        elif isinstance(node, ast.For | ast.AsyncFor):
            yield list(_flattened([node.target])), node.iter


def _with_sources(expressions: list[ast.AST], assigned: list[_Assignment]) -> list[ast.AST]:
    """Return the expressions, and all that is assigned to the names in them."""
    sources = list(expressions)
    for expression in sources:
        names = names_in(expression)
        sources += [value for targets, value in assigned if value not in sources and names & names_in(*targets)]
    return sources


def _with_bindings(expressions: list[ast.AST], module: ast.AST) -> list[ast.AST]:
    """Return the expressions and their variables' values in the file: `FLAG = Path("stop")` says more than `FLAG`."""
    names = names_in(*expressions)
    return expressions + [value for targets, value in _assignments(ast.walk(module)) if names & names_in(*targets)]


def _dotted(node: ast.expr) -> str:
    """Return the dotted name of a reference. The strings and numbers of the source stay out of it."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "_"


def _consulted(expressions: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the names of the calls in the expressions, and of the attributes that tell of another party."""
    for node in (node for expression in expressions for node in ast.walk(expression)):
        if isinstance(node, ast.Call):
            yield _dotted(node.func)
        elif isinstance(node, ast.Attribute) and effect_of(name := _dotted(node)) == "party":
            yield name


def _clocks(assigned: list[_Assignment]) -> Iterator[str]:
    for targets, value in assigned:
        effects = set(map(effect_of, _consulted(_with_sources([value], assigned))))
        if "clock" in effects and effects <= {"clock", "pure"}:
            yield from map(_dotted, targets)


def _counters(loop: LoopNode) -> tuple[str, ...]:
    names = []
    for statement in loop.body:
        if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
            names.append(statement.target.id)
        elif not isinstance(statement, LoopNode) and _has_continue(statement):
            break
    return _sorted(names)


def _has_deadline(loop: LoopNode, assigned: list[_Assignment]) -> bool:
    tests: list[ast.AST] = [loop.test] if isinstance(loop, ast.While) else []
    for node in own_nodes(loop):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and leaves(node.body + node.orelse)):
            tests.append(node.test)
    return "clock" in map(effect_of, _consulted(_with_sources(tests, assigned)))


def _takes_lock_file(loop: LoopNode, retry: ast.Try | None) -> bool:
    if retry:
        return bool(_TAKES_A_FILE.search(ast.unparse(retry)))
    return isinstance(loop, ast.While) and bool(_AWAITS_A_FILE.match(ast.unparse(loop.test)))
