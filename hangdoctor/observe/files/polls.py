"""What the source of a polling loop says: the test that ends it, and the path that it asks about."""

import ast

from hangdoctor.knowledge.calls import effect_of
from hangdoctor.observe.files.syntax import LoopNode, own_nodes

_TAKES_A_PATTERN = ("glob", "rglob")


def _in_order(loop: LoopNode) -> list[ast.stmt | ast.expr]:
    nodes = (node for node in own_nodes(loop) if isinstance(node, ast.stmt | ast.expr))
    return sorted(nodes, key=lambda node: (node.lineno, node.col_offset))


def exit_test(loop: LoopNode) -> ast.While | ast.If | None:
    """Return the `while` or the `if` whose condition ends the loop. One that only raises is a timeout."""
    tests: list[ast.While | ast.If] = []
    if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
        tests.append(loop)
    branches = (node for node in _in_order(loop) if isinstance(node, ast.If))
    tests += [node for node in branches if isinstance(node.body[-1], ast.Break | ast.Return)]
    return min(tests, key=_asks_the_clock, default=None)


def _asks_the_clock(node: ast.While | ast.If) -> bool:
    calls = (part for part in ast.walk(node.test) if isinstance(part, ast.Call))
    return {effect_of(ast.unparse(call.func)) for call in calls} == {"clock"}


def polled_path(loop: LoopNode) -> list[ast.expr]:
    """Return the parts of the path that the loop asks the file system about, or none unless there is just one."""
    calls = (node for node in _in_order(loop) if isinstance(node, ast.Call))
    paths = (_subject(call) for call in calls if effect_of(ast.unparse(call.func)) == "outside")
    distinct = {tuple(map(ast.unparse, parts)): parts for parts in paths}
    return next(iter(distinct.values())) if len(distinct) == 1 else []


def _subject(call: ast.Call) -> list[ast.expr]:
    if not isinstance(call.func, ast.Attribute):
        return call.args[:1]
    owner = call.func.value
    if call.func.attr in _TAKES_A_PATTERN and ast.unparse(owner) != "glob":
        return [owner, *call.args[:1]]
    return call.args[:1] if call.args and not call.func.attr.startswith("read_") else [owner]
