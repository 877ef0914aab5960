"""Shared by the rules on lengths: where a function's sizes come from, and which tests and calls are about them."""

from __future__ import annotations

import ast
import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from rewriter.analysis import contracts
from rewriter.analysis.facts import Facts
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

    def is_size(self, node: ast.AST) -> bool:
        value = self.facts.value(node)
        return value.holds(Kind.SHAPE) and not value.holds(DATA)

    def behind(self, node: ast.AST) -> Iterator[ast.AST]:
        """The expressions of sizes that `node` is computed from, through local variables."""
        seen, pending = set(), [node]
        while pending:
            if (node := pending.pop()) in seen or not (self.is_size(node) or isinstance(node, ast.keyword)):
                continue
            seen.add(node)
            yield node
            pending += self.definitions.get(node.id, ()) if isinstance(node, ast.Name) else ast.iter_child_nodes(node)

    def sources(self, *nodes: ast.AST) -> set[str]:
        """The inputs whose sizes `nodes` are computed from: tensors, and sizes that a caller or a callee supplies."""
        found = set()
        for node in (inner for start in nodes for inner in self.behind(start)):
            if (tensor := self.measured(node)) is not None:
                value = self.facts.value(tensor)
                found |= {ast.unparse(tensor)} if value.fed or value.may_be(UNSURE) else set()
            elif isinstance(node, ast.Name) and self._is_supplied(node.id):
                found.add(node.id)
            elif node in self.facts.callees and not any(map(self.is_size, getattr(node, "args", ()))):
                found.add(ast.unparse(node))
        return found

    def _is_supplied(self, name: str) -> bool:
        """Whether it is a parameter, or a size that a call returns beside tensors."""
        values = self.definitions.get(name, ())
        is_parameter = not values or any(argument.arg == name for argument in self.facts.function.args.args)
        return is_parameter or any(value in self.facts.callees and not self.is_size(value) for value in values)

    def tested_amount(self, test: ast.expr) -> str:
        """The name in `if extra:` or `if extra > 0:`, where another function computed `extra`."""
        match test:
            case ast.Name(id=name) | ast.Compare(left=ast.Name(id=name), comparators=[ast.Constant(value=0)]):
                is_computed = any(value in self.facts.callees for value in self.definitions.get(name, ()))
                return name if is_computed or self._is_supplied(name) else ""
        return ""

    def is_clipped(self, node: ast.AST) -> bool:
        """Whether `node` is the `min` or the `max` of a length and a limit."""
        is_extreme = isinstance(node, ast.Call) and self.operation(node) in ("min", "max") and self.is_size(node)
        return is_extreme and len(node.args) == 2 and sum(bool(self.sources(a)) for a in node.args) == 1  # type: ignore[attr-defined]

    def measured(self, node: ast.AST) -> ast.expr | None:
        """The tensor whose size `node` reads."""
        match node:
            case ast.Attribute(value=tensor, attr="shape") | ast.Call(func=ast.Name(id="len"), args=[tensor]):
                return tensor
            case ast.Call(func=ast.Attribute(value=tensor, attr=name)) if name in contracts.SHAPE_FUNCTIONS:
                return tensor if self.facts.value(tensor).may_be(ARRAYS | UNSURE) else None
        return None

    def rounds(self, node: ast.AST) -> bool:
        """Whether `node` comes from dividing a length into windows."""
        return any(
            bool(self.sources(inner))
            for inner in self.behind(node)
            if (isinstance(inner, ast.BinOp) and isinstance(inner.op, ast.Mod))
            or (isinstance(inner, ast.BinOp) and isinstance(inner.op, ast.Mult) and self._has_division(inner))
            or self.operation(inner) == "divmod"
        )

    def _has_division(self, node: ast.AST) -> bool:
        return any(isinstance(getattr(inner, "op", None), (ast.FloorDiv, ast.Div)) for inner in self.behind(node))

    def tests_length(self, test: ast.expr) -> bool:
        """Whether `test` holds a length against a window or a limit of the model.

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
        """Whether `node` pads or interpolates, or makes a piece of padding, by an amount that the input decides."""
        if not isinstance(node, ast.Call):
            return False
        if self.operation(node) in contracts.FILLERS:
            behind = [inner for argument in node.args for inner in self.behind(argument)]
            is_gap = any(isinstance(getattr(inner, "op", None), (ast.Sub, ast.Mod)) for inner in behind)
            return is_gap and self.is_sized_by_input(node)
        return self.operation(node) in contracts.RESIZERS and self.is_sized_by_input(node)

    def slices(self, node: ast.AST) -> bool:
        """Whether `node` takes part of a tensor, between bounds that are computed."""
        if isinstance(node, ast.Call):
            return self.operation(node) == "narrow"
        if not isinstance(node, ast.Subscript) or not isinstance(node.ctx, ast.Load):
            return False
        if not self.facts.value(node.value).may_be(Kind.TENSOR | UNSURE) or self.facts.value(node.slice).holds(DATA):
            return False
        return any(not isinstance(getattr(end, "operand", end), ast.Constant) for end in bounds_of(node))

    def shares(self, node: ast.AST, changed: ast.expr) -> bool:
        """Whether `node` is a slice whose memory may be that of `changed`."""
        is_view = isinstance(getattr(node, "ctx", None), ast.Load) and isinstance(node, ast.Subscript)
        is_view = is_view or self.operation(node) == "narrow"
        return is_view and bool(self.facts.value(node).storage & self.facts.value(changed).storage or node is changed)

    def spelled_out(self, test: ast.expr) -> Any:
        """`test` in terms of helpers, so that Python does not ask for the truth of a size."""
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=operand) if self.is_size(operand):
                return call("{rt}.size_not", self.spelled_out(operand))
            case ast.BoolOp(op=op, values=values):
                helper = "{rt}.size_and" if isinstance(op, ast.And) else "{rt}.size_or"
                code = self.spelled_out(values[-1])
                for value in values[-2::-1]:
                    code = call(helper, self.spelled_out(value), expression("lambda: {rest}", rest=code))
                return code
            case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq() as op], comparators=[right]):
                is_slice = any(isinstance(getattr(side, "slice", None), ast.Slice) for side in (left, right))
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


def bounds_of(node: ast.Subscript) -> list[ast.expr]:
    items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    return [end for item in items if isinstance(item, ast.Slice) for end in (item.lower, item.upper) if end]


def sliced_axis(node: ast.Subscript) -> tuple[int, ast.expr] | None:
    """For `tensor[:, :stop]` and `tensor[..., :stop, :]`, the axis that is cut, and `stop`."""
    items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    texts = list(map(ast.unparse, items))
    match [(index, item) for index, item in enumerate(items) if texts[index] not in (":", "...")]:
        case [(index, ast.Slice(lower=None, upper=ast.expr() as stop, step=None))]:
            return index - len(items) if "..." in texts[:index] else index, stop
    return None


def wants_plain_form(subject: Subject) -> bool:
    """The helpers also avoid faults of ONNX's optimizer, so they serve ONNX unless plain PyTorch is asked for."""
    return subject.is_torch_only and (subject.options.plain or subject.options.target == "export")


def reached(facts: Facts, nodes: Iterable[ast.AST]) -> list[Any]:
    """The nodes, and all below them, that can run."""
    return [inner for node in nodes for inner in ast.walk(node) if inner in facts.excluded]
