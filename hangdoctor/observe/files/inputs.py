"""Whether a line is where a loop takes its next input, or is in the middle of some work."""

import ast
import re

from hangdoctor.knowledge.calls import effect_of
from hangdoctor.observe.files.loops import loop_kind
from hangdoctor.observe.files.syntax import LoopNode, names_in, own_nodes

_COLLECTS = re.compile(r".*\.(recv\w*|read\w*|write|append|extend|update|flush)|\w*Error")
_LEAVING = (ast.Break, ast.Return)


def _calls(loop: LoopNode) -> list[ast.Call]:
    """Return the calls of a loop, less those that only compute a value."""
    calls = (node for node in own_nodes(loop) if isinstance(node, ast.Call))
    return [call for call in calls if effect_of(ast.unparse(call.func)) != "pure"]


def _only_collects(loop: LoopNode) -> bool:
    """Return whether a loop puts one message or file together from its pieces, and then ends."""
    nodes = list(own_nodes(loop))
    if not isinstance(loop, ast.While) or any(isinstance(node, ast.Yield) for node in nodes):
        return False
    ends = loop_kind(loop) != "endless" or any(isinstance(node, _LEAVING) for node in nodes)
    return ends and all(_COLLECTS.fullmatch(ast.unparse(call.func)) for call in _calls(loop))


def _has_a_goal(loop: LoopNode, assigned: set[str]) -> bool:
    """Return whether a loop ends with its items, or once its own results pass a test. A flag is set from outside."""
    if not isinstance(loop, ast.While):
        return loop_kind(loop) == "for"
    compares = any(isinstance(node, ast.Compare) for node in ast.walk(loop.test))
    return compares or bool(assigned & names_in(loop.test))


def _is_in_the_body(loop: LoopNode, line: int) -> bool:
    """Return whether the line is past the loop's header. A loop on one line may be in either, unless it only counts."""
    header = loop.test if isinstance(loop, ast.While) else loop.iter
    only_counts = isinstance(header, ast.Constant) or ast.unparse(header).startswith("range(")
    return line >= loop.body[0].lineno and (only_counts or line > (header.end_lineno or 0))


def takes_input(loops: list[LoopNode], line: int) -> bool | None:
    """Return whether the line takes the next input of a loop that has no work in hand. None if it is in no such loop.

    `loops` are those around the line, outermost first. One that only collects the pieces of a message is passed over.
    """
    if any(loop_kind(loop) == "for" and _is_in_the_body(loop, line) for loop in loops):
        return False
    if (loop := next((loop for loop in reversed(loops) if not _only_collects(loop)), None)) is None:
        return None
    if not _is_in_the_body(loop, line):
        return True
    names = (node for node in own_nodes(loop) if isinstance(node, ast.Name))
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    so_far = (call for call in _calls(loop) if call.lineno <= line)
    uses = (call for call in so_far if effect_of(ast.unparse(call.func)) != "message")
    return not (_has_a_goal(loop, assigned) or assigned & names_in(*uses))
