"""Finds the statements and names around a line of Python source."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

LoopNode = ast.While | ast.For | ast.AsyncFor
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_UNNAMED: dict[type, str] = {
    ast.Lambda: "<lambda>",
    ast.GeneratorExp: "<genexpr>",
    ast.ListComp: "<listcomp>",
    ast.SetComp: "<setcomp>",
    ast.DictComp: "<dictcomp>",
}


class UsedNames(NamedTuple):
    """The names that a stretch of code uses."""

    variables: frozenset[str]
    attributes: frozenset[str]
    iterators: tuple[int, ...] = ()
    """The first line of each `for` loop around the line."""


class Scope(NamedTuple):
    """A stretch of source with a code object of its own, by that object's name and first line."""

    name: str
    first: int
    last: int


def _first_line(definition: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> int:
    """Return the first line of a definition's code object, which is the line of its first decorator."""
    return min(node.lineno for node in (definition, *definition.decorator_list))


def scopes(tree: ast.AST) -> list[Scope]:
    all_scopes = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            all_scopes.append(Scope(node.name, _first_line(node), node.end_lineno or _first_line(node)))
        elif isinstance(node, ast.expr) and (name := _UNNAMED.get(type(node))):
            all_scopes.append(Scope(name, node.lineno, node.end_lineno or node.lineno))
    return all_scopes


def enclosing(tree: ast.AST, line: int) -> tuple[ast.AST, list[ast.AST]]:
    """Return the function or module that has the line, and its statements around the line, outermost first."""
    scope = tree
    around: list[ast.AST] = []
    while inner := _statement_at(around[-1] if around else scope, line):
        if isinstance(inner, _FUNCTIONS) and inner.lineno < line:
            scope, around = inner, []
        else:
            around.append(inner)
    return scope, around


def _used_names(node: ast.AST, iterators: tuple[int, ...] = ()) -> UsedNames:
    attributes = (child.attr for child in ast.walk(node) if isinstance(child, ast.Attribute))
    return UsedNames(frozenset(names_in(node)), frozenset(attributes), iterators)


def names_at_line(tree: ast.AST, line: int) -> UsedNames | None:
    """Return what a frame can use until it leaves its outermost loop, or its statement if it is in no loop."""
    around = enclosing(tree, line)[1]
    if not around:
        return None
    outermost = next((node for node in around if isinstance(node, LoopNode)), around[-1])
    iterators = tuple(node.lineno for node in around if isinstance(node, ast.For | ast.AsyncFor))
    return _used_names(outermost, iterators)


def names_of_function(tree: ast.AST, line: int) -> UsedNames | None:
    """Return the names that a function uses, by the first line of its code."""
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    return next((_used_names(function) for function in functions if _first_line(function) == line), None)


def names_in(*nodes: ast.AST) -> set[str]:
    return {child.id for node in nodes for child in ast.walk(node) if isinstance(child, ast.Name)}


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield every node below this one, less the bodies of inner functions."""
    pending = list(ast.iter_child_nodes(node))
    while pending:
        yield (child := pending.pop())
        if not isinstance(child, _FUNCTIONS):
            pending += ast.iter_child_nodes(child)


def _statement_at(node: ast.AST, line: int) -> ast.stmt | ast.ExceptHandler | None:
    """Return the statement or handler directly below the node that has the line."""
    for child in ast.iter_child_nodes(node):
        inner = child.body if isinstance(child, ast.match_case) else [child]
        for part in inner:
            if isinstance(part, ast.stmt | ast.ExceptHandler) and part.lineno <= line <= (part.end_lineno or 0):
                return part
    return None
