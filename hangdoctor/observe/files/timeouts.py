"""What a loop does when a wait in it times out: wait again, go on with other work, or give up."""

import ast
from collections.abc import Iterable

from hangdoctor.knowledge.calls import effect_of
from hangdoctor.observe.files.loops import called, failure_skips_the_rest, leaves
from hangdoctor.observe.files.syntax import LoopNode, own_nodes

# wait(), select() and poll() return at their timeout, where a queue's get() raises.
_RETURN_AT_TIMEOUT = ("pause", "party")


def _spans(first: ast.stmt | ast.expr, last: ast.stmt | ast.expr, line: int) -> bool:
    return first.lineno <= line <= (last.end_lineno or 0)


def _attempts(nodes: Iterable[ast.AST], line: int) -> list[ast.Try]:
    """Return each `try` that would catch what the line raises."""
    catching = (node for node in nodes if isinstance(node, ast.Try) and node.handlers)
    return [attempt for attempt in catching if _spans(attempt.body[0], attempt.body[-1], line)]


def _does_work(nodes: Iterable[ast.AST]) -> bool:
    return "unknown" in map(effect_of, called(nodes))


def is_rearmed(loop: LoopNode, line: int) -> bool:
    """Return whether the line is in a `try` that, when it fails, is simply tried again with no work in between."""
    for index, attempt in enumerate(loop.body):
        if isinstance(attempt, ast.Try) and _spans(attempt.body[0], attempt.body[-1], line):
            before = [statement for statement in attempt.body if (statement.end_lineno or 0) < line]
            after = [] if failure_skips_the_rest(attempt) else loop.body[index + 1 :]
            path: list[ast.AST] = [*loop.body[:index], *before, *attempt.handlers, *after]
            return not _does_work(node for part in path for node in ast.walk(part))
    return False


def _skipped_by_an_error(loop: LoopNode, attempt: ast.Try, line: int) -> list[ast.stmt] | None:
    """Return the statements that do not run when the line raises. None if that ends the loop."""
    if all(leaves(handler.body) for handler in attempt.handlers):
        return None
    rest = [statement for statement in attempt.body + attempt.orelse if statement.lineno >= line]
    if not failure_skips_the_rest(attempt):
        return rest
    return rest + [statement for statement in loop.body if statement.lineno > line]


def _skipped_by_no_result(loop: LoopNode, line: int) -> list[ast.stmt] | None:
    """Return the statements that do not run when the line's wait returns with nothing. None if that ends the loop."""
    for node in (loop, *own_nodes(loop)):
        if not (isinstance(node, ast.If | ast.While) and _spans(node.test, node.test, line)):
            continue
        is_negated = isinstance(node.test, ast.UnaryOp)
        if isinstance(node, ast.While):
            return [] if is_negated else None
        taken, skipped = (node.body, node.orelse) if is_negated else (node.orelse, node.body)
        return None if leaves(taken) else skipped
    return []


def works_at_timeout(loop: LoopNode, line: int) -> bool:
    """Return whether the loop goes on with other work when the line's wait times out, which then sets its pace."""
    calls = [node for node in own_nodes(loop) if isinstance(node, ast.Call)]
    on_the_line = {call for call in calls if _spans(call, call, line)}
    if any(effect_of(name) in _RETURN_AT_TIMEOUT for name in called(on_the_line)):
        skipped = _skipped_by_no_result(loop, line)
    elif attempts := _attempts(own_nodes(loop), line):
        skipped = _skipped_by_an_error(loop, max(attempts, key=lambda attempt: attempt.lineno), line)
    else:
        return False
    if skipped is None:
        return False
    not_run = {node for statement in skipped for node in ast.walk(statement)}
    return _does_work(set(calls) - on_the_line - not_run)
