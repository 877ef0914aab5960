"""Tells, where the text shows it, that two expressions differ in their number of dimensions."""

from __future__ import annotations

import ast

from rewriter.analysis.contracts import words
from rewriter.analysis.facts import Facts
from rewriter.analysis.values import ARRAYS, DATA, UNSURE

_REDUCTIONS = words("mean sum amax amin prod logsumexp argmax argmin any all std var")
_ELEMENTWISE = words("clone contiguous detach float relu tanh sigmoid abs exp softmax clamp neg")


def ranks_differ(facts: Facts, first: ast.expr, second: ast.expr) -> bool:
    a, b = _rank(facts, first), _rank(facts, second)
    return a is not None and b is not None and a[0] == b[0] and a[1] != b[1]


def _rank(facts: Facts, node: ast.expr) -> tuple[str, int] | None:
    """A variable, and how many more dimensions than that variable `node` has."""
    if isinstance(node, ast.Name):
        return (node.id, 0) if facts.value(node).may_be(ARRAYS | UNSURE) else None
    if isinstance(node, ast.BinOp) and not facts.value(node.right).may_be(DATA | UNSURE):
        return _rank(facts, node.left)
    if isinstance(node, ast.Subscript):
        return _shifted(_rank(facts, node.value), _index_shift(node.slice))
    site = facts.calls.get(node)  # type: ignore[call-overload]
    if site is None or not (site.name.startswith("torch.") and site.node.args or site.receiver and not site.name):
        return None
    base, *rest = site.node.args if site.name else [site.node.func.value, *site.node.args]
    axes = [*rest, *(keyword.value for keyword in site.node.keywords if keyword.arg in ("dim", "axis"))]
    if site.operation in _REDUCTIONS and len(axes) == 1 and len(site.inputs) == 2 and _is_integer(axes[0]):
        return _shifted(_rank(facts, base), -1)
    shift = 1 if site.operation == "unsqueeze" else 0 if site.operation in _ELEMENTWISE else None
    return _shifted(_rank(facts, base), shift)


def _shifted(rank: tuple[str, int] | None, shift: int | None) -> tuple[str, int] | None:
    return None if rank is None or shift is None else (rank[0], rank[1] + shift)


def _is_integer(node: ast.expr) -> bool:
    return type(getattr(getattr(node, "operand", node), "value", None)) is int


def _index_shift(index: ast.expr) -> int | None:
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    if not all(_is_integer(part) or isinstance(part, (ast.Slice, ast.Constant)) for part in parts):
        return None
    return sum(getattr(part, "value", 0) is None for part in parts) - sum(map(_is_integer, parts))
