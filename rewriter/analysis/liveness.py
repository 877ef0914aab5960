"""Which local names code reads and binds, and which of them matter afterwards."""

from __future__ import annotations

import ast
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rewriter.analysis.signatures import parameter_names
from rewriter.analysis.syntax import name_of
from rewriter.sources.module import flat_statements

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes and all below them, in source order, without the insides of nested functions and classes."""
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            pending += list(ast.iter_child_nodes(node))[::-1]


def once_for_each_node(find: Callable[[Any], Iterable[str]]) -> Callable[[ast.AST], tuple[str, ...]]:
    """Cache a function of a node. Rules ask again in each round, and for each enclosing statement."""
    known: weakref.WeakKeyDictionary[ast.AST, tuple[str, ...]] = weakref.WeakKeyDictionary()

    def cached(node: ast.AST) -> tuple[str, ...]:
        if node not in known:
            known[node] = tuple(dict.fromkeys(find(node)))
        return known[node]

    return cached


def assigned_names(nodes: Iterable[ast.AST]) -> list[str]:
    """Return the names that the code may bind, in order of appearance."""
    return list(dict.fromkeys(name for node in nodes for name in _assigned_by(node)))


@once_for_each_node
def _assigned_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    if isinstance(node, ast.comprehension):  # Its target is private to it.
        return assigned_names([node.iter, *node.ifs])
    binders = (ast.FunctionDef, ast.ClassDef, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)
    own = [node.name] if isinstance(node, binders) and node.name else []
    return own if isinstance(node, (*_FUNCTIONS, ast.ClassDef)) else own + assigned_names(ast.iter_child_nodes(node))


@once_for_each_node
def local_names(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[str]:
    body = function.body if isinstance(function.body, list) else [function.body]
    statements = flat_statements([node for node in body if isinstance(node, ast.stmt)])
    shared = {name for n in statements if isinstance(n, (ast.Global, ast.Nonlocal)) for name in n.names}
    return [name for name in (*parameter_names(function.args), *assigned_names(body)) if name not in shared]


def root_name(node: ast.AST) -> str:
    """Return the variable at the start of a chain of attributes and subscripts, or an empty string."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return name_of(node)


def read_names(nodes: Iterable[ast.AST]) -> list[str]:
    """Return the names of this scope or beyond that the code may read, nested functions included."""
    return list(dict.fromkeys(name for node in nodes for name in _read_by(node)))


@once_for_each_node
def _read_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Store) else [node.id]
    found = read_names(ast.iter_child_nodes(node))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        return [node.target.id, *found]
    if isinstance(node, _FUNCTIONS):
        own = set(local_names(node)) - set(read_names([node.args]))
        return [name for name in found if name not in own]
    if isinstance(node, _COMPREHENSIONS):
        own = set(assigned_names(loop.target for loop in node.generators))
        return [name for name in found if name not in own or name in read_names([node.generators[0].iter])]
    return found


def always_leaves(body: Sequence[ast.stmt], exits: tuple[type, ...]) -> bool:
    """Return whether every way through `body` ends in one of the statement types `exits`."""
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return always_leaves(last.body, exits) and always_leaves(last.orelse, exits)
    return always_leaves(last.body, exits) if isinstance(last, ast.With) else isinstance(last, exits)


class Liveness:
    """For each statement of one body, the names whose values may still be read after it."""

    def __init__(self, body: Sequence[ast.stmt], at_end: Iterable[str] = ()) -> None:
        self.after: dict[ast.stmt, frozenset[str]] = {}
        self._loop: tuple[frozenset[str], frozenset[str]] = (frozenset(), frozenset())
        self._always: frozenset[str] = frozenset()
        # A nested function reads its free variables where it is called, not where it is defined.
        nodes = list(flat_statements(list(body)))
        self._closures = {n.name: read_names([n]) for n in nodes if isinstance(n, ast.FunctionDef)}
        self._read_first: dict[ast.stmt, frozenset[str]] = {}
        for node in nodes:
            if isinstance(node, ast.Assign) and isinstance(node.value, (ast.Lambda, ast.GeneratorExp)):
                self._closures |= dict.fromkeys(assigned_names(node.targets), read_names([node.value]))
        self.at_start = self._block(body, frozenset(at_end))

    def captured(self, names: Iterable[str]) -> frozenset[str]:
        """Return the variables that the nested functions among `names` read."""
        found: set[str] = set()
        pending = list(names)
        while pending:
            fresh = set(self._closures.get(pending.pop(), ())) - found
            found |= fresh
            pending += fresh
        return frozenset(found)

    def _reads(self, nodes: Iterable[ast.AST]) -> frozenset[str]:
        names = read_names(nodes)
        return self.captured(names).union(names)

    def _block(self, body: Sequence[ast.stmt], live: frozenset[str]) -> frozenset[str]:
        for statement in reversed(body):
            self.after[statement] = live | self._always
            live = self._before(statement, live)
        return live

    def _before(self, node: ast.stmt, live: frozenset[str]) -> frozenset[str]:
        if isinstance(node, ast.If):
            inside = self._block(node.body, live) | self._block(node.orelse, live)
            first = node.test.left if isinstance(node.test, ast.Compare) else node.test
            bound = assigned_names([first.target]) if isinstance(first, ast.NamedExpr) else []
            return inside.difference(bound) | self._reads([node.test])
        if isinstance(node, (ast.For, ast.While)):
            return self._before_loop(node, live)
        if isinstance(node, (ast.Break, ast.Continue)):
            after_loop, at_head = self._loop
            return at_head if isinstance(node, ast.Continue) else after_loop
        if isinstance(node, (ast.Return, ast.Raise)):
            return self._reads([node]) | self._always
        if isinstance(node, ast.With):
            return self._block(node.body, live) | self._reads(node.items)
        if isinstance(node, ast.Try):
            live = self._block(node.finalbody, live)
            caught = live.union(*(self._block(handler.body, live) for handler in node.handlers))
            outer, self._always = self._always, self._always | caught
            live = self._block(node.body, self._block(node.orelse, live))
            self._always = outer
            return live | caught
        if isinstance(node, ast.Match):
            return live.union(*(self._block(case.body, live) for case in node.cases)) | self._reads([node])
        if isinstance(node, ast.FunctionDef):
            return live - {node.name} | self._reads([node.args, *node.decorator_list])
        certain: Sequence[ast.AST] = []
        if isinstance(node, (ast.Assign, ast.Delete)):
            certain = node.targets
        elif isinstance(node, ast.AnnAssign) and node.value:
            certain = [node.target]
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            certain = [node]
        return live.difference(assigned_names(certain)) | self._reads([node])

    def _before_loop(self, node: ast.For | ast.While, live: frozenset[str]) -> frozenset[str]:
        head = self._block(node.orelse, live) | self._reads([node.test] if isinstance(node, ast.While) else [])
        outer = self._loop
        target = assigned_names([node.target]) if isinstance(node, ast.For) else []
        if node not in self._read_first:  # What an iteration reads before it assigns it, whatever follows.
            self._loop = (frozenset(), frozenset())
            self._read_first[node] = self._block(node.body, frozenset()).difference(target)
        head |= self._read_first[node]
        # With a `break`, what is live after the loop may be live at its head too, even past an `else`.
        for _ in range(2 if node.orelse else 1):
            self._loop = (live, head)
            head |= self._block(node.body, head).difference(target)
        self._loop = outer
        return head | self._reads([node.iter] if isinstance(node, ast.For) else [])
