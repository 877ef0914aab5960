"""Runs the statements of a loop's body once, for all iterations."""

from __future__ import annotations

import ast
import collections
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from rewriter.analysis.definitions import definitions_of
from rewriter.analysis.effects import callee_units
from rewriter.analysis.liveness import Liveness, assigned_names, root_name
from rewriter.analysis.program import Program
from rewriter.analysis.signatures import argument_nodes, defaults_of, parameters_of
from rewriter.analysis.syntax import attribute_of
from rewriter.analysis.values import ARRAYS, UNSURE
from rewriter.sources.module import parents_in
from rewriter.transforms.segments import calls, layout, scans
from rewriter.transforms.segments.expressions import UNDEFINED, Expressions, known_truth
from rewriter.transforms.segments.graph import SAME, Level, Term, Unsupported, without
from rewriter.transforms.segments.lists import GrowingList, stacked
from rewriter.transforms.segments.values import (
    Array,
    Invariant,
    Row,
    as_integer,
    as_items,
    as_literal,
    choose,
    distribute,
    integral,
    number,
    size_of,
)

MAX_INLINED = 3


@dataclasses.dataclass
class Statements(Expressions):
    variables: dict[str, Any]
    program: Program
    writes: list[Term] = dataclasses.field(default_factory=list)
    """The assignments to rows of tensors from outside the loop."""
    depth: int = 0
    _holders: collections.Counter[object] = dataclasses.field(default_factory=collections.Counter)
    """How often the memory of each array has been bound to a variable."""

    def loop(self, node: ast.For) -> Level:
        """Run a loop, and return its level. A number that it carries between iterations becomes a running sum."""
        graph, items = self.graph, self.sequence(node.iter)
        if node.orelse or graph.active is not None:
            raise Unsupported
        level = items.level or graph.inside(items.length, "piece" if graph.level is None else "step")
        targets, assigned = assigned_names([node.target]), assigned_names(node.body)
        carried = [name for name in assigned if name in Liveness(node.body).at_start and name not in targets]
        starts = {name: self._start_of(name) for name in carried} | self._last_items(node)
        symbols = {name: Term(graph, SAME, (), level, graph.python_path, "int", name) for name in starts}
        self.variables |= dict.fromkeys(assigned, UNDEFINED)
        for name, symbol in symbols.items():
            self._carry(name, symbol)
        outer, graph.level = graph.level, level
        self.bind(node.target, items.at(level.position))
        self.block(node.body)
        steps = {name: without(self._carried(name), symbol) for name, symbol in symbols.items()}
        graph.level = outer
        self.variables |= dict.fromkeys([*assigned, *targets], UNDEFINED)
        grown = {name: v for name, v in self.variables.items() if isinstance(v, GrowingList) and v.loop is level}
        self.variables |= {name: dataclasses.replace(value, is_finished=True) for name, value in grown.items()}
        for name, step in steps.items():
            if not step.parts().isdisjoint(symbols.values()):
                raise Unsupported
            symbols[name].args = (level.sums_before(step.named(f"{name}_step")) + starts[name],)
            self._carry(name, level.reduce("sum", step) + starts[name])
        return level

    def _start_of(self, name: str) -> Term:
        if not isinstance(start := self.variables.get(name), (Invariant, Array)):
            raise Unsupported
        return as_integer(self.graph, start)

    def _last_items(self, node: ast.For) -> dict[str, Term]:
        """Return the last item before the loop, for each list whose last item it reads."""
        read = {root_name(inner) for inner in ast.walk(node) if isinstance(inner, ast.Subscript)}
        lists = {name: v for name, v in self.variables.items() if isinstance(v, GrowingList) and name in read}
        if any(not grown.start or grown.loop or grown.level is not self.graph.level for grown in lists.values()):
            raise Unsupported
        return {name: self.graph.constant(grown.start[-1]) for name, grown in lists.items()}

    def _carry(self, name: str, term: Term) -> None:
        old = self.variables.get(name)
        self.variables[name] = dataclasses.replace(old, last=term) if isinstance(old, GrowingList) else number(term)

    def _carried(self, name: str) -> Term:
        known = self.variables[name]
        return known.last if isinstance(known, GrowingList) and known.last else as_integer(self.graph, known)

    def block(self, body: Sequence[ast.stmt]) -> None:
        for before, node in zip([None, *body], body, strict=False):
            self._statement(node, before)

    def _statement(self, node: ast.stmt, before: ast.stmt | None) -> None:
        match node:
            case ast.Assign([ast.Subscript(ast.Name(name) as tensor, key)], value) if name not in self.variables:
                self._write(self.value(tensor), self.value(key), self.value(value))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self.bind(target, self.value(value))
            case ast.AugAssign(op=op) if type(op) in calls.ARITHMETIC:
                self._update(node, before)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append" | "extend" as method), [item], [])):
                if not isinstance(grown := self.variables.get(name), GrowingList):
                    raise Unsupported
                self.variables[name] = grown.with_added(self.graph, method, self.value(item))
            case ast.If():
                self._branch(node)
            case ast.For():
                self.loop(node)
            case ast.Assert(test):
                term, truth = self.test(test)
                self.graph.check(term if truth else ~term)
            case ast.Raise():
                self.graph.check(None)
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case _:
                raise Unsupported

    def bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._holders.update(part.memory for part in _parts(value) if isinstance(part, Array))
            self.variables[target.id] = _named(value, target.id)
        elif isinstance(target, (ast.Tuple, ast.List)):
            parts = distribute(self.graph, lambda value: self._unpacked(value, len(target.elts)), value)
            for place, element in enumerate(target.elts):
                self.bind(element, distribute(self.graph, lambda parts, place=place: parts[place], parts))
        else:
            raise Unsupported

    def _unpacked(self, value: Any, count: int) -> tuple[Any, ...]:
        if isinstance(value, tuple):
            if len(value) != count:
                raise Unsupported
            return value
        items = as_items(self.graph, value)
        layout.check_equal(self.graph, items.length, self.graph.constant(count))
        return tuple(items.at(self.graph.constant(place)) for place in range(count))

    def _branch(self, node: ast.If) -> None:
        test, truth = self.test(node.test)
        arms = {truth: node.body, not truth: node.orelse}
        if (known := known_truth(test)) is not None:
            return self.block(arms[known])
        before: dict[str, Any] = self.variables
        after = {}
        for side, arm in arms.items():
            self.variables = dict(before)
            with self.graph.where(test, side):
                self.block(arm)
            after[side] = self.variables
        self.variables = {}
        for name in {**after[True], **after[False]}:
            first, second = after[True].get(name, UNDEFINED), after[False].get(name, UNDEFINED)
            if first is second:
                self.variables[name] = first
            elif isinstance(first, GrowingList) and isinstance(second, GrowingList):
                self.variables[name] = first.merged(self.graph, test, second)
            elif any(side is UNDEFINED or isinstance(side, GrowingList) for side in (first, second)):
                self.variables[name] = UNDEFINED
            else:
                self.variables[name] = _named(choose(self.graph, test, first, second), name)

    def _update(self, node: ast.AugAssign, before: ast.stmt | None) -> None:
        """Change a variable in place, if nothing else can see the change."""
        name, symbol = root_name(node.target), calls.ARITHMETIC[type(node.op)]
        old, change = self.variables.get(name), self.value(node.value)
        if not isinstance(old, Array):
            raise Unsupported
        is_new = isinstance(before, ast.Assign) and assigned_names([before]) == [name]
        is_alone = is_new and old.memory is not None and self._holders[old.memory] == 1
        if not (is_alone if old.shape else self._is_unshared_number(name, node)):
            raise Unsupported
        match node.target:
            case ast.Name():
                new = self.binary(symbol, old, change)
            case ast.Subscript(ast.Name(), key) if old.shape and 0 < (old.shape[0].literal or 0) <= scans.MAX_UNROLLED:
                rows = [layout.select(old, 0, self.graph.constant(row)) for row in range(old.shape[0].literal or 0)]
                row = layout.dimension(as_literal(self.value(key)), len(rows))
                rows[row] = self.binary(symbol, rows[row], change)
                new = layout.stack(self.graph, rows, 0) if isinstance(rows[row], Array) else None
            case _:
                raise Unsupported
        if not isinstance(new, Array) or new.shape != old.shape or old.category != "int":
            raise Unsupported
        self.variables[name] = integral(self.graph, new)

    def _is_unshared_number(self, name: str, node: ast.AugAssign) -> bool:
        """Return whether the variable holds a Python number, or is the only way to reach its 0-d tensor."""
        if not self.facts.value(node.target).may_be(ARRAYS | UNSURE) and node in self.facts.before:
            if not self.facts.before[node][name].may_be(ARRAYS | UNSURE):
                return True
        parents = parents_in(self.facts.function)
        reads = [n for n in parents if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load)]
        is_computed = all(isinstance(v, (ast.BinOp, ast.Constant)) for v in definitions_of(name, node, parents))
        return is_computed and all(_only_computes(parents[read]) for read in reads)

    def _write(self, target: Invariant, key: Any, value: Any) -> None:
        """Assign `target[:, row, mask] = value`, where the slice and the mask are optional."""
        graph, loop = self.graph, self.graph.level
        parts = list(key) if isinstance(key, tuple) else [key]
        is_matrix = parts[0] == slice(None)
        row_dim = 1 if is_matrix else 0
        row, *mask = parts[row_dim:] or [None]
        if loop is None or loop.parent or graph.active or len(mask) > 1 or as_integer(graph, row) is not loop.index:
            raise Unsupported
        if not target.known.only(ARRAYS) or not isinstance(value, Array) or len(value.shape) != row_dim + 1:
            raise Unsupported
        graph.assume(f"{{0}}.dim() == {row_dim + 2}", target.term)
        width = size_of(graph, Row(target.term), row_dim + 1)
        if mask and not isinstance(mask[0], Array):
            raise Unsupported
        value = integral(graph, value)
        places = scans.nonzero(graph, mask[0]) if mask else Array((width,), lambda at: at[0], "int")
        if mask:
            layout.check_equal(graph, mask[0].shape[0], width)
        layout.check_equal(graph, value.shape[-1], places.shape[0])
        level, terms = scans.joined(graph, loop, value, row_dim)
        form = "{0}[:, {1}, {2}] = {3}.to({0})" if is_matrix else "{0}[{1}, {2}] = {3}.to({0})"
        source = stacked(graph, terms, 0) if is_matrix else terms[0]
        args = (target.term, level.owner, places.at([level.position]), source)
        self.writes.append(write := graph.term(form, *args, level=level, can_fail=True))
        if set(write.needs) != set(graph.python_path):
            raise Unsupported

    def inline(self, node: ast.Call) -> Any:
        callees = list(callee_units(self.program, self.facts, node))
        if len({unit for _, unit in callees}) != 1 or self.depth >= MAX_INLINED:
            raise Unsupported
        function, unit = callees[0]
        source, is_bound = unit.source, function.receiver is not None
        signature = source.node.args
        given = argument_nodes(signature, node, is_bound)
        if unit.facts is None or source.node.decorator_list or len(given) != len(node.args) + len(node.keywords):
            raise Unsupported
        values = {name: self.value(argument) for name, argument in given.items()}
        if is_bound:
            if not isinstance(node.func, ast.Attribute) or node.func.attr != source.node.name:
                raise Unsupported
            values[parameters_of(signature)[0].arg] = self.value(node.func.value)
        for name, default in defaults_of(signature).items():
            if name not in values and isinstance(default, ast.Constant):
                values[name] = self.value(default)
        self._holders.update(part.memory for v in values.values() for part in _parts(v) if isinstance(part, Array))
        names = [*(parameter.arg for parameter in parameters_of(signature)), *assigned_names(source.node.body)]
        callee = copy.copy(self)
        callee.module, callee.facts, callee.depth = source.module, unit.facts, self.depth + 1
        callee.variables = dict.fromkeys(names, UNDEFINED) | values
        *body, last = source.node.body
        if not isinstance(last, ast.Return) or last.value is None:
            raise Unsupported
        callee.block(body)
        result = callee.value(last.value)
        if any(part is value for part in _parts(result) for value in values.values()):
            raise Unsupported
        return result


def _parts(value: Any) -> list[Any]:
    return [part for item in value for part in _parts(item)] if isinstance(value, tuple) else [value]


def _only_computes(user: ast.AST) -> bool:
    is_argument = isinstance(user, ast.Call) and attribute_of(user.func) != "append"
    return isinstance(user, (ast.BinOp, ast.Compare, ast.AugAssign)) or is_argument


def _named(value: Any, name: str) -> Any:
    """Return `value` in a form whose terms take the name of the variable."""
    if isinstance(value, Row):
        return dataclasses.replace(value, name=name)
    if not isinstance(value, Array):
        return value

    def at(indices: Sequence[Term]) -> Term:
        term = value.at(indices)
        return term.named(name) if term.args and term.level else term

    return value.but(at=at)
