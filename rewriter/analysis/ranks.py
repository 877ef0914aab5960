"""Tells, where the text shows it, that two expressions differ in their number of dimensions."""

from __future__ import annotations

import ast

from rewriter.analysis.contracts import words
from rewriter.analysis.facts import Facts
from rewriter.analysis.host_reads import index_parts
from rewriter.analysis.syntax import is_constant
from rewriter.analysis.values import ARRAYS, DATA, UNSURE

_REDUCTIONS = words("mean sum amax amin prod logsumexp argmax argmin any all std var")
_ELEMENTWISE = words("clone contiguous detach float relu tanh sigmoid abs exp softmax clamp neg")


def ranks_differ(facts: Facts, first: ast.expr, second: ast.expr) -> bool:
    match _rank(facts, first), _rank(facts, second):
        case (variable, shift), (other_variable, other_shift):
            return variable == other_variable and shift != other_shift
    return False


def _rank(facts: Facts, node: ast.expr) -> tuple[str, int] | None:
    """Return a variable, and how many more dimensions than that variable `node` has."""
    if isinstance(node, ast.Name):
        return (node.id, 0) if facts.value(node).may_be(ARRAYS | UNSURE) else None
    if isinstance(node, ast.BinOp) and not facts.value(node.right).may_be(DATA | UNSURE):
        return _rank(facts, node.left)
    if isinstance(node, ast.Subscript):
        return _shifted(_rank(facts, node.value), _index_shift(index_parts(node)))
    site = facts.calls.get(node)  # type: ignore[call-overload]
    if site is None or not (site.name.startswith("torch.") and site.node.args or site.receiver and not site.name):
        return None
    base, *rest = site.node.args if site.name else [site.node.func.value, *site.node.args]
    axes = [*rest, *(keyword.value for keyword in site.node.keywords if keyword.arg in ("dim", "axis"))]
    if site.operation in _REDUCTIONS and len(axes) == 1 and len(site.inputs) == 2 and _is_integer(axes[0]):
        return _shifted(_rank(facts, base), -1)
    if site.operation == "unsqueeze":
        return _shifted(_rank(facts, base), 1)
    return _rank(facts, base) if site.operation in _ELEMENTWISE else None


def _shifted(rank: tuple[str, int] | None, shift: int | None) -> tuple[str, int] | None:
    return None if rank is None or shift is None else (rank[0], rank[1] + shift)


def _is_integer(node: ast.expr) -> bool:
    number = node.operand if isinstance(node, ast.UnaryOp) else node
    return isinstance(number, ast.Constant) and type(number.value) is int


def _index_shift(parts: list[ast.expr]) -> int | None:
    if not all(_is_integer(part) or isinstance(part, (ast.Slice, ast.Constant)) for part in parts):
        return None
    return sum(is_constant(part, None) for part in parts) - sum(map(_is_integer, parts))
