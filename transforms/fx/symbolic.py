"""Which expressions may give a proxy under torch.fx. A needless yes costs one call of a helper, and is never wrong."""

from __future__ import annotations

import ast
import collections
import functools
from typing import Any

from rewriter.analysis import contracts, fx_proxies
from rewriter.analysis.facts import CallSite
from rewriter.analysis.liveness import in_scope
from rewriter.analysis.signatures import parameters_of
from rewriter.analysis.syntax import attribute_of, callee_of, name_of
from rewriter.analysis.values import ARRAYS, UNSURE, Kind
from rewriter.engine.subject import Subject
from rewriter.transforms.branches.logic import is_identity_test

FX = ("fx",)


def helper_name(node: ast.AST | None) -> str:
    """Return the name of the fx helper that `node` calls, else empty."""
    name = attribute_of(node.func) if isinstance(node, ast.Call) else ""
    return name if name.startswith("fx_") else ""


def call_sites(subject: Subject) -> list[CallSite]:
    return [subject.facts.calls[node] for node in subject.find(ast.Call) if node in subject.facts.calls]


def is_shape(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return attribute_of(node.func) in ("size", "stride") and not node.args and not node.keywords
    return attribute_of(node) == "shape"


def can_be_deferred(subject: Subject, nodes: list[Any]) -> bool:
    """Return whether the code means the same inside a nested function, and may be traced though it is not taken."""
    effects = subject.effects(nodes)
    bound_here = any(
        isinstance(node, ast.NamedExpr) or name_of(node) in ("super", "locals") for node in in_scope(nodes)
    )
    return not (bound_here or effects.writes or effects.obstacles or effects.blockers)


class Symbolic:
    """Answers, for the expressions of one function, what kind of proxy each may give."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._definitions: dict[str, list[ast.expr]] = collections.defaultdict(list)
        self._open: set[tuple[str, Any]] = set()
        for node in subject.find(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._define(target, node.value)

    @staticmethod
    @functools.lru_cache(maxsize=1)
    def of(subject: Subject) -> Symbolic:
        return Symbolic(subject)

    def _define(self, target: ast.expr, value: ast.expr | None) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            for pair in zip(target.elts, value.elts, strict=True):
                self._define(*pair)
        elif isinstance(target, ast.Name) and value is not None:
            self._definitions[target.id].append(value)

    def defined_as(self, node: ast.expr, test: Any) -> bool:
        """Return whether `node` is a variable that is anywhere assigned an expression which passes `test`."""
        name = name_of(node)
        if (name, test) in self._open:
            return False
        self._open.add((name, test))
        try:
            return any(map(test, self._definitions.get(name, ())))
        finally:
            self._open.discard((name, test))

    def may_be_tensor(self, node: ast.expr) -> bool:
        return self.subject.value(node).may_be(ARRAYS | UNSURE)

    def is_input_tensor(self, node: ast.expr) -> bool:
        """Return whether it is a tensor that is computed from the inputs, and so is no buffer and no constant."""
        value = self.subject.value(node)
        is_attribute = any(isinstance(token, str) and "." in token for token in value.storage)
        return value.may_be(ARRAYS | UNSURE) and value.fed and not is_attribute

    def is_metadata(self, node: ast.expr) -> bool:
        """Return whether it comes from a tensor's rank, dtype or device, which other tracers know as Python values."""
        if isinstance(node, ast.Name):
            is_passed = node.id in [parameter.arg for parameter in parameters_of(self.subject.node.args)]
            named = any(word in node.id.split("_") for word in ("dtype", "device")) and not node.id.endswith("_type")
            return (is_passed and named) or self.defined_as(node, self.is_metadata)
        if isinstance(node, ast.Attribute):
            return (node.attr in fx_proxies.TRAITS and self.may_be_tensor(node.value)) or self.is_metadata(node.value)
        if isinstance(node, ast.Call):
            name = self.subject.facts.external(node.func)
            if name == "builtins.len":
                return bool(node.args) and self.may_be_sequence(node.args[0]) and not self.may_be_tensor(node.args[0])
            if name in fx_proxies.TRAIT_FUNCTIONS:
                return any(self.is_metadata(arg) or self.may_be_tensor(arg) for arg in node.args)
            return isinstance(node.func, ast.Attribute) and self.is_metadata(node.func)
        if isinstance(node, ast.IfExp):
            return self.is_metadata(node.body) or self.is_metadata(node.orelse)
        return False

    def may_be_number(self, node: ast.expr) -> bool:
        """Return whether it may be a Python value that is computed from the sizes or the metadata of a tensor."""
        value = self.subject.value(node)
        is_known = helper_name(node) in fx_proxies.ANSWERS or len(value.constants or ()) == 1
        if is_known or value.only(ARRAYS | Kind.NONE):
            return False
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
            if is_identity_test(node):
                return False
            if any(self.subject.value(operand).names() for operand in operands):
                return any(map(self.is_metadata, operands))
            is_lookup = isinstance(node.ops[0], (ast.In, ast.NotIn))
            return any(map(self.may_be_number, operands)) or (not is_lookup and value.may_be(UNSURE))
        if isinstance(node, (ast.BoolOp, ast.UnaryOp, ast.Tuple, ast.List, ast.Slice, ast.Starred, ast.NamedExpr)):
            return any(self.may_be_number(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
        if isinstance(node, ast.BinOp):
            return self.may_be_number(node.left) or self.may_be_number(node.right)
        if value.holds(Kind.SHAPE | Kind.HOST) or self.is_metadata(node):
            return True
        return self.defined_as(node, self.may_be_number)

    def may_be_size(self, node: ast.expr) -> bool:
        """Return `may_be_number` for a place that takes sizes, where a value of unknown origin is likely to be one."""
        if isinstance(node, (ast.Tuple, ast.List, ast.Slice, ast.Starred)):
            return any(self.may_be_size(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
        return self.may_be_number(node) or (self.subject.value(node).may_be(UNSURE) and not helper_name(node))

    def may_fail_as_test(self, node: ast.expr) -> bool:
        """Return whether asking for its truth may fail. That includes an option that is traced as a tensor."""
        if any(inner in self.subject.facts.tests for inner in ast.walk(node)):
            return False
        if isinstance(node, (ast.BoolOp, ast.UnaryOp)):
            return any(
                self.may_fail_as_test(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)
            )
        is_argument = isinstance(node, ast.Name) and self.subject.value(node).may_be(Kind.INPUT)
        return self.may_be_number(node) or is_argument or (self.subject.unit.is_root and self._is_option(node))

    def _is_option(self, node: ast.expr) -> bool:
        names = [parameter.arg for parameter in self.subject.node.args.args[1:]]
        is_parameter = isinstance(node, ast.Name) and node.id in names
        return is_parameter and self.subject.value(node).may_be(UNSURE)

    def may_be_sequence(self, node: ast.expr) -> bool:
        """Return whether an iterable may be one proxy: a shape, a tensor, or the pieces of one."""
        value = self.subject.value(node)
        is_written_out = isinstance(node, (ast.Tuple, ast.List, ast.ListComp, ast.GeneratorExp))
        name = self.subject.facts.external(callee_of(node))
        if is_written_out or helper_name(node) in fx_proxies.ANSWERS or name.startswith("builtins."):
            return False
        holds_sizes = is_shape(node) or any(part.may_be(Kind.SHAPE) for part in value.parts())
        if holds_sizes or value.may_be(ARRAYS | Kind.INPUT):
            return True
        if (site := self.subject.facts.calls.get(node)) is not None:  # type: ignore[call-overload]
            return site.operation in contracts.SEQUENCE_RESULTS and any(v.may_be(ARRAYS | UNSURE) for v in site.inputs)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
            return self.may_be_sequence(node.value)
        return self.defined_as(node, self.may_be_sequence)
