"""Shared by the rules on lengths: where a function's sizes come from, and which tests and calls are about them."""

from __future__ import annotations

import ast
import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.facts import Facts
from rewriter.analysis.host_reads import index_parts
from rewriter.analysis.syntax import name_of
from rewriter.analysis.values import ARRAYS, DATA, UNSURE, Kind
from rewriter.engine.code import Moved, call, expression
from rewriter.engine.subject import Subject

EXPORTS = expression("torch.compiler.is_exporting()")
DYNAMIC_LENGTH = "torch.compiler.is_exporting() and isinstance({length}, torch.SymInt)"
NEEDS_HELPERS = "Export for one length, or leave out `--plain` to use the helpers for a dynamic length."


class Sizes:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts

    @functools.cached_property
    def definitions(self) -> dict[str, list[ast.expr]]:
        found = collections.defaultdict(list)
        for node in self.facts.excluded:
            if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr)) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    for name, value in _bindings(target, node.value):
                        found[name].append(value)
        return dict(found)

    def assigned_to(self, node: ast.AST) -> list[ast.expr]:
        """Return all that the function assigns to `node`, if that is a variable."""
        return self.definitions.get(name_of(node), [])

    def is_size(self, node: ast.AST) -> bool:
        value = self.facts.value(node)
        return value.holds(Kind.SHAPE) and not value.holds(DATA)

    def behind(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the expressions of sizes that `node` is computed from, through local variables."""
        seen, pending = set(), [node]
        while pending:
            if (node := pending.pop()) in seen or not (self.is_size(node) or isinstance(node, ast.keyword)):
                continue
            seen.add(node)
            yield node
            pending += self.definitions.get(node.id, ()) if isinstance(node, ast.Name) else ast.iter_child_nodes(node)

    def sources(self, *nodes: ast.AST) -> set[str]:
        """Return the inputs whose sizes go into `nodes`: tensors, and sizes that a caller or a callee supplies."""
        found = set()
        for node in (inner for start in nodes for inner in self.behind(start)):
            if (tensor := self.measured(node)) is not None:
                value = self.facts.value(tensor)
                if value.fed or value.may_be(UNSURE):
                    found.add(ast.unparse(tensor))
            elif isinstance(node, ast.Name) and self._is_supplied(node.id):
                found.add(node.id)
            elif node in self.facts.callees and not (isinstance(node, ast.Call) and any(map(self.is_size, node.args))):
                found.add(ast.unparse(node))
        return found

    def _is_supplied(self, name: str) -> bool:
        """Return whether it is a parameter, or a size that a call returns beside tensors."""
        values = self.definitions.get(name, ())
        is_parameter = not values or any(argument.arg == name for argument in self.facts.function.args.args)
        return is_parameter or any(value in self.facts.callees and not self.is_size(value) for value in values)

    def tested_amount(self, test: ast.expr) -> str:
        """Return the name in `if extra:` or `if extra > 0:`, where another function computed `extra`."""
        match test:
            case ast.Name(id=name) | ast.Compare(left=ast.Name(id=name), comparators=[ast.Constant(value=0)]):
                is_computed = any(value in self.facts.callees for value in self.definitions.get(name, ()))
                return name if is_computed or self._is_supplied(name) else ""
        return ""

    def is_clipped(self, node: ast.AST) -> bool:
        """Return whether `node` is the `min` or the `max` of a length and a limit."""
        if not isinstance(node, ast.Call) or self.operation(node) not in ("min", "max") or not self.is_size(node):
            return False
        return len(node.args) == 2 and sum(bool(self.sources(side)) for side in node.args) == 1

    def measured(self, node: ast.AST) -> ast.expr | None:
        """Return the tensor whose size `node` reads."""
        match node:
            case ast.Attribute(value=tensor, attr="shape") | ast.Call(func=ast.Name(id="len"), args=[tensor]):
                return tensor
            case ast.Call(func=ast.Attribute(value=tensor, attr=name)) if name in contracts.SHAPE_FUNCTIONS:
                return tensor if self.facts.value(tensor).may_be(ARRAYS | UNSURE) else None
        return None

    def rounds(self, node: ast.AST) -> bool:
        """Return whether `node` comes from dividing a length into windows."""
        return any(
            bool(self.sources(inner))
            for inner in self.behind(node)
            if (isinstance(inner, ast.BinOp) and isinstance(inner.op, ast.Mod))
            or (isinstance(inner, ast.BinOp) and isinstance(inner.op, ast.Mult) and self._has_division(inner))
            or self.operation(inner) == "divmod"
        )

    def _has_division(self, node: ast.AST) -> bool:
        return any(has_operator(inner, ast.FloorDiv, ast.Div) for inner in self.behind(node))

    def tests_length(self, test: ast.expr) -> bool:
        """Return whether `test` compares a length with a window or a limit of the model.

        Tests of one input against another, and for a single step, sort calls into kinds: an export is meant for one.
        """
        if not self.is_size(test) or test in self.facts.tests:
            return False
        return self.rounds(test) or any(self._is_limit(node) or self.is_clipped(node) for node in self.behind(test))

    def _is_limit(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Compare) or len(node.ops) > 1 or isinstance(node.ops[0], (ast.In, ast.NotIn)):
            return False
        sides = [node.left, node.comparators[0]]
        if any(isinstance(side, ast.Constant) and side.value in (0, 1) for side in sides):
            differences = [n for n in self.behind(node) if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Sub)]
            return any(self._is_one_sided(n.left, n.right) for n in differences)
        return self._is_one_sided(*sides)

    def _is_one_sided(self, *sides: ast.expr) -> bool:
        is_small = any(isinstance(side, ast.Constant) and side.value in (0, 1) for side in sides)
        return not is_small and sum(bool(self.sources(side)) for side in sides) == 1

    def operation(self, node: Any) -> str:
        site = self.facts.calls.get(node)
        return "" if site is None or node in self.facts.callees else site.operation

    def is_sized_by_input(self, node: ast.Call) -> bool:
        return bool(self.sources(*node.args, *node.keywords))

    def resizes(self, node: ast.AST) -> bool:
        """Return whether `node` pads, interpolates or makes padding, by an amount that the input decides."""
        if not isinstance(node, ast.Call):
            return False
        if self.operation(node) in contracts.FILLERS:
            behind = [inner for argument in node.args for inner in self.behind(argument)]
            is_gap = any(has_operator(inner, ast.Sub, ast.Mod) for inner in behind)
            return is_gap and self.is_sized_by_input(node)
        return self.operation(node) in contracts.RESIZERS and self.is_sized_by_input(node)

    def slices(self, node: ast.AST) -> bool:
        """Return whether `node` takes part of a tensor, between bounds that are computed."""
        if isinstance(node, ast.Call):
            return self.operation(node) == "narrow"
        if not isinstance(node, ast.Subscript) or not isinstance(node.ctx, ast.Load):
            return False
        if not self.facts.value(node.value).may_be(Kind.TENSOR | UNSURE) or self.facts.value(node.slice).holds(DATA):
            return False
        return any(not _is_literal(end) for end in bounds_of(node))

    def amounts(self) -> set[ast.AST]:
        """Return the expressions of sizes that go into a slice, a pad or a resize anywhere in the function."""
        users = [node for node in self.facts.excluded if self.resizes(node) or self.slices(node)]
        return {source for node in users for inner in ast.walk(node) for source in self.behind(inner)}

    def shares(self, node: ast.AST, changed: ast.expr) -> bool:
        """Return whether `node` is a slice whose memory may be that of `changed`."""
        is_view = (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)) or self.operation(
            node
        ) == "narrow"
        return is_view and bool(self.facts.value(node).storage & self.facts.value(changed).storage or node is changed)

    def as_helper_calls(self, test: ast.expr) -> Any:
        """Return `test` in terms of helpers, so that Python does not ask for the truth of a size."""
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=operand) if self.is_size(operand):
                return call("{rt}.size_not", self.as_helper_calls(operand))
            case ast.BoolOp(op=op, values=values):
                helper = "{rt}.size_and" if isinstance(op, ast.And) else "{rt}.size_or"
                code = self.as_helper_calls(values[-1])
                for value in values[-2::-1]:
                    code = call(helper, self.as_helper_calls(value), expression("lambda: {rest}", rest=code))
                return code
            case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq() as op], comparators=[right]):
                is_slice = any(isinstance(s, ast.Subscript) and isinstance(s.slice, ast.Slice) for s in (left, right))
                if is_slice or any(self.facts.value(side).may_be(Kind.CONTAINER) for side in (left, right)):
                    same = call("{rt}.same_sizes", left, right)
                    return same if isinstance(op, ast.Eq) else call("{rt}.size_not", same)
        if isinstance(test, ast.Compare) and len(test.ops) == 1 and self.is_size(test):
            return Moved(test, {test.left: call("{rt}.comparable_size", test.left)})
        return test


def _bindings(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple):
        is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
        for index, item in enumerate(target.elts):
            yield from _bindings(item, value.elts[index] if is_paired else value)  # type: ignore[attr-defined]


def _is_literal(node: ast.expr) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def has_operator(node: ast.AST, *operators: type[ast.operator]) -> bool:
    return isinstance(node, (ast.BinOp, ast.AugAssign)) and isinstance(node.op, operators)


def bounds_of(node: ast.Subscript) -> list[ast.expr]:
    items = index_parts(node)
    return [end for item in items if isinstance(item, ast.Slice) for end in (item.lower, item.upper) if end]


def sliced_axis(node: ast.AST | None) -> tuple[int, ast.expr] | None:
    """Return the axis that is cut, and `stop`, for `tensor[:, :stop]` and `tensor[..., :stop, :]`."""
    items = index_parts(node) if isinstance(node, ast.Subscript) else []
    texts = list(map(ast.unparse, items))
    match [(index, item) for index, item in enumerate(items) if texts[index] not in (":", "...")]:
        case [(index, ast.Slice(lower=None, upper=ast.expr() as stop, step=None))]:
            return index - len(items) if "..." in texts[:index] else index, stop
    return None


def wants_plain_form(subject: Subject) -> bool:
    """Return whether to do without helpers. ONNX gets them by default, as they avoid faults of its optimizer."""
    return subject.is_torch_only and (subject.options.plain or subject.options.target == "export")


def reached(facts: Facts, nodes: Iterable[ast.AST]) -> list[Any]:
    """Return the nodes, and all below them, that can run."""
    return [inner for node in nodes for inner in ast.walk(node) if inner in facts.excluded]
