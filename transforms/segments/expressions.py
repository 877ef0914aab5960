"""Evaluates the expressions of a loop's body, for all iterations at once."""

from __future__ import annotations

import ast
import dataclasses
import functools
from typing import Any

from rewriter.analysis.facts import Facts
from rewriter.analysis.liveness import local_names
from rewriter.analysis.values import ARRAYS
from rewriter.sources.module import SourceModule
from rewriter.transforms.segments import calls, layout
from rewriter.transforms.segments.graph import Condition, Graph, Term, Unsupported
from rewriter.transforms.segments.lists import GrowingList
from rewriter.transforms.segments.values import (
    NEVER,
    Array,
    Choice,
    Cursor,
    Invariant,
    Items,
    Row,
    as_integer,
    as_items,
    as_literal,
    as_scalar,
    choose,
    distribute,
    number,
    size_of,
    size_value,
)
from rewriter.transforms.sizes.origins import integer

UNDEFINED = object()
"""What a variable holds where an earlier iteration, or only some branches, may have set it."""


@dataclasses.dataclass
class Expressions:
    graph: Graph
    module: SourceModule
    facts: Facts
    variables: dict[str, Any]

    def inline(self, node: ast.Call) -> Any:
        """Return the result of a call to a function whose source is read."""
        raise NotImplementedError

    def value(self, node: ast.expr) -> Any:
        graph = self.graph
        if isinstance(node, (ast.Name, ast.Attribute)) and (name := self._library_name(node)):
            return name
        match node:
            case _ if (literal := integer(node)) is not None and not isinstance(literal, bool):
                return Invariant(graph.constant(literal))
            case ast.Constant():
                return Invariant(graph.source(ast.unparse(node)))
            case ast.Name(name):
                found = self.variables.get(name) or Invariant(graph.source(name), self.facts.value(node))
                if found is UNDEFINED or isinstance(found, GrowingList):
                    raise Unsupported
                return found
            case ast.List([]):
                return GrowingList(graph.level)
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self.value, items))
            case ast.Slice(None, None, None):
                return slice(None)
            case ast.Subscript(ast.Attribute(owner, "shape"), dim) | ast.Call(ast.Attribute(owner, "size"), [dim], []):
                return distribute(graph, self._size, self.value(owner), self.value(dim))
            case ast.Subscript(ast.Name(name), key) if isinstance(grown := self.variables.get(name), GrowingList):
                if grown.last is None or as_literal(self.value(key)) != -1:
                    raise Unsupported
                return number(grown.last)
            case ast.Subscript(container, key):
                return distribute(graph, self._subscript, self.value(container), self.value(key))
            case ast.Attribute(owner):
                return distribute(graph, lambda value: self._attribute(node, value), self.value(owner))
            case ast.BinOp(left, op, right) if type(op) in calls.ARITHMETIC:
                return self.binary(calls.ARITHMETIC[type(op)], self.value(left), self.value(right))
            case ast.Compare(left, [op], [right]) if type(op) in calls.COMPARISONS:
                return self.binary(calls.COMPARISONS[type(op)], self.value(left), self.value(right))
            case ast.IfExp(test, body, orelse):
                return self._either(self.test(test), lambda: self.value(body), lambda: self.value(orelse))
            case ast.Lambda(ast.arguments([], [parameter], None, [], _, None, []), body):
                return lambda item: self._with(parameter.arg, item).value(body)
            case ast.Call():
                return self._call(node)
        raise Unsupported

    def _with(self, name: str, value: Any) -> Expressions:
        return dataclasses.replace(self, variables=self.variables | {name: value})

    def iterators(self, node: ast.expr) -> Any:
        """Evaluate what makes the iterators that the loop advances."""
        match node:
            case ast.Dict(keys, values) if None not in keys:
                return {as_literal(self.value(k)): self.iterators(v) for k, v in zip(keys, values, strict=True) if k}
            case ast.IfExp(test, body, orelse) if (condition := self.test(test))[0].level is None:
                return self._either(condition, lambda: self.iterators(body), lambda: self.iterators(orelse))
            case ast.Call(ast.Name("iter"), [ast.BinOp(ast.List([item]), ast.Mult(), count)], []):
                constant = self.value(item)
                return Cursor(Items(as_integer(self.graph, self.value(count)), lambda _: constant))
            case ast.Call(ast.Name("iter"), [items], []):
                return Cursor(as_items(self.graph, self.value(items)))
            case ast.Constant(None):
                return self.value(node)
        raise Unsupported

    def sequence(self, node: ast.expr) -> Items:
        grown = self.variables.get(node.id) if isinstance(node, ast.Name) else None
        return grown.items(self.graph) if isinstance(grown, GrowingList) else as_items(self.graph, self.value(node))

    def test(self, node: ast.expr) -> Condition:
        """Evaluate a test, and return a term and the truth which that has when the test holds."""
        graph = self.graph
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                term, truth = self.test(operand)
                return term, not truth
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                if isinstance(value := self.value(left), Choice):
                    raise Unsupported
                known = value.term if isinstance(value, Invariant) else graph.constant(1)
                is_set = graph.pointwise("{0} is not {1}", known, graph.source("None"))
                is_known = known.form == "None" or known.literal is not None
                return graph.source(str(known.form != "None")) if is_known else is_set, isinstance(op, ast.IsNot)
            case ast.BoolOp(op, [first, *rest]):
                is_and, (term, truth) = isinstance(op, ast.And), self.test(first)
                with graph.where(term, truth == is_and):
                    other, other_truth = self.test(ast.BoolOp(op, rest) if rest[1:] else rest[0])
                decided = graph.term(str(not is_and), level=None, category="bool")
                other = other if other_truth else ~other
                arms = (other, decided) if truth == is_and else (decided, other)
                return graph.either(term, *arms), True
        value = self.value(node)
        if isinstance(value, Invariant) and not value.known.holds(ARRAYS):
            return value.term, True
        scalar = as_scalar(graph, value)
        if scalar.shape:
            raise Unsupported
        return scalar.at(()) if scalar.category == "bool" else scalar.at(()).compare("!=", 0), True

    def binary(self, symbol: str, left: Any, right: Any) -> Any:
        def apply(left: Any, right: Any) -> Any:
            if not (isinstance(left, Invariant) and isinstance(right, Invariant)):
                return calls.binary(self.graph, symbol, left, right)
            first, second = (as_scalar(self.graph, side).at(()) for side in (left, right))
            if symbol in calls.COMPARISONS.values():
                return Invariant(self.graph.pointwise(f"{{0}} {symbol} {{1}}", first, second))
            return Invariant(self.graph.arithmetic(first, symbol, second))

        return distribute(self.graph, apply, left, right)

    def _either(self, condition: Condition, if_true: Any, if_false: Any) -> Any:
        test, truth = condition
        if (known := known_truth(test)) is not None:
            return if_true() if known == truth else if_false()
        results = {}
        for side, arm in ((truth, if_true), (not truth, if_false)):
            with self.graph.where(test, side):
                results[side] = arm()
        return choose(self.graph, test, results[True], results[False])

    def _library_name(self, node: ast.expr) -> str:
        """Return the dotted name of a builtin, or of something that the module imports."""
        first, *rest = ast.unparse(node).split(".")
        is_local = first in self.variables or first in local_names(self.facts.function)
        if is_local or not all(map(str.isidentifier, (first, *rest))):
            return ""
        if first in self.module.definitions and first not in self.module.imports:
            raise Unsupported
        return self.module.dotted(node)

    def _size(self, value: Any, dim: Any) -> Any:
        if isinstance(value, Array):
            return size_value(value.shape[layout.dimension(as_literal(dim), len(value.shape))])
        if not isinstance(value, (Invariant, Row)) or as_literal(dim) < 0:
            raise Unsupported
        row = value if isinstance(value, Row) else Row(value.term)
        return size_value(size_of(self.graph, row, as_literal(dim)))

    def _attribute(self, node: ast.Attribute, value: Any) -> Any:
        if node.attr == "device" and isinstance(value, Array) and value.device is not None:
            return Invariant(value.device)
        if node.attr == "device" and isinstance(value, Row):
            value = Invariant(value.table)
        if not isinstance(value, Invariant):
            raise Unsupported
        return Invariant(self.graph.pointwise(f"{{0}}.{node.attr}", value.term), self.facts.value(node))

    def _subscript(self, container: Any, key: Any) -> Any:
        if not isinstance(container, dict):
            return calls.subscript(self.graph, container, key)
        index, found = as_integer(self.graph, key), NEVER
        if index.literal is not None and index.literal in container:
            return container[index.literal]
        if index.level is None:
            raise Unsupported
        tests = {option: index.compare("==", option) for option in container}
        for option in reversed(container):
            found = Choice(tests[option], container[option], found)
        self.graph.check(functools.reduce(Term.__or__, tests.values()))
        return found

    def _call(self, node: ast.Call) -> Any:
        if node in self.facts.callees:
            return self.inline(node)
        function, args = node.func, list(node.args)
        if not (name := self._library_name(function)) and isinstance(function, ast.Attribute):
            name, args = f"torch.{function.attr}", [function.value, *args]
        keywords = {keyword.arg or "": self.value(keyword.value) for keyword in node.keywords}
        grown = self.variables.get(args[0].id) if args and isinstance(args[0], ast.Name) else None
        if isinstance(grown, GrowingList) and name == "torch.cat" and keywords.keys() <= {"dim"}:
            dims = [*map(self.value, args[1:]), *keywords.values()]
            return grown.cat(self.graph, as_literal(dims[0]) if dims else 0)
        values = map(self.value, args)
        return distribute(self.graph, lambda *given: calls.call(self.graph, name, [*given], keywords), *values)


def known_truth(test: Term) -> bool | None:
    if test.literal is not None:
        return bool(test.literal)
    return {"True": True, "False": False, "None": False}.get(test.form)
