"""Which variables each `if` and loop of the job's source depends on, and how the source changes them.

Attributes and functions are known by their names alone. That joins some that have nothing in common, which can only
change the order in which true values are shown.
"""

import ast
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from hangdoctor.knowledge.names import is_step_counter
from hangdoctor.knowledge.variables import BATCHES, COLLECTIVE, RANK_TEST, SETS_UP
from hangdoctor.model.variables import MODULE, Change, Decision, DecisionKind, Use
from hangdoctor.observe.files.syntax import LoopNode, own_nodes

ATTRIBUTE, _RESULT = ".", "()"
MOST_DISTANCE = 3
_MOST_USES = 24
_SIZES = ("shape", "ndim")
_ADDS = ("append", "add", "extend", "appendleft", "update", "put")
_CHANGES: tuple[Change, ...] = get_args(Change)
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Symbol(NamedTuple):
    scope: str
    """A function's name, `MODULE`, `ATTRIBUTE` for any attribute or key, or `_RESULT` for a function's result."""
    name: str


class _Place(NamedTuple):
    """Where in a file a statement is."""

    file: str
    function: str
    last: int
    """The function's last line."""
    scopes: dict[str, str]
    """The scope of each name that is no global."""
    loop: LoopNode | None = None
    tests: tuple[Symbol, ...] | None = None
    """What the conditions around it name, within its loop. None if it is under no condition."""


def _called_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _key(node: ast.expr) -> str | None:
    """Return the text of a constant that could be an attribute's name."""
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    text = str(node.value) if isinstance(node, ast.Constant) and is_text else ""
    return text if text.isidentifier() else None


def _symbols(node: ast.AST, place: _Place) -> Iterator[Symbol]:
    """Yield what an expression reads. Of `a.b.c` that is only `c`."""
    match node:
        case ast.Name(id=name):
            if name not in ("self", "cls"):
                yield Symbol(place.scopes.get(name, MODULE), name)
        case ast.Attribute(attr=name) if name not in _SIZES:
            yield Symbol(ATTRIBUTE, name)
        case ast.Subscript(slice=index) if key := _key(index):
            yield Symbol(ATTRIBUTE, key)
        case ast.Call():
            yield from _symbols_of_call(node, place)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _symbols(child, place)


def _symbols_of_call(call: ast.Call, place: _Place) -> Iterator[Symbol]:
    name = _called_name(call)
    keys = list(filter(None, map(_key, call.args[:2]))) if name in ("get", "getattr") else []
    if keys:
        yield Symbol(ATTRIBUTE, keys[0])
        return
    yield Symbol(_RESULT, name)
    owner = [call.func.value] if isinstance(call.func, ast.Attribute) else []
    for part in (*owner, *call.args, *(keyword.value for keyword in call.keywords)):
        yield from _symbols(part, place)


def _assigned(target: ast.expr, place: _Place) -> list[Symbol]:
    """Return what an assignment changes. An index is only read."""
    if isinstance(target, ast.Tuple | ast.List):
        return [symbol for part in target.elts for symbol in _assigned(part, place)]
    if isinstance(target, ast.Subscript) and not _key(target.slice):
        return _assigned(target.value, place)
    return list(_symbols(target, place))[:1]


def _scopes_within(function: _Function, outer: dict[str, str]) -> dict[str, str]:
    names, declared = set(), set[str]()
    for node in own_nodes(function):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            declared.update(node.names)
    return outer | dict.fromkeys(names - declared, function.name)


def _is_over_data(loop: LoopNode) -> bool:
    if isinstance(loop, ast.While):
        calls = (node for node in own_nodes(loop) if isinstance(node, ast.Call))
        return any(_called_name(call) == "next" for call in calls)
    return bool(BATCHES.search(f"{ast.unparse(loop.target)} {ast.unparse(loop.iter)}"))


def _skipped_lines(body: list[ast.stmt], place: _Place) -> tuple[int, int] | None:
    """Return the lines that a branch cuts short, if it ends by leaving its loop, its iteration or its function."""
    last, loop = body[-1], place.loop
    if loop and isinstance(last, ast.Break | ast.Continue):
        return loop.lineno, loop.end_lineno or loop.lineno
    exits = isinstance(last, ast.Expr) and isinstance(last.value, ast.Call) and _called_name(last.value) == "exit"
    if exits or isinstance(last, ast.Return):
        return loop.lineno if loop else (last.end_lineno or last.lineno) + 1, place.last
    return None


class Flows:
    def __init__(self, trees: dict[str, ast.AST]) -> None:
        self.decisions: list[Decision] = []
        self.names: set[str] = set()
        """The attributes, keys, keywords and variables that the source names."""
        self._tested: dict[Use, set[Symbol]] = defaultdict(set)
        self._sources: dict[Symbol, set[Symbol]] = defaultdict(set)
        self._changes: dict[Symbol, Change] = {}
        self._parameters: dict[str, list[list[Symbol]]] = defaultdict(list)
        self._calls: list[tuple[ast.Call, _Place]] = []
        self._scopes: dict[str, dict[str, str]] = {}
        for file, tree in trees.items():
            body: list[ast.stmt] = getattr(tree, "body", [])
            last = (body[-1].end_lineno or 0) if body else 0
            self._read_block(body, _Place(os.path.basename(file), MODULE, last, {}))
        for call, place in self._calls:
            self._pass_arguments(call, place)
        self._uses = self._find_uses()

    def local(self, function: str, name: str) -> Symbol:
        """Return the symbol of a function's variable. That of a closure's belongs to the function around it."""
        return Symbol(self._scopes.get(function, {}).get(name, function), name)

    def uses(self, symbol: Symbol) -> tuple[Use, ...]:
        return self._uses.get(symbol, ())

    def change(self, symbol: Symbol) -> Change:
        written = self._changes.get(symbol)
        # A variable called `steps` is as often how many there are to be.
        is_a_total = symbol.name.endswith("s") and written in ("fixed", "rebound")
        return "counter" if is_step_counter(symbol.name) and not is_a_total else written or "fixed"

    def _find_uses(self) -> dict[Symbol, tuple[Use, ...]]:
        uses: dict[Symbol, list[Use]] = defaultdict(list)
        for use, tested in self._tested.items():
            reached, newest = set(tested), tested
            for distance in range(MOST_DISTANCE + 1):
                for symbol in newest:
                    uses[symbol].append(Use(use.file, use.line, distance))
                newest = {source for symbol in newest for source in self._sources.get(symbol, ())} - reached
                reached |= newest
        return {
            symbol: tuple(sorted(found, key=lambda use: use.distance)[:_MOST_USES]) for symbol, found in uses.items()
        }

    def _read(self, node: ast.AST, place: _Place) -> list[Symbol]:
        """Note the names and calls in an expression, and return what it reads."""
        for part in ast.walk(node):
            if isinstance(part, ast.Attribute):
                self.names.add(part.attr)
            elif isinstance(part, ast.Name):
                self.names.add(part.id)
            elif isinstance(part, ast.Subscript) and (key := _key(part.slice)):
                self.names.add(key)
            elif isinstance(part, ast.Call):
                self._calls.append((part, place))
            elif isinstance(part, ast.NamedExpr):
                self._write(_assigned(part.target, place), _symbols(part.value, place), "rebound")
        symbols = list(_symbols(node, place))
        self.names.update(symbol.name for symbol in symbols)
        return symbols

    def _write(self, targets: list[Symbol], sources: Iterable[Symbol], change: Change) -> None:
        read = set(sources)
        for target in targets:
            self._sources[target] |= read
            self._changes[target] = max(change, self._changes.get(target, "fixed"), key=_CHANGES.index)

    def _decide(
        self, place: _Place, line: int, kind: DecisionKind, lines: tuple[int, int], tested: list[Symbol], **flags: bool
    ) -> None:
        self.decisions.append(Decision(place.file, line, kind, *lines, **flags))
        self._tested[Use(place.file, line)].update(tested)

    def _read_block(self, body: list[ast.stmt], place: _Place) -> None:
        for node in body:
            match node:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    self._read_function(node, place)
                case ast.ClassDef():
                    self._read_class(node, place)
                case ast.If():
                    self._read_if(node, place)
                case ast.For() | ast.AsyncFor() | ast.While():
                    self._read_loop(node, place)
                case ast.Try():
                    self._read_try(node, place)
                case ast.With() | ast.AsyncWith():
                    for item in node.items:
                        self._read(item, place)
                    self._read_block(node.body, place)
                case ast.Match():
                    tested = self._read(node.subject, place)
                    for case in node.cases:
                        self._read_branch(node.lineno, case.body, tested, place)
                case _:
                    self._read_statement(node, place)

    def _read_function(self, function: _Function, outer: _Place) -> None:
        scopes = _scopes_within(function, outer.scopes)
        self._scopes[function.name] = self._scopes.get(function.name, {}) | scopes
        names = (argument.arg for argument in (*function.args.args, *function.args.kwonlyargs))
        parameters = [Symbol(function.name, name) for name in names if name not in ("self", "cls")]
        self._parameters[function.name].append(parameters)
        self._write(parameters, (), "fixed" if SETS_UP.search(function.name) else "rebound")
        self._read_block(function.body, _Place(outer.file, function.name, function.end_lineno or 0, scopes))

    def _read_class(self, definition: ast.ClassDef, place: _Place) -> None:
        self._read_block(definition.body, place)
        if any(getattr(node, "name", "") == "__init__" for node in definition.body):
            self._parameters[definition.name] += self._parameters["__init__"][-1:]
        fields = (node.target for node in definition.body if isinstance(node, ast.AnnAssign))
        self.names.update(field.id for field in fields if isinstance(field, ast.Name))

    def _read_if(self, node: ast.If, place: _Place) -> None:
        tested = self._read(node.test, place)
        if Symbol(MODULE, "__name__") in tested:
            self._read_block(node.body, place)
            return
        for body in filter(None, (node.body, node.orelse)):
            self._read_branch(node.lineno, body, tested, place)

    def _read_try(self, node: ast.Try, place: _Place) -> None:
        self._read_block([*node.body, *node.orelse, *node.finalbody], place)
        for handler in node.handlers:
            self._read_branch(handler.lineno, handler.body, [], place)

    def _read_branch(self, line: int, body: list[ast.stmt], tested: list[Symbol], place: _Place) -> None:
        tests_rank = any(RANK_TEST.search(symbol.name) for symbol in tested)
        lines = body[0].lineno, body[-1].end_lineno or line
        self._decide(place, line, "branch", lines, tested, tests_rank=tests_rank)
        if skipped := _skipped_lines(body, place):
            # What such a branch counts or flags is often all that is left to show that it was taken.
            targets = (node.target for node in body if isinstance(node, ast.AugAssign))
            counted = [symbol for target in targets for symbol in _assigned(target, place)]
            continues = isinstance(body[-1], ast.Continue)
            self._decide(place, line, "exit", skipped, counted, tests_rank=tests_rank, continues=continues)
        self._read_block(body, place._replace(tests=(*(place.tests or ()), *tested)))

    def _read_loop(self, loop: LoopNode, place: _Place) -> None:
        if isinstance(loop, ast.While):
            tested = self._read(loop.test, place)
        else:
            tested, targets = self._read(loop.iter, place), _assigned(loop.target, place)
            counts = isinstance(loop.iter, ast.Call) and _called_name(loop.iter) in ("range", "enumerate", "count")
            self._write(targets, (), "rebound")
            self._write(targets[:1] if counts else [], (), "counter")
        lines = loop.lineno, loop.body[-1].end_lineno or loop.lineno
        self._decide(place, loop.lineno, "loop", lines, tested, over_data=_is_over_data(loop))
        self._read_block(loop.body, place._replace(loop=loop, tests=None))
        self._read_block(loop.orelse, place)

    def _read_statement(self, node: ast.stmt, place: _Place) -> None:
        calls_before = len(self._calls)
        read = self._read(node, place)
        if any(COLLECTIVE.search(_called_name(call)) for call, _ in self._calls[calls_before:]):
            self._decide(place, node.lineno, "call", (node.lineno, node.end_lineno or node.lineno), read)
        sources, is_conditional = [*read, *(place.tests or ())], place.tests is not None
        match node:
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                for target in targets:
                    self._assign(target, value, place)
            case ast.AugAssign(target=target, value=value):
                plain: Change = "counter" if isinstance(value, ast.Constant) else "sum"
                self._write(_assigned(target, place), sources, "event" if is_conditional else plain)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr=method))) if method in _ADDS:
                self._write(_assigned(owner, place), sources, "event" if is_conditional else "sum")
            case ast.Return() | ast.Expr(value=ast.Yield()):
                self._write([Symbol(_RESULT, place.function)], sources, "rebound")

    def _assign(self, target: ast.expr, value: ast.expr, place: _Place) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._assign(*pair, place)
            return
        sources = [*_symbols(value, place), *(place.tests or ())]
        for symbol in _assigned(target, place):
            self._write([symbol], sources, _change_by_assignment(symbol, value, place))

    def _pass_arguments(self, call: ast.Call, place: _Place) -> None:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        self.names.update(keywords)
        for parameters in self._parameters.get(_called_name(call), ()):
            arguments = dict(zip((parameter.name for parameter in parameters), call.args, strict=False)) | keywords
            for parameter in parameters:
                if argument := arguments.get(parameter.name):
                    self._sources[parameter].update(_symbols(argument, place))


def _change_by_assignment(symbol: Symbol, value: ast.expr, place: _Place) -> Change:
    outlives_the_call = symbol.scope != place.function
    if not place.loop and (not outlives_the_call or SETS_UP.search(place.function)):
        return "fixed"
    is_a_flag = place.tests is not None and isinstance(value, ast.Constant)
    return "event" if is_a_flag else "rebound"
